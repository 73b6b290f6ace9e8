//! Reads the memory, CPU and PID limits of a process's cgroups, and the counters that show them at work.

use super::{members::AgentField, memory::Memory, process::cgroup_path, threads::Thread};
use crate::model::{Text, limits::LimitKind};
use mountwatch_ebpf::layout::{Member, ProbeField};

const MAX_DEPTH: usize = 32;
const MAX_PIDS: u64 = 4 << 20;
/// The kernel stores "no limit" as a number near the top of the range.
const UNLIMITED: u64 = 1 << 60;

/// A thread in these functions reclaims its cgroup's memory, sleeps as a penalty, or reads a page back in.
const MEMORY_WAITS: &[&str] = &[
    "try_to_free_mem_cgroup_pages",
    "mem_cgroup_handle_over_high",
    "mem_cgroup_oom",
    "reclaim_high",
    "filemap_fault",
    "do_swap_page",
];

pub struct CgroupLimit {
    pub kind: LimitKind,
    pub cgroup: Text,
    pub is_version_1: bool,
    pub limit: u64,
    pub hits: u64,
}

pub struct Pressure {
    pub limits: Vec<CgroupLimit>,
    pub waits_for_memory: bool,
    pub major_faults: u64,
}

/// `thread` is a living one among the process's `threads`.
pub fn read(memory: &Memory, thread: &Thread, threads: &[&Thread]) -> Pressure {
    let reader = Reader { memory, task: thread.raw.task };
    let of_memory = reader.states(ProbeField::MemoryController).flat_map(|state| reader.memory_limits(state));
    let mut limits: Vec<_> = of_memory.flatten().collect();
    limits.extend(reader.states(AgentField::CpuController).filter_map(|state| reader.cpu_quota(state)));
    limits.extend(reader.states(AgentField::PidsController).filter_map(|state| reader.pids_limit(state)));
    // A running thread has no stack to show its reclaim.
    let waits_for_memory = threads.iter().any(|thread| {
        thread.stack.has(MEMORY_WAITS) || memory.pointer(thread.raw.task, AgentField::TaskReclaim).is_some()
    });
    let signal = memory.pointer(thread.raw.task, ProbeField::TaskSignal);
    let of_exited = signal.and_then(|signal| memory.read(signal, AgentField::SignalMajorFaults)).unwrap_or(0);
    let faults =
        threads.iter().filter_map(|thread| memory.read(thread.raw.task, AgentField::TaskMajorFaults));
    Pressure { limits, waits_for_memory, major_faults: faults.fold(of_exited, u64::wrapping_add) }
}

struct Reader<'a> {
    memory: &'a Memory,
    task: u64,
}

impl Reader<'_> {
    /// Lists a controller's state in the task's cgroup and in each parent. Each state starts its own structure.
    fn states(&self, controller: impl Member) -> impl Iterator<Item = u64> {
        let memory = self.memory;
        let set = memory.pointer(self.task, ProbeField::TaskCgroups);
        let own = set.and_then(|set| self.element(set, ProbeField::CgroupsControllers, controller));
        std::iter::successors(own.filter(|own| *own != 0), |state| {
            memory.pointer(*state, AgentField::ControllerParent)
        })
        .take(MAX_DEPTH)
    }

    /// Reads the word of an array that an enum's value selects.
    fn element(&self, base: u64, array: impl Member, index: impl Member) -> Option<u64> {
        self.memory.at(self.memory.field(base, array)?.checked_add(8 * self.memory.offset(index)?)?)
    }

    fn limit(&self, state: u64, kind: LimitKind, limit: u64, hits: u64) -> Option<CgroupLimit> {
        let memory = self.memory;
        let cgroup = memory.pointer(state, ProbeField::ControllerCgroup)?;
        let unified = memory
            .pointer(memory.pointer(self.task, ProbeField::TaskCgroups)?, ProbeField::CgroupsUnified)?;
        let root = |cgroup| memory.pointer(cgroup, ProbeField::CgroupRoot);
        let is_version_1 = root(cgroup)? != root(unified)?;
        Some(CgroupLimit { kind, cgroup: cgroup_path(memory, cgroup), is_version_1, limit, hits })
    }

    fn memory_limits(&self, state: u64) -> [Option<CgroupLimit>; 2] {
        let page = rustix::param::page_size() as u64;
        let bytes = |member| self.memory.read::<u64>(state, member)?.checked_mul(page);
        let read = |member, event, kind: fn(u64) -> LimitKind| {
            let limit = bytes(member).filter(|limit| *limit < UNLIMITED)?;
            let hits = self.element(state, AgentField::MemoryEvents, event)?;
            self.limit(state, kind(bytes(AgentField::MemoryUsed)?), limit, hits)
        };
        [
            read(AgentField::MemoryHigh, AgentField::MemoryHighEvent, |used| LimitKind::MemoryHigh { used }),
            read(AgentField::MemoryMax, AgentField::MemoryMaxEvent, |used| LimitKind::MemoryMax { used }),
        ]
    }

    fn cpu_quota(&self, state: u64) -> Option<CgroupLimit> {
        let micros = |member| {
            self.memory
                .read::<u64>(state, member)
                .filter(|ns| (1000..UNLIMITED).contains(ns))
                .map(|ns| ns / 1000)
        };
        let (quota, period_us) = (micros(AgentField::CpuQuota)?, micros(AgentField::CpuPeriod)?);
        let throttled: u32 = self.memory.read(state, AgentField::CpuThrottledPeriods)?;
        self.limit(state, LimitKind::CpuQuota { period_us }, quota, throttled.into())
    }

    fn pids_limit(&self, state: u64) -> Option<CgroupLimit> {
        let memory = self.memory;
        let limit = memory.read(state, AgentField::PidsLimit).filter(|limit| *limit <= MAX_PIDS)?;
        // A refusal is counted in the cgroup that forked, whichever parent has the limit.
        let own = self.states(AgentField::PidsController).next()?;
        let refused = self
            .element(own, AgentField::PidsEvents, AgentField::PidsRefusedEvent)
            .or_else(|| memory.read(own, AgentField::PidsOldRefusals))?;
        self.limit(
            state,
            LimitKind::Pids { used: memory.read(state, AgentField::PidsCount)? },
            limit,
            refused,
        )
    }
}
