//! Drives `OpenIncidents` with made-up findings.

use super::*;
use crate::model::{Cause, Diagnosis, Note, Remedy, Severity, Stack, Victim, csi, snapshot::Age};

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
        stuck: Default::default(),
        failed_calls: Vec::new(),
        failed_helpers: Vec::new(),
        csi_calls: Vec::new(),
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

fn scan(
    open_incidents: &mut OpenIncidents,
    findings: Vec<Finding>,
    millis: u64,
    aftermath: &Aftermath,
) -> Vec<Change> {
    open_incidents.follow(findings, Scan { began: at(millis), now: at(millis) }, |_, _| aftermath.clone())
}

fn works() -> Aftermath {
    Aftermath { success: Some(at(0)), ..Aftermath::default() }
}

/// Returns `OpenIncidents` with the default timeout, and a critical finding on a path.
fn incidents_and_alarm(cause: Cause) -> (OpenIncidents, Finding) {
    let mut alarm = Finding { paths: vec!["/volume".into()], ..finding(1, cause, 0, 5) };
    alarm.diagnosis.severity = Severity::Critical;
    (OpenIncidents::new(Duration::from_secs(10)), alarm)
}

fn milder(alarm: &Finding, cause: Cause) -> Finding {
    let mut finding = alarm.clone();
    (finding.diagnosis.cause, finding.diagnosis.severity) = (cause, Severity::Info);
    finding
}

#[test]
fn the_closing_record_says_what_the_fault_was_and_offers_no_stale_step() {
    let (mut open_incidents, mut alarm) = incidents_and_alarm(Cause::ServerUnreachable);
    let step = || Remedy::new("true", "node", "Look.");
    alarm.diagnosis.remedy = vec![step(), step().about(5), step().about(6), step().risking("Data.")];
    scan(&mut open_incidents, vec![alarm.clone()], 10_000, &works());
    for second in 11..60 {
        scan(&mut open_incidents, vec![milder(&alarm, Cause::Unknown)], second * 1000, &works());
    }
    assert_eq!(open_incidents.current(at(60_000))[0].finding.diagnosis.severity, Severity::Info);
    let one_has_exited = Aftermath { exited: vec![5], ..works() };
    let closing = &scan(&mut open_incidents, Vec::new(), 60_000, &one_has_exited)[0].finding.diagnosis;
    assert_eq!((closing.cause, closing.severity), (Cause::ServerUnreachable, Severity::Critical));
    assert_eq!(closing.remedy, [step(), step().about(6)]);
}

#[test]
fn severity_does_not_swing_with_each_sample() {
    let (mut open_incidents, alarm) = incidents_and_alarm(Cause::FuseDaemonUnresponsive);
    let slow = milder(&alarm, Cause::FuseDaemonUnresponsive);
    let mut swings = |period: u64, seconds: std::ops::Range<u64>| {
        let sample = |second: u64| {
            let finding = if (second / period).is_multiple_of(2) { &alarm } else { &slow };
            scan(&mut open_incidents, vec![finding.clone()], second * 1000, &works()).len()
        };
        seconds.map(sample).sum::<usize>()
    };
    assert_eq!(swings(10, 0..600), 1, "a burst shows as progress for one timeout");
    assert_eq!(swings(30, 600..1200), 2, "it eases once, and then waits longer");
}

#[test]
fn work_that_failed_keeps_its_incident_open_until_it_is_abandoned() {
    let (mut open_incidents, alarm) = incidents_and_alarm(Cause::DeviceStalled);
    let mut failed = Aftermath::default();
    failed.succeeded(at(10_100));
    failed.failed(at(10_200), "fsync ended with ENOSPC".to_owned());
    scan(&mut open_incidents, vec![alarm], 10_000, &failed);
    let changes: Vec<_> =
        (11..200).flat_map(|second| scan(&mut open_incidents, Vec::new(), second * 1000, &failed)).collect();
    let [quiet, closing] = &changes[..] else { panic!("{changes:#?}") };
    assert!(quiet.is_quiet && quiet.finding.diagnosis.summary.contains("fsync ended with ENOSPC"));
    assert_eq!((closing.closed_reason, closing.time), (Some(ClosedReason::Abandoned), at(151_000)));
}

#[test]
fn a_fault_that_comes_back_keeps_its_id_and_stops_closing() {
    let (mut open_incidents, alarm) = incidents_and_alarm(Cause::FuseDaemonStopped);
    // It is overdue for one timeout in three.
    let findings = |second: u64| Vec::from_iter((second % 30 < 10 && second < 300).then(|| alarm.clone()));
    let changes: Vec<_> = (0..500)
        .flat_map(|second| scan(&mut open_incidents, findings(second), second * 1000, &works()))
        .collect();
    assert!(changes.iter().all(|change| change.id == changes[0].id));
    let closings = changes.iter().filter(|change| change.state == State::Closed);
    assert_eq!(closings.map(|change| change.recurrences).collect::<Vec<_>>(), [0, 9]);

    let elsewhere = Finding { paths: vec!["/other".into()], ..alarm.clone() };
    assert_ne!(scan(&mut open_incidents, vec![elsewhere], 501_000, &works())[0].id, changes[0].id);
}

