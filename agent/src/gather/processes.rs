//! Describes the processes that a snapshot mentions.

mod limits;

use super::transfers::Transfers;
use crate::{
    backend::api::{Readers, Scan},
    model::{
        Pod, Role, Text, ThreadState,
        snapshot::{Output, Process, ProcessDetail},
    },
};
use std::collections::{BTreeMap, BTreeSet, HashMap};

const MAX_DETAILED: usize = 1024;
const MAX_STACKS: usize = 8;

#[derive(Default)]
pub struct Processes {
    /// The byte counts of the processes that the last scan described in detail.
    transfers: HashMap<u32, Transfers>,
    limits: HashMap<u32, limits::Sampler>,
}

impl Processes {
    pub fn add(&mut self, scan: &mut Scan, readers: &Readers) {
        let mut earlier = std::mem::take(&mut self.transfers);
        let mut earlier_limits = std::mem::take(&mut self.limits);
        let snapshot = &scan.snapshot;
        let waiting: BTreeSet<_> = snapshot
            .waits
            .iter()
            .map(|wait| wait.pid)
            .chain(snapshot.churn.iter().map(|churn| churn.pid))
            .collect();
        let involved: BTreeSet<_> = waiting.union(&scan.suspects).copied().collect();
        // Parents are included because they start helpers and leave zombies.
        let parents = |pids: &BTreeSet<u32>| {
            pids.iter()
                .filter_map(|pid| Some(scan.threads.process(*pid).first()?.parent()))
                .collect::<BTreeSet<_>>()
        };
        let above = parents(&involved);
        let everyone: BTreeSet<_> =
            parents(&above).into_iter().chain(above).chain(involved).filter(|pid| *pid != 0).collect();
        let (zombies, mut pods, mut details) = (scan.threads.zombies(), HashMap::new(), 0);
        let served: BTreeMap<_, _> = readers.all().flat_map(|reader| reader.served()).collect();
        for pid in everyone {
            let Some(mut process) = describe(scan, pid, &mut pods) else { continue };
            process.zombies = zombies.get(&pid).copied().unwrap_or(0);
            let is_driver = scan.names.role(pid, &process.comm) == Some(Role::Driver);
            if (is_driver || scan.suspects.contains(&pid)) && details < MAX_DETAILED {
                let transfers = self.transfers.entry(pid).or_insert(earlier.remove(&pid).unwrap_or_default());
                process.detail = detail(scan, pid, transfers, served.get(&pid).copied()).map(Box::new);
                let sampler =
                    self.limits.entry(pid).or_insert(earlier_limits.remove(&pid).unwrap_or_default());
                process.detail.iter_mut().for_each(|detail| detail.limits = sampler.sample(scan, pid));
                details += 1;
            }
            let tracer = process.detail.as_ref().and_then(|detail| detail.tracer);
            if let Some((tracer, found)) = tracer.and_then(|pid| Some((pid, describe(scan, pid, &mut pods)?)))
            {
                scan.snapshot.processes.entry(tracer).or_insert(found);
            }
            scan.snapshot.processes.insert(pid, process);
        }
        add_departed(scan);
    }
}

fn describe(scan: &Scan, pid: u32, pods: &mut HashMap<u64, (Option<Pod>, Option<Text>)>) -> Option<Process> {
    let threads = scan.threads.process(pid);
    let thread = scan.threads.living(pid).or(threads.first().copied())?;
    let (pod, container) = pods
        .entry(thread.cgroup_id())
        .or_insert_with(|| scan.names.of_cgroup(&scan.kernel.cgroup(thread)))
        .clone();
    // A pod can give its processes any name, but the real kubelet is in no pod. The runtime can be in a pod,
    // while runc sets it up.
    let own_role =
        scan.names.role(pid, &thread.comm()).filter(|role| *role != Role::Kubelet || pod.is_none());
    let parent_role = || {
        let role = scan.names.role(thread.parent(), &scan.threads.living(thread.parent())?.comm());
        role.filter(|role| *role == Role::Driver || (*role == Role::Kubelet && pod.is_none()))
    };
    Some(Process {
        comm: thread.comm(),
        parent: thread.parent(),
        role: own_role.or_else(parent_role),
        pod,
        container,
        state: threads.iter().map(|thread| thread.state()).max(),
        threads: threads.len() as u32,
        zombies: 0,
        detail: None,
    })
}

/// `served` is the number and total size of the requests that the process has answered as a daemon.
fn detail(
    scan: &mut Scan,
    pid: u32,
    transfers: &mut Transfers,
    served: Option<(u64, u64)>,
) -> Option<ProcessDetail> {
    let (thread, threads, now) =
        (scan.threads.living(pid)?, scan.threads.process(pid), scan.snapshot.clock.now);
    let mut counts = BTreeMap::new();
    for thread in threads.iter().filter(|thread| thread.state() != ThreadState::Zombie) {
        *counts.entry(&thread.stack).or_insert(0) += 1;
    }
    let mut stacks: Vec<_> = counts.into_iter().map(|(stack, count)| (count, stack.clone())).collect();
    // Idle threads go last, because their stacks are the least useful.
    stacks.sort_by_key(|(count, stack)| {
        (stack.has(&["futex_", "ep_poll", "do_epoll_wait", "do_nanosleep"]), u32::MAX - count)
    });
    stacks.truncate(MAX_STACKS);
    let (inspector, all_threads) = (scan.kernel, scan.threads);
    let activity = inspector.activity(threads);
    let bytes = transfers.sample(now, &activity);
    let mut sample = |name, value| scan.sample((name, pid.into()), value);
    Some(ProcessDetail {
        stacks,
        io: sample("bytes", bytes.all),
        output: served.map(|(answers, answered_bytes)| Output {
            written: sample("written", bytes.written),
            uploaded: sample("uploaded", bytes.uploaded),
            answers: sample("answers", answers),
            answered_bytes: sample("answered bytes", answered_bytes),
        }),
        cpu_ns: sample("CPU time", activity.cpu_ns),
        tracer: threads
            .iter()
            .find_map(|thread| inspector.tracer(thread))
            .and_then(|tid| Some(all_threads.thread(tid)?.pid())),
        cgroup: inspector.cgroup(thread),
        pids: inspector.pids(thread),
        limits: None,
    })
}

/// Processes that the sweep did not find are described by what the probes saw of them.
fn add_departed(scan: &mut Scan) {
    let snapshot = &scan.snapshot;
    let callers = snapshot.waits.iter().filter_map(|wait| Some(&wait.call.as_ref()?.caller));
    let helpers = snapshot
        .helpers
        .iter()
        .map(|each| &each.helper)
        .chain(snapshot.helper_failures.iter().map(|each| &each.helper));
    let others = snapshot
        .failures
        .iter()
        .map(|each| &each.call)
        .chain(snapshot.states.iter().flat_map(|state| &state.call))
        .map(|call| &call.caller);
    let known: Vec<_> = scan
        .departed
        .iter()
        .chain(callers)
        .chain(others)
        .chain(helpers.map(|helper| &helper.process))
        .cloned()
        .collect();
    for caller in known {
        let (pod, container) = scan.names.of_cgroup(&caller.cgroup);
        let departed = Process {
            role: scan.names.role(caller.pid, &caller.comm),
            comm: caller.comm,
            parent: caller.parent,
            ..Process::default()
        };
        let process = scan.snapshot.processes.entry(caller.pid).or_insert(departed);
        // A zombie has left its cgroup.
        process.pod = process.pod.take().or(pod);
        process.container = process.container.take().or(container);
    }
}
