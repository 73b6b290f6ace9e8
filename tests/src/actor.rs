//! Controls an `actor` process from a test.

use std::io::{self, Write};
use std::ops::Deref;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::action::{Action, Outcome};
use crate::{Process, call, settings, syscall};

/// An actor performs actions one after another on its main thread, so its TID is its PID.
pub struct Actor {
    pub name: String,
    pub(crate) process: Process,
    outcomes_read: AtomicUsize,
    /// Keeps threads that share an actor from taking each other's outcomes.
    turn: Mutex<()>,
}

impl Actor {
    pub const PAGE_WAIT: &str = "handle_userfault";

    pub(crate) fn new(name: &str, process: Process) -> Actor {
        Actor { name: name.to_owned(), process, outcomes_read: AtomicUsize::new(0), turn: Mutex::new(()) }
    }

    /// Performs an action that must succeed.
    pub fn run(&self, action: Action) -> Result<i64> {
        let _turn = self.turn.lock();
        self.start(action.clone())?;
        self.finish().with_context(|| format!("{} could not do {action:?}", self.name))
    }

    /// Performs an action that must fail with `errno`.
    pub fn fail(&self, action: Action, errno: i32) -> Result<()> {
        self.start(action.clone())?;
        let outcome = self.outcome()?;
        ensure!(outcome == Err(errno), "{action:?} gave {outcome:?}, not errno {errno}");
        Ok(())
    }

    /// Works like [`Actor::fail`], then retries until the action succeeds. [`Actor::finish`] waits for that.
    pub fn keep_failing(&self, action: Action, errno: i32) -> Result<()> {
        self.fail(action.clone(), errno)?;
        self.start(Action::Retry(settings::retry_pause(), Box::new(action)))
    }

    /// Starts an action that must block under the kernel function `frame`.
    pub fn hang(&self, action: Action, frame: &str) -> Result<()> {
        self.start(action)?;
        self.wait_blocked_in(frame).with_context(|| format!("outcomes: {:?}", self.stdout.so_far()))
    }

    pub fn start(&self, action: Action) -> Result<()> {
        let mut stdin = self.process.stdin.as_ref().context("the actor's stdin is closed")?;
        let line = serde_json::to_string(&action)? + "\n";
        stdin.write_all(line.as_bytes()).with_context(|| self.describe())
    }

    /// Waits for the oldest started action to succeed.
    pub fn finish(&self) -> Result<i64> {
        Ok(self.outcome()?.map_err(io::Error::from_raw_os_error)?)
    }

    pub fn outcome(&self) -> Result<Outcome> {
        let index = self.outcomes_read.fetch_add(1, Ordering::Relaxed);
        let line = self.stdout.wait_for(index, Instant::now() + settings::patience());
        let (_, line) = line.with_context(|| format!("no outcome from {}", self.describe()))?;
        Ok(serde_json::from_str(&line)?)
    }

    /// Gets a copy of another process's descriptor, as if it had been passed over a socket.
    pub fn take_descriptor(&self, holder: &Process, descriptor: i64) -> Result<i64> {
        let pidfd = self.run(syscall!(libc::SYS_pidfd_open, holder.pid, 0))?;
        self.run(syscall!(libc::SYS_pidfd_getfd, pidfd, descriptor, 0))
    }

    /// Maps a page whose first use, even by the kernel, blocks for ever in [`Actor::PAGE_WAIT`].
    pub fn map_stuck_page(&self) -> Result<i64> {
        const UFFDIO_API: u32 = 0xc018_aa3f;
        const UFFDIO_REGISTER: u32 = 0xc020_aa00;
        let (api_version, on_missing_page) = (0xaa, 1);
        let page = self.run(call::map_page(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1))?;
        let faults = self.run(syscall!(libc::SYS_userfaultfd, 0))?;
        self.run(syscall!(libc::SYS_ioctl, faults, UFFDIO_API, call::structure(&[api_version, 0, 0])))?;
        let range = call::structure(&[page as u64, rustix::param::page_size() as u64, on_missing_page, 0]);
        self.run(syscall!(libc::SYS_ioctl, faults, UFFDIO_REGISTER, range))?;
        Ok(page)
    }

    /// Returns the JSON with which the agent names this process.
    pub fn json(&self) -> Value {
        json!({"pid": self.pid, "comm": self.name})
    }
}

impl Deref for Actor {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
