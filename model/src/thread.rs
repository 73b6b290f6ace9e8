//! Kernel stacks, thread states, and the things that a thread can wait on.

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

    /// The innermost frame that starts with one of `prefixes`. Leading underscores come and go, and are ignored.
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
    // In the order in which one thread's state speaks for its process.
    Zombie,
    Sleeping,
    Uninterruptible,
    Traced,
    Running,
    Stopped,
    Frozen,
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
    /// The same for the same lock during one run. Not its address.
    pub id: u32,
    /// The process and the thread that hold it, if that is certain.
    pub owner: Option<(u32, u32)>,
}

/// The far end of a connection to a server.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: Text,
    /// Mounts through local TLS proxies differ only in this.
    #[serde(default)]
    pub port: Text,
    pub net_ns: u32,
}

/// What the kernel's own structures say that a thread is waiting for.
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
    /// When the wait began, or a time at which it already had.
    pub since: Moment,
    pub since_is_exact: bool,
}
