//! Gathers the symptoms that share a root, which is what makes one fault one incident.

use super::{
    retries, states,
    trail::{ChainResolver, Link, WaitChain},
    words,
};
use crate::model::{
    Cause, Device, Helper, Root, Snapshot, VolumeMount,
    fairness::Tenant,
    faults::{AbandonedWaits, BadState, FailingCall},
    plural,
    snapshot::{Age, FailingHelper, OwnershipWalk, RunningHelper, Wait},
};
use std::collections::{BTreeMap, BTreeSet};

pub struct Case<'a> {
    pub snapshot: &'a Snapshot,
    pub root: Root,
    pub cause: Cause,
    /// That of its oldest symptom that is overdue.
    pub age: Age,
    /// From the first wait, or the filesystem, to the root.
    pub links: Vec<Link>,
    /// The oldest first.
    pub waits: Vec<&'a Wait>,
    /// Every filesystem on any of its trails.
    pub filesystems: BTreeSet<Device>,
    /// The outermost first.
    pub helpers: Vec<&'a RunningHelper>,
    pub failures: Vec<&'a FailingHelper>,
    pub walk: Option<&'a OwnershipWalk>,
    /// Retry loops that are the case, or that follow from it.
    pub calls: Vec<&'a FailingCall>,
    pub abandoned: Vec<&'a AbandonedWaits>,
    pub states: Vec<&'a BadState>,
}

struct Cases<'a> {
    snapshot: &'a Snapshot,
    by_root: BTreeMap<Root, Case<'a>>,
}

impl<'a> Cases<'a> {
    /// Only an overdue symptom opens a case. One that is not yet overdue joins a case that is open.
    fn add(&mut self, trail: WaitChain, age: Age) -> Option<&mut Case<'a>> {
        let (snapshot, is_due) = (self.snapshot, self.snapshot.is_due(&age));
        if !is_due && !self.by_root.contains_key(&trail.root) {
            return None;
        }
        let case = self.by_root.entry(trail.root.clone()).or_insert_with(|| Case {
            snapshot,
            root: trail.root,
            cause: trail.cause,
            age,
            links: trail.links.clone(),
            waits: Vec::new(),
            filesystems: BTreeSet::new(),
            helpers: Vec::new(),
            failures: Vec::new(),
            walk: None,
            calls: Vec::new(),
            abandoned: Vec::new(),
            states: Vec::new(),
        });
        let rank = |cause| (cause != Cause::Unknown, cause != Cause::SlowWriteback);
        if rank(trail.cause) > rank(case.cause) {
            (case.cause, case.links) = (trail.cause, trail.links.clone());
        }
        if is_due && age.since < case.age.since {
            case.age = age;
        }
        case.filesystems.extend(
            trail
                .links
                .iter()
                .filter_map(|link| if let Link::Filesystem(device) = link { Some(device) } else { None }),
        );
        Some(case)
    }
}

impl Cases<'_> {
    /// The way to an open case that involves one of these filesystems, and is a fault.
    fn open_on(&self, filesystems: &[Device], fits: impl Fn(&Case) -> bool) -> Option<WaitChain> {
        let is_fault = |case: &&Case| {
            !matches!(case.cause, Cause::Unknown | Cause::SlowWriteback | Cause::LockContention)
        };
        let case =
            self.by_root.values().filter(is_fault).find(|case| {
                filesystems.iter().any(|device| case.filesystems.contains(device)) && fits(case)
            })?;
        Some(case.trail())
    }

    /// The fault that a failure follows from, if its errno can follow from one.
    fn origin(&self, tracer: &ChainResolver, failure: &FailingCall) -> Option<WaitChain> {
        let filesystems = &failure.facts.filesystems;
        let is_holder = |wait: &&Wait| failure.facts.holds.iter().any(|hold| hold.pid == Some(wait.pid));
        match failure.call.errno?.0 {
            libc::EBUSY => self.open_on(filesystems, |case| case.waits.iter().any(is_holder)),
            libc::ENOSPC => {
                self.by_root.values().find(|case| case.cause == Cause::MountExplosion).map(Case::trail)
            }
            libc::EINVAL | libc::ENOENT | libc::EPERM | libc::EACCES | libc::ENODEV | libc::ENOTDIR => None,
            _ => self.open_on(filesystems, |_| true).or_else(|| {
                // A dead mount in the driver's own namespace backs no volume yet, and so has no case of its own.
                let is_broken = |device: &&Device| {
                    self.snapshot.filesystems.get(device).is_some_and(|found| found.broken.is_some())
                };
                tracer.of_filesystem(*filesystems.iter().find(is_broken)?)
            }),
        }
    }
}

