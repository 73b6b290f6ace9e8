//! Defines kernel stacks, thread states, and the things that a thread can wait on.

use super::{Device, Moment, Text, fuse::Opcode};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// Kernel function names, innermost first, without the scheduler's own.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Stack(pub Arc<[Arc<str>]>);

impl Stack {
    pub fn frames(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|frame| &**frame)
    }

    /// Finds the innermost frame that starts with one of `prefixes`. Leading underscores differ between
    /// kernels, and are ignored.
    pub fn find(&self, prefixes: &[&str]) -> Option<&str> {
        self.frames()
            .find(|frame| prefixes.iter().any(|prefix| frame.trim_start_matches('_').starts_with(prefix)))
    }

    pub fn has(&self, prefixes: &[&str]) -> bool {
        self.find(prefixes).is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ThreadState {
    // The order matters: a process gets the greatest state among its threads.
    Zombie,
    Sleeping,
    Uninterruptible,
    Traced,
    Running,
    Stopped,
    Frozen,
}

impl ThreadState {
    /// Says whether a signal, a debugger or a freezer keeps the thread from running.
    pub fn is_halted(self) -> bool {
        matches!(self, Self::Stopped | Self::Traced | Self::Frozen)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Resource {
    Filesystem(Device),
    BlockDevice(Device),
}

/// A kernel semaphore or mutex.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Lock {
    /// The ID stays the same during one run of the agent. It does not reveal the lock's address.
    pub id: u32,
    /// The process and the thread that hold the lock, if that is certain.
    pub owner: Option<(u32, u32)>,
}

/// The far end of a connection to a server.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: Text,
    /// Mounts through local TLS proxies differ only in their port.
    #[serde(default)]
    pub port: Text,
    pub net_ns: u32,
}

/// The thing that a thread waits for, according to the kernel's own structures.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WaitTarget {
    pub resource: Option<Resource>,
    pub request: Option<Opcode>,
    pub server: Option<Endpoint>,
    pub lock: Option<Lock>,
    pub in_io: bool,
    /// The overlay that `resource` is a layer of.
    pub overlay: Option<Device>,
}

/// A thread that one sweep found asleep in filesystem code.
#[derive(Clone, Debug)]
pub struct Sleeper {
    pub obstacle: WaitTarget,
    /// The wait began at this time, or earlier if `since_is_exact` is false.
    pub since: Moment,
    pub since_is_exact: bool,
}
