//! The work that a fault holds up, and what becomes of it.

use super::{Device, Job, Moment, Text, VolumeMount, fuse::Opcode, snapshot::RpcKind};
use std::collections::BTreeSet;

/// What a fault holds up. The fault is over once this work succeeds.
#[derive(Clone, Debug, Default)]
pub struct StuckWork {
    /// A sample of the threads that wait outside mount calls, each with its syscall. It is empty if `requests` tell.
    pub threads: Vec<(u32, Option<String>)>,
    pub jobs: Vec<Job>,
    /// Each filesystem that is involved, and a directory at which the node has it or had it.
    pub mounts: Vec<(Device, Text)>,
    /// The FUSE connection at the root, if the probes see its replies, and the kinds of request that wait on it.
    pub requests: Option<(Device, BTreeSet<Opcode>)>,
    /// Each NFS filesystem, what its waiters need, and how many such calls have succeeded so far.
    pub rpc_calls: Vec<(Device, RpcKind, u64)>,
    /// The volumes that starting pods wait for, while no call is made.
    pub awaited: Vec<VolumeMount>,
    /// Those pods wait for an attach, and not yet for a mount.
    pub awaits_attach: bool,
    /// Threads or requests wait. Without that or a job, the fault is only a state.
    pub has_waits: bool,
}

impl StuckWork {
    /// Whether a daemon's or a server's answers show when the volume works again.
    pub fn is_remote(&self) -> bool {
        self.requests.is_some() || !self.rpc_calls.is_empty()
    }
}

/// What is known of that work since the last scan that found the fault.
#[derive(Clone, Debug, Default)]
pub struct Aftermath {
    /// The volume is unmounted, or the state that was wrong has changed.
    pub is_over: bool,
    /// The pods that it was for have gone.
    pub is_deserted: bool,
    /// A pod still waits for it.
    pub is_awaited: bool,
    /// The latest failure, with a clause such as "fsync ended with EIO".
    pub failure: Option<(Moment, String)>,
    pub node: Text,
    /// Where the node still has the volume.
    pub mount_point: Option<Text>,
    /// Those of the remedies' processes that have exited.
    pub exited: Vec<u32>,
    pub success: Option<Moment>,
    /// No success of other work makes up for the failure.
    pub failure_stands: bool,
}

impl Aftermath {
    pub fn succeeded(&mut self, time: Moment) {
        self.success = self.success.max(Some(time));
    }

    pub fn failed(&mut self, time: Moment, how: String) {
        self.failure = self.failure.take().max(Some((time, how)));
    }

    pub fn keeps_failing(&mut self, time: Moment, how: String) {
        self.failed(time, how);
        self.failure_stands = true;
    }

    pub fn has_recovered(&self) -> bool {
        self.is_over || (!self.failure_stands && self.success > self.failure.as_ref().map(|(time, _)| *time))
    }
}
