//! Adds what every cause has in common to an explanation: victims, pods, chain and severity.

use super::{
    csi_calls, remedies,
    rules::{holds, retries},
    stuck, words,
};
use crate::{
    backend::api::{Backends, Case, Explanation},
    model::{
        Culprit, Diagnosis, Finding, Note, Role, Root, Severity, Stack, Text, Victim, csi::Purpose, plural,
        snapshot::Wait,
    },
    util::distinct,
};
use std::collections::{BTreeMap, BTreeSet, HashSet};

const MAX_VICTIMS: usize = 8;
const MAX_HOLDERS: usize = 256;
const MAX_BYSTANDERS: usize = 3;
const MAX_CSI_CALLS: usize = 256;
const MAX_PATHS: usize = 2048;

pub fn assemble(case: &Case, explanation: Explanation, backends: &Backends) -> Finding {
    let snapshot = case.snapshot;
    let processes = || case.waits.iter().filter_map(|wait| snapshot.processes.get(&wait.pid));
    let blocked: BTreeSet<_> = processes().filter_map(|process| process.role).collect();
    let pods = distinct(
        case.uses()
            .filter_map(|each| each.pod.as_ref())
            .chain(processes().filter_map(|process| process.pod.as_ref())),
    );
    let volumes = distinct(case.uses().map(|each| &each.volume));
    let holds_up = explanation.holds_up
        || !(case.waits.is_empty()
            && case.calls.is_empty()
            && case.failures.is_empty()
            && case.abandoned.is_empty())
        || case.csi_calls.iter().any(|each| each.call.changes_volume());
    let may_have_pods = case.driver.is_some_and(|driver| !driver.sees_pods);
    let severity = match () {
        () if explanation.progressing || explanation.expected => Severity::Info,
        () if holds_up
            && (may_have_pods || !(pods.is_empty() && volumes.is_empty() && blocked.is_empty())) =>
        {
            Severity::Critical
        }
        () => Severity::Warning,
    };
    let sample = sample(case);
    let first = case.waits.first().map(|wait| {
        let path = wait.path.as_ref().map(|path| format!(" on {path}")).unwrap_or_default();
        Note::new(
            "thread",
            format!("{} waits{}{path}", words::process(snapshot, wait.pid), words::in_syscall(wait)),
        )
    });
    let call = case.csi_calls.iter().find(|each| each.call.purpose() != Purpose::Statistics);
    let call = call.map(|each| {
        Note::new("csi-call", format!("{} calls {}", each.call.kubelet, each.call.request.method))
    });
    let dial = case.driver.and_then(|driver| driver.socket.as_ref()).filter(|_| case.waits.is_empty());
    // The first thread need not be the one that the call waits for.
    let call = call.filter(|_| case.waits.first().is_none_or(|wait| wait.csi_call().is_some()));
    let call = call.or(dial.map(|socket| Note::new("csi-socket", format!("kubelet dials {socket}"))));
    let links = case.links.iter().map(|link| words::link(case, link));
    let gaps = snapshot.gaps.iter().map(|gap| Note::new("gap", gap));
    let mut holders = explanation.holders;
    if !matches!(case.root, Root::Retry(..)) {
        holders.extend(case.calls.iter().flat_map(|failure| holds::holders(snapshot, &failure.facts)));
    }
    let culprit = explanation.culprit;
    let left_behind = left_behind(case);
    let ids = case.waits.iter().flat_map(|wait| wait.tids.iter().chain([&wait.pid])).copied();
    let ids = ids
        .chain(left_behind.iter().map(|victim| victim.pid))
        .chain(holders.iter().filter_map(|holder| holder.pid))
        .chain(culprit.iter().filter_map(|culprit| culprit.pid));
    let ids = ids.chain(case.helpers.iter().map(|each| each.helper.process.pid)).collect();
    holders.truncate(MAX_HOLDERS);
    let stuck_helpers =
        sample.iter().filter(|wait| wait.call.is_none()).filter_map(|wait| wait.helper.as_ref());
    Finding {
        root: case.root.clone(),
        age: case.age,
        ids,
        paths: paths(case),
        uses: distinct(case.uses()),
        calls: sample.iter().filter_map(|wait| wait.call.as_deref().cloned()).collect(),
        helpers: stuck_helpers.chain(case.helpers.last().map(|each| &each.helper)).cloned().collect(),
        failed_calls: case.calls.iter().take(MAX_VICTIMS).map(|each| each.call.clone()).collect(),
        failed_helpers: case.failures.iter().take(MAX_VICTIMS).map(|each| each.helper.clone()).collect(),
        csi_calls: case.csi_calls.iter().take(MAX_CSI_CALLS).map(|each| each.call.clone()).collect(),
        related: Vec::new(),
        stuck: stuck::work(case, &sample, backends),
        diagnosis: Diagnosis {
            severity,
            progressing: explanation.progressing,
            cause: case.cause,
            summary: explanation.summary + &csi_calls::quotation(case).unwrap_or_default(),
            culprit,
            holders,
            victim_count: case.victim_count() as u32,
            victims: sample
                .iter()
                .map(|wait| victim(case, wait))
                .chain(left_behind)
                .take(MAX_VICTIMS)
                .collect(),
            blocked,
            pods,
            volumes,
            chain: call.into_iter().chain(first).chain(links).chain(explanation.last_link).collect(),
            evidence: explanation
                .evidence
                .into_iter()
                .chain(csi_calls::evidence(case))
                .chain(loops(case))
                .chain(side_effects(case))
                .chain(explanation.proof)
                .chain(gaps)
                .collect(),
            remedy: remedies::in_safe_order(snapshot, explanation.remedy),
        },
    }
}

