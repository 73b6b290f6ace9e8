//! Drives the ledger with made-up findings.

use super::*;
use crate::model::{Cause, Note, Severity, Stack, Victim, snapshot::Age};

fn at(millis: u64) -> Moment {
    Moment(millis * 1_000_000)
}

fn finding(root: u32, cause: Cause, since: u64, tid: u32) -> Finding {
    let victim = Victim {
        container: None,
        pid: tid,
        tid,
        comm: "x".into(),
        pod: None,
        syscall: None,
        path: None,
        threads: 1,
        stack: Stack::default(),
    };
    Finding {
        related: Vec::new(),
        failed_calls: Vec::new(),
        failed_helpers: Vec::new(),
        root: Root::Process(root),
        age: Age { since: at(since), is_lower_bound: false, deadline: at(since) },
        ids: [tid].into(),
        paths: Vec::new(),
        uses: Vec::new(),
        calls: Vec::new(),
        helpers: Vec::new(),
        diagnosis: Diagnosis {
            severity: Severity::Warning,
            progressing: false,
            cause,
            summary: String::new(),
            culprit: None,
            holders: Vec::new(),
            victim_count: 1,
            victims: vec![victim],
            blocked: BTreeSet::new(),
            pods: Vec::new(),
            volumes: Vec::new(),
            chain: Vec::new(),
            evidence: Vec::new(),
            remedy: Vec::new(),
        },
    }
}

#[test]
fn an_incident_keeps_its_id_and_start_and_updates_at_most_once_a_second() {
    let mut ledger = Ledger::default();
    let opened = ledger.update(vec![finding(1, Cause::Unknown, 0, 5)], at(100));
    assert!(ledger.update(vec![finding(1, Cause::FuseDeadlock, 50, 6)], at(600)).is_empty());
    let updated = ledger.update(vec![finding(1, Cause::FuseDeadlock, 50, 6)], at(1100));
    assert!(ledger.update(vec![finding(1, Cause::FuseDeadlock, 50, 6)], at(5000)).is_empty());
    let closed = ledger.update(Vec::new(), at(5100));
    let all = [opened, updated, closed].concat();
    assert_eq!(
        all.iter().map(|change| change.state).collect::<Vec<_>>(),
        [State::Open, State::Update, State::Closed]
    );
    assert!(all.iter().all(|change| change.id == all[0].id && change.finding.age.since == at(0)));
    assert_eq!(all[2].closed_reason, Some(ClosedReason::Recovered));
}

#[test]
fn an_incident_that_is_traced_further_keeps_its_id_or_merges() {
    let mut ledger = Ledger::default();
    let opened =
        ledger.update(vec![finding(1, Cause::Unknown, 0, 5), finding(2, Cause::Unknown, 0, 6)], at(100));
    let traced = ledger
        .update(vec![finding(3, Cause::DeviceStalled, 0, 5), finding(2, Cause::Unknown, 0, 6)], at(1100));
    assert!(matches!(&traced[..], [change] if change.id == opened[0].id && change.state == State::Update));
    let joined = ledger.update(vec![finding(3, Cause::DeviceStalled, 0, 6)], at(1200));
    assert_eq!(
        (joined[0].closed_reason, joined[0].merged_into.as_ref()),
        (Some(ClosedReason::Merged), Some(&opened[0].id))
    );
}

#[test]
fn findings_without_room_are_counted_once() {
    let mut ledger = Ledger::default();
    let flood = || (0..MAX_OPEN as u32 + 3).map(|n| finding(n, Cause::Unknown, 0, n)).collect();
    assert_eq!(ledger.update(flood(), at(1)).len(), MAX_OPEN);
    ledger.update(flood(), at(2));
    assert_eq!(ledger.take_lost(), 3);
}

#[test]
fn a_fault_that_shows_as_a_loop_is_awaited_for_kubelets_backoff_after_a_restart() {
    let (hang, mut probe) =
        (finding(1, Cause::ServerUnreachable, 0, 5), finding(2, Cause::ServerUnreachable, 0, 6));
    probe.diagnosis.evidence.push(Note::new("retries", "3 waiters were killed"));
    let mut ledger = Ledger::default();
    ledger.inherit(vec![Carried::new("hang", &hang), Carried::new("probe", &probe)], at(0));
    ledger.update(Vec::new(), at(300_000));
    let ids: Vec<_> =
        ledger.update(vec![hang, probe], at(301_000)).into_iter().map(|change| change.id).collect();
    assert!(ids[0] != "hang" && ids[1] == "probe", "{ids:?}");
}

#[test]
fn a_fault_of_an_earlier_boot_lends_no_id() {
    let found = finding(1, Cause::Unknown, 0, 5);
    let (mut ledger, mut carried) = (Ledger::default(), Carried::new("old", &found));
    carried.is_of_earlier_boot = true;
    ledger.inherit(vec![carried], at(0));
    assert_ne!(ledger.update(vec![found], at(1))[0].id, "old");
}