pub fn open_cases(snapshot: &Snapshot) -> Vec<Case<'_>> {
    let (tracer, mut cases) = (ChainResolver::new(snapshot), Cases { snapshot, by_root: BTreeMap::new() });
    let (overdue, recent): (Vec<_>, Vec<_>) =
        snapshot.waits.iter().partition(|wait| snapshot.is_due(&wait.age));
    overdue.into_iter().for_each(|wait| add_wait(&mut cases, &tracer, wait));
    for (device, filesystem) in &snapshot.filesystems {
        let broken = filesystem.broken.map(|broken| broken.age).filter(|_| !filesystem.uses.is_empty());
        let oldest_request = filesystem.fuse.as_ref().and_then(|fuse| fuse.oldest).map(|(_, age)| age);
        for age in broken.into_iter().chain(oldest_request).filter(|age| snapshot.is_due(age)) {
            if let Some(trail) = tracer.of_filesystem(*device) {
                cases.add(trail, age);
            }
        }
    }
    for each in &snapshot.abandoned {
        let trail = tracer.of_wait(&each.last);
        // A daemon that has been continued has nothing to answer until the next try.
        let connection = if let Root::Filesystem(device) = &trail.root {
            snapshot.filesystems.get(device).and_then(|found| found.fuse.as_ref())
        } else {
            None
        };
        let is_idle = trail.cause == Cause::FuseDaemonUnresponsive
            && connection.is_some_and(|fuse| fuse.has_reader && fuse.has_no_request());
        if trail.cause != Cause::Unknown
            && !is_idle
            && let Some(case) = cases.add(trail, each.last.age)
        {
            case.abandoned.push(each);
        }
    }
    recent.into_iter().for_each(|wait| add_wait(&mut cases, &tracer, wait));

    let alone = |root, cause| WaitChain { links: Vec::new(), root, cause };
    for state in &snapshot.states {
        let cause = states::cause(state);
        if let Some(case) = cases.add(alone(Root::Path(cause, state.subject.clone()), cause), state.age) {
            case.states.push(state);
        }
    }
    for failure in &snapshot.failures {
        let Some((cause, subject)) = retries::cause(failure).zip(failure.call.subject()) else { continue };
        let trail = cases
            .origin(&tracer, failure)
            .unwrap_or_else(|| alone(Root::Retry(subject.clone(), failure.call.syscall), cause));
        if let Some(case) = cases.add(trail, failure.age) {
            case.calls.push(failure);
        }
    }
    for failure in &snapshot.helper_failures {
        let job = failure.helper.paths.first().cloned().unwrap_or_default();
        let trail = cases
            .open_on(&failure.filesystems, |_| true)
            .unwrap_or_else(|| alone(Root::Path(Cause::HelperFailed, job), Cause::HelperFailed));
        if let Some(case) = cases.add(trail, failure.age) {
            case.failures.push(failure);
        }
    }
    let outermost = |helper: &Helper| helper.lineage().last().map_or(0, |outermost| outermost.process.pid);
    let mut running: Vec<_> = snapshot.helpers.iter().collect();
    running.sort_by_key(|each| each.helper.lineage().count());
    for each in running {
        let root = Root::Path(Cause::HelperRunning, outermost(&each.helper).to_string().into());
        if let Some(case) = cases.add(alone(root, Cause::HelperRunning), each.age) {
            case.helpers.push(each);
        }
    }
    for walk in &snapshot.ownership_walks {
        if let Some(case) = cases.add(
            alone(Root::Path(Cause::OwnershipWalk, walk.directory.clone()), Cause::OwnershipWalk),
            walk.age,
        ) {
            case.walk = Some(walk);
        }
    }
    cases.by_root.into_values().collect()
}

fn add_wait<'a>(cases: &mut Cases<'a>, tracer: &ChainResolver, wait: &'a Wait) {
    if let Some(case) = cases.add(tracer.of_wait(wait), wait.age) {
        case.waits.push(wait);
    }
}

impl Case<'_> {
    fn trail(&self) -> WaitChain {
        WaitChain { links: Vec::new(), root: self.root.clone(), cause: self.cause }
    }

    /// Whose symptom it is. A state that no process shows is the node's.
    pub fn tenant(&self) -> Tenant {
        let holders = self.states.iter().flat_map(|state| &state.pids).copied();
        let of_process = self.waits.iter().map(|wait| wait.pid).chain(holders).next().map(|pid| {
            let pod = self.snapshot.processes.get(&pid).and_then(|process| process.pod.as_ref());
            pod.map_or_else(|| Tenant::known_by(pid), |pod| Tenant::known_by(&pod.uid))
        });
        let mut callers = (self.calls.iter().map(|each| &each.call.caller))
            .chain(self.failures.iter().map(|each| &each.helper.process))
            .chain(self.helpers.iter().map(|each| &each.helper.process));
        of_process.or_else(|| callers.next().map(Tenant::of)).unwrap_or_default()
    }

    pub fn victim_count(&self) -> usize {
        self.waits.iter().map(|wait| wait.tids.len()).sum()
    }

    pub fn lasted(&self) -> std::time::Duration {
        self.snapshot.clock.now - self.age.since
    }

    /// The volumes involved: those that its symptoms name, then those of its filesystems.
    pub fn uses(&self) -> impl Iterator<Item = &VolumeMount> {
        let filesystems = self.filesystems.iter().filter_map(|device| self.snapshot.filesystems.get(device));
        (self.waits.iter().flat_map(|wait| &wait.uses))
            .chain(self.helpers.iter().flat_map(|each| &each.uses))
            .chain(self.failures.iter().flat_map(|each| &each.uses))
            .chain(self.calls.iter().flat_map(|each| &each.uses))
            .chain(self.states.iter().flat_map(|each| &each.uses))
            .chain(self.walk.iter().flat_map(|walk| &walk.uses))
            .chain(filesystems.flat_map(|filesystem| &filesystem.uses))
    }

    /// `mount (pid 9) waits in readlink`, `14 threads wait`, or that nobody does.
    pub fn who_waits(&self) -> String {
        match (self.waits.first(), self.victim_count()) {
            (None, _) if !self.abandoned.is_empty() => "Its waiters are killed and started again".to_owned(),
            (None, _) => "No thread waits yet".to_owned(),
            (Some(wait), 1) => {
                format!("{} waits{}", words::process(self.snapshot, wait.pid), words::in_syscall(wait))
            }
            (_, count) => format!("{} wait", plural(count, "thread")),
        }
    }
}
