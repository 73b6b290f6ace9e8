//! Samples how hard a process's cgroup limits press on it.

use crate::{
    backend::api::Scan,
    model::{
        Moment, ThreadState,
        limits::{Limit, LimitKind, Limits},
    },
};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

/// Adds up the time between two scans that both found a state, so that one glimpse counts for nothing.
#[derive(Default)]
struct Spell {
    seen: Option<Moment>,
    total_ns: u64,
}

impl Spell {
    fn sample(&mut self, now: Moment, holds: bool) -> u64 {
        let before = std::mem::replace(&mut self.seen, holds.then_some(now));
        self.total_ns += before.filter(|_| holds).map_or(0, |before| now.0.saturating_sub(before.0));
        self.total_ns
    }
}

#[derive(Default)]
pub struct Sampler {
    memory_wait: Spell,
    runnable: Spell,
}

impl Sampler {
    /// Returns `None` if the process has no limit.
    pub fn sample(&mut self, scan: &mut Scan, pid: u32) -> Option<Limits> {
        let (threads, now) = (scan.threads.process(pid), scan.snapshot.clock.now);
        let pressure = scan.kernel.pressure(scan.threads.living(pid)?, threads);
        let is_runnable = threads.iter().any(|thread| thread.state() == ThreadState::Running);
        let memory_wait = self.memory_wait.sample(now, pressure.waits_for_memory);
        let runnable = self.runnable.sample(now, is_runnable);
        let all = pressure.limits.into_iter().map(|found| {
            let name = match found.kind {
                LimitKind::MemoryMax { .. } => "reclaims at memory.max",
                LimitKind::MemoryHigh { .. } => "reclaims at memory.high",
                LimitKind::CpuQuota { .. } => "throttled periods",
                LimitKind::Pids { .. } => "refused forks",
            };
            let key = BuildHasherDefault::<DefaultHasher>::new().hash_one((pid, &found.cgroup));
            Limit {
                hits: scan.sample((name, key), found.hits),
                kind: found.kind,
                cgroup: found.cgroup,
                is_version_1: found.is_version_1,
                limit: found.limit,
            }
        });
        Some(Limits {
            all: Some(all.collect::<Vec<_>>()).filter(|all| !all.is_empty())?,
            memory_wait_ns: scan.sample(("memory wait", pid.into()), memory_wait),
            runnable_ns: scan.sample(("runnable time", pid.into()), runnable),
            major_faults: scan.sample(("major faults", pid.into()), pressure.major_faults),
        })
    }
}
