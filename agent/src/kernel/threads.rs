//! Lists the node's threads, with their stacks, through the task iterator.

use super::{
    frames::{self, Reading},
    loaded::Loaded,
    memory::Memory,
};
use crate::{
    catalog::Catalog,
    model::{Moment, Stack, Text, ThreadState, bounded::Cache},
};
use anyhow::Result;
use mountwatch_ebpf::records::{self, MAX_FRAMES};
use std::{
    io::{self, BufReader, ErrorKind, Read},
    sync::Arc,
    time::Duration,
};

/// A sweep reads at most this many threads, and reports an error if it reaches the limit.
pub const MAX_THREADS: usize = 200_000;

/// These frames are in almost every stack, and are left out.
const NOISE: [&str; 9] = [
    "__schedule",
    "__switch_to",
    "schedule",
    "schedule_preempt_disabled",
    "do_syscall_64",
    "entry_SYSCALL_64_after_hwframe",
    "x64_sys_call",
    "el0t_64_sync",
    "el0t_64_sync_handler",
];

#[derive(Clone)]
pub struct Thread {
    pub(super) raw: records::Thread,
    pub(super) reading: Option<Reading>,
    pub stack: Stack,
}

impl Thread {
    #[cfg(test)]
    pub fn without_frames(raw: records::Thread) -> Self {
        Self { raw, reading: None, stack: Stack::default() }
    }

    pub fn pid(&self) -> u32 {
        self.raw.pid
    }

    pub fn tid(&self) -> u32 {
        self.raw.tid
    }

    pub fn parent(&self) -> u32 {
        self.raw.parent
    }

    /// Gives the name of the thread's process.
    pub fn comm(&self) -> Text {
        Text::until_nul(&self.raw.comm)
    }

    /// Says when the thread's process started.
    pub fn started(&self) -> Moment {
        Moment(self.raw.started_ns)
    }

    pub fn mount_ns(&self) -> u32 {
        self.raw.mount_ns
    }

    pub fn net_ns(&self) -> u32 {
        self.raw.net_ns
    }

    /// Gives a number that is equal for threads in the same cgroup.
    pub fn cgroup_id(&self) -> u64 {
        self.raw.cgroup
    }

    /// Gives a lower bound on how long the thread has slept.
    pub fn asleep(&self) -> Duration {
        Duration::from_nanos(self.raw.asleep_ns)
    }

    /// Names the syscall that the thread is in. For a stopped thread, this is its last syscall.
    pub fn syscall(&self) -> Option<&'static str> {
        syscalls::Sysno::new(self.raw.syscall.try_into().ok()?).map(|syscall| syscall.name())
    }

    /// Says whether the thread sleeps in filesystem code, however briefly.
    pub fn is_in_filesystem(&self) -> bool {
        self.reading.is_some()
    }

    pub fn first_argument(&self) -> u64 {
        self.raw.first_argument
    }

    pub fn state(&self) -> ThreadState {
        match self.raw.state {
            state if state & 0x30 != 0 => ThreadState::Zombie,
            // The cgroup v1 freezer has its own state since Linux 6.1. The v2 freezer parks threads in signal code.
            state if state & 0x8000 != 0 || self.stack.has(&["refrigerator", "do_freezer_trap"]) => {
                ThreadState::Frozen
            }
            state if state & 8 != 0 => ThreadState::Traced,
            state if state & 4 != 0 => ThreadState::Stopped,
            state if state & 2 != 0 => ThreadState::Uninterruptible,
            state if state & 1 != 0 && self.stack.frames().next() == Some("get_signal") => {
                ThreadState::Frozen
            }
            state if state & 1 != 0 => ThreadState::Sleeping,
            _ => ThreadState::Running,
        }
    }
}

/// This reader retries on EAGAIN, which a BPF iterator returns after a million objects without output.
pub struct Patient<R>(pub R);

impl<R: Read> Read for Patient<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| {
            if error.kind() == ErrorKind::WouldBlock { ErrorKind::Interrupted.into() } else { error }
        })
    }
}

pub struct Threads {
    catalog: &'static Catalog,
    symbols: Cache<u64, Option<Arc<str>>>,
    stacks: Cache<Vec<u64>, (Stack, Option<Reading>)>,
}

impl Threads {
    pub fn new(catalog: &'static Catalog) -> Self {
        Self { catalog, symbols: Cache::new(8192), stacks: Cache::new(2048) }
    }

    /// Lists every thread, or only those that sleep in filesystem code.
    pub fn list(&mut self, loaded: &Loaded, memory: &Memory, everyone: bool) -> Result<Vec<Thread>> {
        let iterator = loaded.iterate(if everyone { "all_threads" } else { "sleeping_threads" })?;
        let mut input = BufReader::with_capacity(32 << 10, Patient(iterator));
        let (mut threads, mut addresses) = (Vec::new(), Vec::new());
        let mut raw: records::Thread = bytemuck::Zeroable::zeroed();
        while threads.len() < MAX_THREADS {
            match input.read_exact(bytemuck::bytes_of_mut(&mut raw)) {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => break,
                other => other?,
            }
            addresses.resize(MAX_FRAMES.min(raw.frames as usize), 0);
            input.read_exact(bytemuck::cast_slice_mut(&mut addresses))?;
            let (stack, reading) = self.stack(memory, &addresses);
            let mut thread = Thread { raw, reading: None, stack };
            // Tail calls can hide every frame that would show a wait for a file lock.
            let reading = reading.filter(|reading| {
                !(reading.primitive.can_be_file_lock() && matches!(thread.syscall(), Some("flock" | "fcntl")))
            });
            thread.reading = reading.filter(|reading| match thread.state() {
                ThreadState::Uninterruptible | ThreadState::Frozen => true,
                ThreadState::Sleeping => reading.in_any_state,
                _ => false,
            });
            if raw.tid != 0 && (everyone || thread.reading.is_some()) {
                threads.push(thread);
            }
        }
        Ok(threads)
    }

    fn stack(&mut self, memory: &Memory, addresses: &Vec<u64>) -> (Stack, Option<Reading>) {
        if let Some(known) = self.stacks.get(addresses) {
            return known.clone();
        }
        let mut name = |address: &u64| {
            if self.symbols.get(address).is_none() {
                // A return address can be the first byte of the next function.
                self.symbols.insert(*address, memory.symbol(address.wrapping_sub(1)).map(Arc::from));
            }
            self.symbols.get(address).cloned().flatten()
        };
        let is_telling = |name: &Arc<str>| !NOISE.contains(&&**name) && !name.starts_with("bpf_trampoline");
        let stack = Stack(addresses.iter().filter_map(&mut name).filter(is_telling).collect());
        let known = (stack.clone(), frames::read(self.catalog, &stack));
        self.stacks.insert(addresses.clone(), known.clone());
        known
    }
}
