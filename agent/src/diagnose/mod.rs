//! Turns a snapshot into findings: cause, culprit, evidence and remedy. It is pure.
//!
//! Each symptom is followed to its root (`trail`), symptoms with one root become one case (`case`), and the
//! file for the cause's family explains it.

mod block;
mod case;
mod cluster;
mod errnos;
mod finding;
mod fuse;
mod fuse_progress;
mod helpers;
mod holds;
mod locks;
mod network;
mod remedies;
mod restage;
mod retries;
mod states;
mod stuck;
mod trail;
mod words;

use crate::model::{
    Cause, Culprit, Finding, Holder, MAX_OPEN_INCIDENTS, Note, Remedy, Root, Snapshot,
    fairness::{Tenant, in_turns},
};
use case::Case;
use std::{cmp::Reverse, iter::repeat, time::Duration};

/// How long a wait that is normal for its kind stays `info`.
const PATIENCE: Duration = Duration::from_secs(60);

/// What a family of causes has to say about a case.
#[derive(Default)]
struct Explanation {
    summary: String,
    culprit: Option<Culprit>,
    holders: Vec<Holder>,
    progressing: bool,
    /// Nothing moves, and that is normal for now.
    expected: bool,
    /// It holds its pods up although no thread waits.
    holds_up: bool,
    /// The chain's last link.
    last_link: Option<Note>,
    evidence: Vec<Note>,
    remedy: Vec<Remedy>,
}

/// The gravest first, then the oldest. If they are too many to be open at once, the tenants take turns.
pub fn diagnose(snapshot: &Snapshot) -> Vec<Finding> {
    let (tenants, mut findings): (Vec<_>, Vec<_>) = case::open_cases(snapshot)
        .iter()
        .filter_map(|case| Some((case.tenant(), finding::assemble(case, explain(case)?))))
        .unzip();
    findings.extend(cluster::findings(snapshot, &findings));
    let mut all: Vec<_> = tenants.into_iter().chain(repeat(Tenant::default())).zip(findings).collect();
    all.sort_by_key(|(_, finding)| (Reverse(finding.diagnosis.severity), finding.age.since));
    if all.len() > MAX_OPEN_INCIDENTS {
        in_turns(all)
    } else {
        all.into_iter().map(|(_, finding)| finding).collect()
    }
}

/// `None` if, on a closer look, it is no fault.
fn explain(case: &Case) -> Option<Explanation> {
    match (case.cause, &case.root) {
        (Cause::FuseDaemonStopped, Root::Filesystem(device)) => fuse::stopped(case, *device),
        (Cause::FuseDaemonUnresponsive, Root::Filesystem(device)) => fuse::unresponsive(case, *device),
        (Cause::FuseDaemonGone, Root::Filesystem(device)) => fuse::gone(case, *device),
        (Cause::FuseDeadlock, Root::Filesystem(device)) => fuse::deadlock(case, *device),
        (Cause::FuseNeverInitialized, Root::Filesystem(device)) => fuse::never_initialized(case, *device),
        (Cause::ServerUnreachable, Root::Server(endpoint)) => network::unreachable(case, endpoint),
        (Cause::SlowWriteback, Root::Server(endpoint)) => network::slow(case, endpoint),
        (Cause::ServerStalled, _) => network::stalled(case),
        (Cause::ServerUnreachable, Root::Filesystem(device)) => network::reconnecting(case, *device),
        (Cause::StaleMount, Root::Filesystem(device)) => network::stale(case, *device),
        (Cause::DeviceStalled, Root::BlockDevice(device)) => block::stalled(case, *device),
        (Cause::SlowWriteback, Root::BlockDevice(device)) => block::slow(case, *device),
        (Cause::FilesystemFrozen, Root::Filesystem(device)) => block::frozen(case, *device),
        (_, Root::Retry(..)) => retries::explain(case),
        _ if !case.states.is_empty() => states::explain(case),
        (Cause::LockContention, _) => locks::contention(case),
        (Cause::HelperRunning, _) => helpers::running(case),
        (Cause::HelperFailed, _) => helpers::failed(case),
        (Cause::OwnershipWalk, _) => helpers::ownership_walk(case),
        _ => Some(unknown(case)),
    }
}

fn unknown(case: &Case) -> Explanation {
    let wait = case.waits.first();
    Explanation {
        summary: format!("{}, and nothing that was looked at says why.", case.who_waits()),
        evidence: wait.map(|wait| Note::new("stack", words::stack(&wait.stack))).into_iter().collect(),
        remedy: wait
            .map(|wait| remedies::read_stack(case.snapshot, wait.pid, wait.tids[0]))
            .into_iter()
            .collect(),
        ..Explanation::default()
    }
}