/// Gives a note for each call, helper or waiter that keeps trying.
fn loops<'a>(case: &'a Case) -> impl Iterator<Item = Note> + use<'a> {
    let calls = case.calls.iter().map(|failure| retries::evidence(failure));
    let helpers = case.failures.iter().map(|each| {
        retries::tries(
            &format!("{} {}", each.helper.process.comm, each.helper.outcome(each.ending)),
            &each.tries,
        )
    });
    let waiters = case.abandoned.iter().map(|each| {
        retries::tries(
            &format!("{} gave up waiting{}", each.comm, words::in_syscall(&each.last)),
            &each.tries,
        )
    });
    calls.chain(helpers).chain(waiters).take(MAX_VICTIMS)
}

fn paths(case: &Case) -> Vec<Text> {
    let filesystems = case.all_filesystems().map(|(_, filesystem)| filesystem);
    let helpers =
        case.helpers.iter().map(|each| &each.helper).chain(case.failures.iter().map(|each| &each.helper));
    let all = (case.uses().map(|each| &each.path))
        .chain(filesystems.flat_map(|filesystem| &filesystem.mount_points))
        .chain(case.waits.iter().flat_map(|wait| &wait.path))
        .chain(case.calls.iter().flat_map(|failure| failure.call.paths()))
        .chain(
            helpers.chain(case.waits.iter().flat_map(|wait| &wait.helper)).flat_map(|helper| &helper.paths),
        );
    distinct(all).into_iter().take(MAX_PATHS).collect()
}

/// Picks the oldest wait, then those that tell most: calls, helpers, new programs, new stacks and new processes.
fn sample<'a>(case: &Case<'a>) -> Vec<&'a Wait> {
    let (mut names, mut stacks, mut pids) = (HashSet::new(), HashSet::new(), HashSet::new());
    let score = |(index, wait): (usize, &&'a Wait)| {
        let process = case.snapshot.processes.get(&wait.pid);
        let is_new = [
            names.insert(process.map(|process| &process.comm)),
            stacks.insert(&wait.stack),
            pids.insert(wait.pid),
        ];
        let is_vital = wait.call.is_some()
            || wait.helper.is_some()
            || process.is_some_and(|process| process.role.is_some());
        let novelty = is_new.iter().fold(0, |score, is_new| 2 * score + u8::from(*is_new));
        (std::cmp::Reverse((index == 0, is_vital && novelty > 1, novelty, is_vital)), index, *wait)
    };
    let mut scored: Vec<_> = case.waits.iter().enumerate().map(score).collect();
    scored.sort_by_key(|(score, index, _)| (*score, *index));
    scored.into_iter().take(MAX_VICTIMS).map(|(.., wait)| wait).collect()
}

