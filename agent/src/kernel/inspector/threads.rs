//! Answers questions about threads: which exist, what they wait for, and what their processes do.

use super::Inspector;
use crate::{
    kernel::{
        errors::one_line,
        limits::{self, Pressure},
        members::AgentField,
        paths::Location,
        process,
        process::Activity,
        sleepers::Sources,
        sleeping::{LockAddress, Sleeping},
        stack_reader::StackReaders,
        superblocks::Listing,
        threads::{MAX_THREADS, Thread},
        waiters::Answer,
    },
    model::{AttachMethod, Moment, Resource, Sleeper, Text},
    util::now,
};
use anyhow::{Result, ensure};
use std::hash::BuildHasher;

/// A thread waits for this lock.
pub struct LockState {
    pub id: u32,
    pub owner: Option<u32>,
    /// Readers hold the lock. `owner` is then the last reader that took it, which may have released it since.
    pub shared: bool,
}

impl Inspector {
    /// Lists every thread, or only those asleep in filesystem code. It also tracks the waits in filesystem code.
    pub fn sweep(&mut self, everyone: bool, readers: &StackReaders) -> Result<Vec<Thread>> {
        if self.status.probes.sweep == AttachMethod::Off {
            return Ok(Vec::new());
        }
        let threads = self.threads.list(&self.loaded, &self.memory, everyone)?;
        ensure!(threads.len() < MAX_THREADS, "the node has more than {MAX_THREADS} threads");
        let filesystems = Listing {
            memory: &self.memory,
            catalog: self.catalog,
            superblocks: &mut self.superblocks,
            now: now(),
        };
        let sources = Sources { filesystems, readers, registers: self.settings.registers };
        self.sleepers.update(&threads, sources);
        Ok(threads)
    }

    /// Gives a thread's wait from the last sweep, if the thread waits on a filesystem and not by design.
    pub fn sleeper(&self, thread: &Thread) -> Option<&Sleeper> {
        self.sleepers.get(thread.tid()).map(|watched| &watched.sleeper)
    }

    /// Gives the back end of the request that a thread waits for, and the address of the request's connection.
    pub fn connection(&self, thread: &Thread) -> Option<(&'static str, u64)> {
        self.sleepers.get(thread.tid())?.connection
    }

    pub fn lock(&self, thread: &Thread) -> Option<LockState> {
        let LockAddress { address, is_mutex } = self.sleepers.get(thread.tid())?.lock?;
        let owner: u64 = self
            .memory
            .read(address, if is_mutex { AgentField::MutexOwner } else { AgentField::SemaphoreOwner })?;
        Some(LockState {
            id: self.disguise.hash_one(address) as u32,
            owner: self.tid_of(owner & !7),
            shared: !is_mutex && owner & 1 != 0,
        })
    }

    fn tid_of(&self, task: u64) -> Option<u32> {
        process::tid(&self.memory, task, self.settings.pid_namespace, self.settings.pid_level)
    }

    /// Gives the path that a waiting thread works on: the mount point as the thread sees it, and the path below that.
    pub fn path(&self, thread: &Thread) -> Option<(Text, Text)> {
        let memory = &self.memory;
        let sleeping = Sleeping::read(memory, thread, self.settings.registers)?;
        let Some(Resource::Filesystem(device)) = self.sleeper(thread)?.obstacle.resource else { return None };
        let is_on_it = |location: &Location| {
            let superblock = location.superblock(memory).and_then(|address| self.superblocks.at(address));
            superblock
                .is_some_and(|superblock| superblock.device == device || superblock.fstype == *"overlay")
        };
        let (mount_point, inside) = sleeping.locations().find(is_on_it)?.name(memory, thread.raw.task)?;
        // A lookup has only reached a directory. The name that was passed to it gives the full path.
        let given = sleeping.lookup().and_then(|lookup| {
            memory.string::<4096>(memory.pointer(lookup, AgentField::LookupName)?, AgentField::FilenameText)
        });
        let rest = given
            .filter(|given| given.is_within(&mount_point))
            .map(|given| Text::path([&given.as_bytes()[mount_point.as_bytes().len()..]]));
        Some((mount_point, rest.unwrap_or(inside)))
    }

    pub fn cgroup(&self, thread: &Thread) -> Text {
        process::cgroup(&self.memory, thread)
    }

    /// Reads the I/O and CPU counters of the process with these threads.
    pub fn activity(&self, threads: &[&Thread]) -> Activity {
        process::activity(&self.memory, threads)
    }

    /// Tells the probes to record how each thread's wait ends, after the time given for that thread.
    /// If the mount call probes are off, no syscall is probed.
    pub fn watch_waits(&mut self, waits: impl Iterator<Item = (u32, Moment)>) {
        const SOURCE: &str = "waiters";
        let has_failed = self.status.degraded.iter().any(|each| each.sense == SOURCE);
        let is_on = !has_failed && self.status.probes.calls != AttachMethod::Off;
        if let Err(error) = self.waiters.watch(&self.loaded, waits.filter(|_| is_on)) {
            log::warn!("how waits end is not seen: {}", one_line(&error));
            if !has_failed {
                self.status.degrade(SOURCE, one_line(&error));
            }
        }
    }

    pub fn is_watched(&self, tid: u32) -> bool {
        self.waiters.is_watched(tid)
    }

    /// Gives the syscall that a watched thread has returned from, and its result.
    pub fn wait_end(&self, tid: u32) -> Option<(&'static str, Answer)> {
        self.waiters.end_of(tid)
    }

    /// Gives the ID of the thread that traces this one.
    pub fn tracer(&self, thread: &Thread) -> Option<u32> {
        self.tid_of(process::tracer(&self.memory, thread)?)
    }

    pub fn pids(&self, thread: &Thread) -> Option<(u64, u64)> {
        process::pids(&self.memory, thread)
    }

    /// Reads the cgroup limits of the process with these threads, of which `thread` is alive.
    pub fn pressure(&self, thread: &Thread, threads: &[&Thread]) -> Pressure {
        limits::read(&self.memory, thread, threads)
    }

    /// Tells the probes to report this process's exit.
    pub fn follow(&self, pid: u32) {
        if let Err(error) = self.followed.borrow_mut().insert(pid, 1, 0) {
            log::warn!("cannot follow process {pid}: {error}");
        }
    }
}
