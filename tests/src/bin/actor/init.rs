//! Acts as PID 1, which releases whatever is stuck and ends the node, however the test ends.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, process, thread};

use mountwatch_tests::Action;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

/// The node ends after this long, even if the deferred actions have not finished.
const CLEAN_UP_LIMIT: Duration = Duration::from_secs(20);

static DEFERRED: Mutex<Vec<Action>> = Mutex::new(Vec::new());

pub fn defer(action: &Action) {
    DEFERRED.lock().unwrap_or_else(PoisonError::into_inner).push(action.clone());
}

pub fn guard(lifetime: Duration) -> io::Result<()> {
    let lifetime = Timespec::try_from(lifetime).map_err(io::Error::other)?;
    // SAFETY: no handler is installed. Ignoring SIGCHLD has the kernel reap the orphans that PID 1 inherits.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    thread::Builder::new().spawn(move || {
        // The poll asks for no events, so only the closing of the pipe ends the wait early.
        while poll(&mut [PollFd::new(&io::stdin(), PollFlags::empty())], Some(&lifetime)) == Err(Errno::INTR)
        {
        }
        perform_deferred();
        // The kernel now kills everything else in the PID namespace.
        process::exit(0)
    })?;
    Ok(())
}

/// Runs all actions at once, because they can depend on each other. For example, a thaw can wait for the
/// abort of the FUSE mount under its disk.
fn perform_deferred() {
    let deferred = std::mem::take(&mut *DEFERRED.lock().unwrap_or_else(PoisonError::into_inner));
    let threads: Vec<_> =
        deferred.into_iter().map(|action| thread::spawn(move || crate::perform(&action))).collect();
    let started = Instant::now();
    while started.elapsed() < CLEAN_UP_LIMIT && !threads.iter().all(thread::JoinHandle::is_finished) {
        thread::sleep(Duration::from_millis(5));
    }
}