fn victim(case: &Case, wait: &Wait) -> Victim {
    let process = case.snapshot.processes.get(&wait.pid);
    Victim {
        pid: wait.pid,
        tid: wait.tids[0],
        comm: process.map(|process| process.comm.clone()).unwrap_or_default(),
        pod: process.and_then(|process| process.pod.clone()),
        container: process.and_then(|process| process.container.clone()),
        syscall: wait.syscall.clone(),
        path: wait.path.clone(),
        threads: wait.tids.len() as u32,
        stack: wait.stack.clone(),
    }
}

/// Lists the processes that still have a mount which the node has lost, and that do not wait on it.
fn left_behind(case: &Case) -> Vec<Victim> {
    let filesystems = case.all_filesystems().map(|(_, filesystem)| filesystem);
    let pids = filesystems.flat_map(|filesystem| &filesystem.left_with);
    let victim = |pid: &u32| {
        let Culprit { comm, pod, container, .. } = words::culprit(case.snapshot, *pid);
        let (comm, stack) = (comm.unwrap_or_default(), Stack::default());
        Victim { pid: *pid, tid: *pid, comm, pod, container, syscall: None, path: None, threads: 0, stack }
    };
    pids.filter(|pid| case.waits.iter().all(|wait| wait.pid != **pid)).map(victim).collect()
}

/// Says what the fault does to the processes that the node depends on: blocked threads, `pids.max` and zombies.
fn side_effects(case: &Case) -> Vec<Note> {
    let snapshot = case.snapshot;
    let mut blocked = BTreeMap::new();
    for wait in &case.waits {
        *blocked.entry(wait.pid).or_insert(0) += wait.tids.len();
        // A helper's parent is the one that waits for it, or fails to.
        let parent = snapshot.processes.get(&wait.pid).map(|process| process.parent);
        let outermost = wait
            .helper
            .as_ref()
            .and_then(|helper| helper.lineage().last())
            .map(|helper| helper.process.parent);
        blocked.extend(
            outermost.or(parent).filter(|parent| !blocked.contains_key(parent)).map(|parent| (parent, 0)),
        );
    }
    let known: Vec<_> = blocked
        .iter()
        .filter_map(|(pid, count)| {
            Some((words::process(snapshot, *pid), snapshot.processes.get(pid)?, *count))
        })
        .collect();
    let vital =
        known.iter().filter(|(_, process, count)| process.role.is_some() && *count > 1).take(MAX_BYSTANDERS);
    let vital = vital.map(|(name, process, count)| {
        Note::new(
            "stranded-threads",
            format!("{name} has {count} of its {} blocked", plural(process.threads, "thread")),
        )
    });
    let limited = known.iter().filter(|(_, process, _)| process.role == Some(Role::Driver)).filter_map(
        |(name, process, _)| {
            let (count, limit) = process.detail.as_ref()?.pids?;
            Some(Note::new(
                "pids-limit",
                format!("the cgroup of {name} has {count} of the {limit} tasks that pids.max allows"),
            ))
        },
    );
    let unreaped = known.iter().filter(|(_, process, _)| process.zombies > 0).take(MAX_BYSTANDERS);
    let unreaped = unreaped.map(|(name, process, _)| {
        Note::new("zombies", format!("{name} has not reaped {}", plural(process.zombies, "zombie")))
    });
    vital.chain(limited.take(MAX_BYSTANDERS)).chain(unreaped).collect()
}
