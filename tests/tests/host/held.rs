//! Holds one thread of the agent as a debugger would, so that the node can change at an exact point of its work.

use std::path::PathBuf;
use std::time::Instant;
use std::{fs, io, ptr};

use anyhow::{Context, Result, ensure};
use mountwatch_tests::{Agent, settings};

const BPF_ITER_CREATE: i32 = 33;

/// The thread runs on when this is dropped.
pub struct Held {
    tid: libc::pid_t,
    task: PathBuf,
}

impl Held {
    pub fn thread(agent: &Agent, name: &str) -> Result<Held> {
        let has_name = |task: &fs::DirEntry| {
            fs::read_to_string(task.path().join("comm")).is_ok_and(|comm| comm.trim() == name)
        };
        let task = fs::read_dir(agent.proc("task"))?.flatten().find(has_name).context("no such thread")?;
        let held = Held { tid: task.file_name().to_string_lossy().parse()?, task: task.path() };
        // SAFETY: the call takes no pointer.
        let is_seized = unsafe { libc::ptrace(libc::PTRACE_SEIZE, held.tid, 0_usize, 0_usize) == 0 };
        ensure!(is_seized, io::Error::last_os_error());
        held.stop_after(libc::PTRACE_INTERRUPT)?;
        Ok(held)
    }

    /// Lets it run until it has next listed the node's threads.
    pub fn after_next_sweep(&self) -> Result<()> {
        self.run_to(&format!("{} {BPF_ITER_CREATE:#x} ", libc::SYS_bpf))?;
        self.run_to(&format!("{} ", libc::SYS_read))?;
        self.run_to(&format!("{} ", libc::SYS_close))
    }

    /// Lets it run until it waits for input, and so holds no lock.
    pub fn once_idle(&self) -> Result<()> {
        self.run_to(&format!("{} ", libc::SYS_ppoll))
    }

    /// `call` is how its line in `/proc/PID/syscall` starts.
    fn run_to(&self, call: &str) -> Result<()> {
        let start = Instant::now();
        while !fs::read_to_string(self.task.join("syscall"))?.starts_with(call) {
            ensure!(start.elapsed() < settings::patience(), "the thread does not make the call {call}");
            self.stop_after(libc::PTRACE_SYSCALL)?;
        }
        Ok(())
    }

    fn stop_after(&self, request: libc::c_uint) -> Result<()> {
        // SAFETY: with null pointers, neither call touches our memory.
        let is_stopped = unsafe {
            libc::ptrace(request as _, self.tid, 0_usize, 0_usize) == 0
                && libc::waitpid(self.tid, ptr::null_mut(), libc::__WALL) == self.tid
        };
        ensure!(is_stopped, io::Error::last_os_error());
        Ok(())
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // SAFETY: the call takes no pointer.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.tid, 0_usize, 0_usize) };
    }
}
