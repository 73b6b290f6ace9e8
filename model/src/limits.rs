//! Describes the cgroup limits on a process, and how hard they press on it.

use super::{Text, snapshot::Progress};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Limits {
    /// The limits of the process's own cgroups and of their parents, innermost first.
    pub all: Vec<Limit>,
    /// Time between two scans that both found a thread reclaiming memory, or reading a page back in.
    pub memory_wait_ns: Progress,
    /// Time between two scans that both found a thread on a CPU, or waiting for one.
    pub runnable_ns: Progress,
    pub major_faults: Progress,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Limit {
    pub kind: LimitKind,
    pub cgroup: Text,
    pub is_version_1: bool,
    /// The unit is bytes, tasks, or microseconds of CPU time in each period.
    pub limit: u64,
    /// Counts the reclaims at this limit, the throttled periods, or the refused forks.
    pub hits: Progress,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LimitKind {
    MemoryMax { used: u64 },
    MemoryHigh { used: u64 },
    CpuQuota { period_us: u64 },
    Pids { used: u64 },
}