#[test]
fn an_incident_keeps_its_id_and_start_and_updates_at_most_once_a_second() {
    let mut open_incidents = OpenIncidents::default();
    let opened = open_incidents.update(vec![finding(1, Cause::Unknown, 0, 5)], at(100));
    assert!(open_incidents.update(vec![finding(1, Cause::FuseDeadlock, 50, 6)], at(600)).is_empty());
    let updated = open_incidents.update(vec![finding(1, Cause::FuseDeadlock, 50, 6)], at(1100));
    assert!(open_incidents.update(vec![finding(1, Cause::FuseDeadlock, 50, 6)], at(5000)).is_empty());
    let closed = scan(&mut open_incidents, Vec::new(), 5100, &works());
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
    let mut open_incidents = OpenIncidents::default();
    let opened = open_incidents
        .update(vec![finding(1, Cause::Unknown, 0, 5), finding(2, Cause::Unknown, 0, 6)], at(100));
    let traced = open_incidents
        .update(vec![finding(3, Cause::DeviceStalled, 0, 5), finding(2, Cause::Unknown, 0, 6)], at(1100));
    assert!(matches!(&traced[..], [change] if change.id == opened[0].id && change.state == State::Update));
    let joined = open_incidents.update(vec![finding(3, Cause::DeviceStalled, 0, 6)], at(1200));
    assert_eq!(
        (joined[0].closed_reason, joined[0].merged_into.as_ref()),
        (Some(ClosedReason::Merged), Some(&opened[0].id))
    );
}

#[test]
fn findings_without_room_are_counted_once() {
    let mut open_incidents = OpenIncidents::default();
    let flood = || (0..MAX_OPEN_INCIDENTS as u32 + 3).map(|n| finding(n, Cause::Unknown, 0, n)).collect();
    assert_eq!(open_incidents.update(flood(), at(1)).len(), MAX_OPEN_INCIDENTS);
    open_incidents.update(flood(), at(2));
    assert_eq!(open_incidents.take_lost(), 3);
}

#[test]
fn a_fault_that_shows_as_a_loop_is_awaited_for_kubelets_backoff_after_a_restart() {
    let (hang, mut probe) =
        (finding(1, Cause::ServerUnreachable, 0, 5), finding(2, Cause::ServerUnreachable, 0, 6));
    probe.diagnosis.evidence.push(Note::new("retries", "3 waiters were killed"));
    let mut open_incidents = OpenIncidents::default();
    open_incidents
        .inherit(vec![SavedIncident::new("hang", &hang), SavedIncident::new("probe", &probe)], at(0));
    open_incidents.update(Vec::new(), at(300_000));
    let ids: Vec<_> =
        open_incidents.update(vec![hang, probe], at(301_000)).into_iter().map(|change| change.id).collect();
    assert!(ids[0] != "hang" && ids[1] == "probe", "{ids:?}");
}

#[test]
fn a_fault_of_an_earlier_boot_lends_no_id() {
    let found = finding(1, Cause::Unknown, 0, 5);
    let (mut open_incidents, mut saved) = (OpenIncidents::default(), SavedIncident::new("old", &found));
    saved.is_of_earlier_boot = true;
    open_incidents.inherit(vec![saved], at(0));
    assert_ne!(open_incidents.update(vec![found], at(1))[0].id, "old");
}

/// Each call has an ID, and publishes to a directory.
fn with_calls(mut finding: Finding, calls: &[(u64, &str)]) -> Finding {
    for &(id, target) in calls {
        let request = csi::Request {
            method: "NodePublishVolume".into(),
            target: Some(target.into()),
            ..Default::default()
        };
        let (socket, kubelet) = Default::default();
        let call = csi::Call { id, socket, kubelet, driver_pid: 9, started: at(0), request };
        finding.stuck.jobs.push(call.job());
        finding.csi_calls.push(call.into());
    }
    finding
}

#[test]
fn a_driver_is_not_blamed_for_calls_that_an_open_incident_explains() {
    let driver = |cause, calls: &[_]| {
        with_calls(Finding { root: Root::Driver("d".into()), ..finding(0, cause, 0, 9) }, calls)
    };
    let is_blamed = |open: &Finding, finding: Finding| {
        let mut open_incidents = OpenIncidents::new(Duration::from_secs(10));
        scan(&mut open_incidents, vec![open.clone()], 10_000, &Aftermath::default());
        let is_explained = open_incidents.has_explained(&finding);
        let changes = scan(&mut open_incidents, vec![finding], 12_000, &Aftermath::default());
        assert_eq!(changes.iter().all(|change| change.finding.root == open.root), is_explained);
        !is_explained
    };
    let server = with_calls(finding(1, Cause::ServerUnreachable, 0, 5), &[(1, "/a")]);
    assert!(!is_blamed(&server, driver(Cause::DriverFailing, &[(1, "/a")])));
    assert!(!is_blamed(&server, driver(Cause::DriverUnresponsive, &[(1, "/a"), (2, "/a")])));

    assert!(is_blamed(&server, driver(Cause::DriverFailing, &[(2, "/a")])), "a later try fails by itself");
    assert!(
        is_blamed(&server, driver(Cause::DriverFailing, &[(1, "/a"), (2, "/b")])),
        "so does another volume"
    );
    assert!(is_blamed(&server, driver(Cause::DriverUnresponsive, &[])), "no call gets through");
    assert!(is_blamed(&server, driver(Cause::DriverGone, &[(1, "/a")])));
    assert!(is_blamed(
        &milder(&server, Cause::ServerUnreachable),
        driver(Cause::DriverFailing, &[(1, "/a")])
    ));
}
