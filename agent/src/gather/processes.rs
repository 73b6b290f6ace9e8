//! Describes the processes that a snapshot mentions.

use super::{Pass, history::Counter};
use crate::model::{
    Pod, Role, Text, ThreadState,
    snapshot::{Output, Process, ProcessDetail},
};
use std::collections::{BTreeMap, BTreeSet, HashMap};

const MAX_DETAILED: usize = 1024;
const MAX_STACKS: usize = 8;

/// What a process is to Kubernetes, going by its name.
pub fn role_by_name(comm: &Text) -> Option<Role> {
    match comm.as_str() {
        "kubelet" => Some(Role::Kubelet),
        "crun" | "crio" | "conmon" | "dockerd" => Some(Role::Runtime),
        name if name.starts_with("runc") || name.starts_with("containerd") => Some(Role::Runtime),
        name if name.contains("csi") || name.ends_with("plugin") => Some(Role::Driver),
        _ => None,
    }
}

impl Pass<'_> {
    pub(super) fn add_processes(&mut self) {
        let snapshot = &self.snapshot;
        let waiting: BTreeSet<_> = snapshot
            .waits
            .iter()
            .map(|wait| wait.pid)
            .chain(snapshot.churn.iter().map(|churn| churn.pid))
            .collect();
        let involved: BTreeSet<_> = waiting.union(&self.suspects).copied().collect();
        // Parents run helpers and leave zombies.
        let parents = |pids: &BTreeSet<u32>| {
            pids.iter()
                .filter_map(|pid| Some(self.thread_index.process(*pid).first()?.parent()))
                .collect::<BTreeSet<_>>()
        };
        let above = parents(&involved);
        let everyone: BTreeSet<_> =
            parents(&above).into_iter().chain(above).chain(involved).filter(|pid| *pid != 0).collect();
        let (zombies, mut pods, mut details) = (self.thread_index.zombies(), HashMap::new(), 0);
        let served = self.gatherer.inspector.fuse_served();
        for pid in everyone {
            let Some(mut process) = self.process(pid, &mut pods) else { continue };
            process.zombies = zombies.get(&pid).copied().unwrap_or(0);
            let is_driver = role_by_name(&process.comm) == Some(Role::Driver);
            if (is_driver || self.suspects.contains(&pid)) && details < MAX_DETAILED {
                process.detail = self.detail(pid, served.get(&pid).copied()).map(Box::new);
                details += 1;
            }
            let tracer = process.detail.as_ref().and_then(|detail| detail.tracer);
            if let Some((tracer, found)) = tracer.and_then(|pid| Some((pid, self.process(pid, &mut pods)?))) {
                self.snapshot.processes.entry(tracer).or_insert(found);
            }
            self.snapshot.processes.insert(pid, process);
        }
        self.add_departed();
    }

    fn process(&self, pid: u32, pods: &mut HashMap<u64, (Option<Pod>, Option<Text>)>) -> Option<Process> {
        let threads = self.thread_index.process(pid);
        let thread = self.thread_index.living(pid).or(threads.first().copied())?;
        let (pod, container) = pods
            .entry(thread.cgroup_id())
            .or_insert_with(|| self.gatherer.names.of_cgroup(&self.gatherer.inspector.cgroup(thread)))
            .clone();
        // A pod can call its processes anything, but kubelet and the runtime are in none, except while runc sets one up.
        let own_role = role_by_name(&thread.comm()).filter(|role| *role != Role::Kubelet || pod.is_none());
        let parent_role = || {
            role_by_name(&self.thread_index.living(thread.parent())?.comm())
                .filter(|role| *role != Role::Runtime)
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

    /// `served` is the count and the size of the FUSE requests that it has answered.
    fn detail(&mut self, pid: u32, served: Option<(u64, u64)>) -> Option<ProcessDetail> {
        let (thread, threads, now) =
            (self.thread_index.living(pid)?, self.thread_index.process(pid), self.snapshot.clock.now);
        let mut counts = BTreeMap::new();
        for thread in threads.iter().filter(|thread| thread.state() != ThreadState::Zombie) {
            *counts.entry(&thread.stack).or_insert(0) += 1;
        }
        let mut stacks: Vec<_> = counts.into_iter().map(|(stack, count)| (count, stack.clone())).collect();
        // Parked threads say least.
        stacks.sort_by_key(|(count, stack)| {
            (stack.has(&["futex_", "ep_poll", "do_epoll_wait", "do_nanosleep"]), u32::MAX - count)
        });
        stacks.truncate(MAX_STACKS);
        let (inspector, history) = (&self.gatherer.inspector, &mut self.gatherer.history);
        let activity = inspector.activity(threads);
        let bytes = history.transfers(pid, now, &activity);
        let mut sample = |counter: fn(u32) -> Counter, value| history.sample(counter(pid), now, value);
        Some(ProcessDetail {
            stacks,
            io: sample(Counter::Bytes, bytes.all),
            output: served.map(|(answers, answered_bytes)| Output {
                written: sample(Counter::Written, bytes.written),
                uploaded: sample(Counter::Uploaded, bytes.uploaded),
                answers: sample(Counter::Answers, answers),
                answered_bytes: sample(Counter::AnsweredBytes, answered_bytes),
            }),
            cpu_ns: sample(Counter::Cpu, activity.cpu_ns),
            tracer: threads
                .iter()
                .find_map(|thread| inspector.tracer(thread))
                .and_then(|tid| Some(self.thread_index.thread(tid)?.pid())),
            cgroup: inspector.cgroup(thread),
            pids: inspector.pids(thread),
        })
    }

    /// Processes that the sweep did not find are described by what the probes saw of them.
    fn add_departed(&mut self) {
        let snapshot = &self.snapshot;
        let dead = snapshot
            .filesystems
            .values()
            .filter_map(|filesystem| Some(&filesystem.fuse.as_ref()?.death.as_ref()?.process));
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
        let known: Vec<_> =
            dead.chain(callers).chain(others).chain(helpers.map(|helper| &helper.process)).cloned().collect();
        for caller in known {
            let (pod, container) = self.gatherer.names.of_cgroup(&caller.cgroup);
            let departed = Process {
                role: role_by_name(&caller.comm),
                comm: caller.comm,
                parent: caller.parent,
                ..Process::default()
            };
            let process = self.snapshot.processes.entry(caller.pid).or_insert(departed);
            // A zombie has left its cgroup.
            process.pod = process.pod.take().or(pod);
            process.container = process.container.take().or(container);
        }
    }
}
