//! The page for every saved fault, and for inputs that no agent would write.

use super::{case, trace};
use crate::{
    backend::diagnose,
    incidents::OpenIncidents,
    model::{
        AttachMethod, Cause, ClosedReason, Incident, NoteKind, ReportInput, Snapshot, Text, journal::Entry,
    },
};
use serde_json::{Value, json};
use std::{collections::BTreeSet, fs, path::Path};

fn html(input: &ReportInput) -> String {
    super::html(input, &[])
}

fn snapshots() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/snapshots"))
}

fn input(file: impl AsRef<Path>) -> ReportInput {
    let snapshot: Snapshot = serde_json::from_slice(&fs::read(snapshots().join(file)).unwrap()).unwrap();
    let (clock, node) = (snapshot.clock, &snapshot.node);
    let changes = OpenIncidents::default().update(diagnose(&snapshot), clock.now);
    let incidents: Vec<_> =
        changes.iter().map(|change| Incident::new(change, node, &clock, vec![])).collect();
    let report = json!({
        "schema": 1, "source": "agent", "node": node, "timeout_ms": 1000, "degraded": [], "fuse": [],
        "probes": {"calls": "fentry", "fuse": "fentry", "sweep": "iterator", "helpers": "tracepoint"},
        "looked_at": {"threads": 90, "mounts": 40, "volumes": 2, "fuse_connections": 1},
        "subject_known": true, "other_incidents": 0, "incidents": incidents,
    });
    ReportInput {
        time: clock.rfc3339(clock.now),
        subject: None,
        kernel: "6.12".into(),
        version: "1.0.0".to_owned(),
        report: Some(serde_json::from_value(report).unwrap()),
        snapshot: Some(snapshot),
        timeline: Default::default(),
    }
}

/// One incident, which began at noon, lasted a minute, and is over.
fn past() -> ReportInput {
    let mut input = input("fuse-daemon-stopped--signal-6.12.json");
    let mut incident = std::mem::take(&mut input.report.as_mut().unwrap().incidents).remove(0);
    (incident.since, incident.age_ms) = (at(0), 60_000);
    (incident.closed_reason, incident.trace_ids) = (Some(ClosedReason::Recovered), vec!["ours".to_owned()]);
    input.timeline.incidents.push(incident);
    input
}

fn at(second: u32) -> String {
    format!("2026-01-31T12:{:02}:{:02}.000000Z", second / 60, second % 60)
}

fn work(name: &str, start: u32, end: u32, fields: Value) -> Entry {
    let mut entry = json!({
        "event": "work", "time": at(end), "until": at(end), "count": 1, "duration_ms": (end - start) * 1000,
        "name": name, "pid": 7, "comm": "driver", "pods": [], "trace_id": "ours",
    });
    entry.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    serde_json::from_value(entry).unwrap()
}

fn outline(input: &ReportInput) -> Vec<String> {
    let rows = trace::trace(input, &case::cases(input)[0]).unwrap().rows;
    rows.iter().map(|row| format!("{}{} {}", "  ".repeat(row.depth), row.name, row.length())).collect()
}

#[test]
fn each_cause_has_its_summary_evidence_and_remedies_on_the_page() {
    let mut causes = BTreeSet::new();
    for file in fs::read_dir(snapshots()).unwrap() {
        let input = input(file.unwrap().file_name());
        let (page, cases) = (html(&input), case::cases(&input));
        assert_eq!(page.contains("Nothing is stuck now"), cases.is_empty());
        let page = page.replace("<code class=\"path\">", "").replace("</code>", "");
        causes.extend(cases.iter().map(|case| case.incident.diagnosis.cause));
        for diagnosis in cases.iter().take(case::IN_FULL).map(|case| &case.incident.diagnosis) {
            let evidence = diagnosis.evidence.iter().map(|note| &note.text);
            let remedies =
                diagnosis.remedy.iter().flat_map(|remedy| [&remedy.command, &remedy.advice, &remedy.risk]);
            for text in evidence.chain(remedies).chain([&diagnosis.summary]) {
                assert!(page.contains(&maud::html! { (Text::from(text.as_str())) }.0), "{text}\n{page}");
            }
        }
    }
    assert!(Cause::ALL.iter().all(|cause| cause.is_of_cluster() || causes.contains(cause)), "{causes:?}");
}

#[test]
fn work_is_nested_under_its_helper_and_that_of_others_is_left_out() {
    let mut input = past();
    let pods = json!(input.timeline.incidents[0].diagnosis.pods);
    let lookup = json!([{"opcode": "LOOKUP", "offset_ms": 1000, "duration_ms": 40_000}]);
    input.timeline.entries = vec![
        work("umount2", 3, 4, json!({"trace_id": null, "pods": pods, "count": 5, "until": at(33)})),
        work("fsopen", 5, 6, json!({"trace_id": "theirs"})),
        work("mount", 8, 58, json!({"pid": 21, "helper_pid": 21, "fuse_requests": lookup})),
        work("mount.nfs", 2, 59, json!({"pid": 21, "helper_pid": 20, "command": "mount.nfs"})),
        work("mount", 1, 60, json!({"pid": 20, "command": "mount"})),
        work("fspick", 62, 63, json!({"pid": 20, "helper_pid": 20})),
        work("move_mount", 900, 901, json!({"trace_id": null, "pods": pods})),
    ];
    let expected = [
        "incident 1m00s",
        "mount helper 59.0s",
        "  mount.nfs helper 57.0s",
        "    mount(2) 50.0s",
        "      FUSE LOOKUP 40.0s",
        "umount2(2) 5 times in 30.0s",
        "fspick(2) 1.0s",
    ];
    assert_eq!(outline(&input), expected);
}

#[test]
fn every_string_of_a_bundle_stays_text() {
    fn poison(value: &mut Value, key: &str) {
        const WORDS: [&str; 7] = ["event", "state", "closed_reason", "severity", "cause", "blocked", "since"];
        match value {
            Value::String(text) if !WORDS.contains(&key) && key != "time" => *text += "\"'><q>\u{202e}\x1b",
            Value::Array(items) => items.iter_mut().for_each(|item| poison(item, key)),
            Value::Object(fields) => fields.iter_mut().for_each(|(key, item)| poison(item, key)),
            _ => {}
        }
    }
    let mut input = past();
    input.timeline.entries.push(work("mount", 1, 2, json!({"command": "mount", "error": "exit 1"})));
    let mut timeline = json!(input.timeline);
    poison(&mut timeline, "");
    input.timeline = serde_json::from_value(timeline).unwrap();
    (input.time, input.version, input.kernel) = ("<q>\x1b".into(), "<q>\x1b".into(), "<q>\x1b".into());
    let page = html(&input);
    assert!(page.contains(r"exit 1&quot;'&gt;&lt;q&gt;\xe2\x80\xae\x1b"), "{page}");
    assert!(!page.contains("<q>") && !page.contains(['\u{202e}', '\x1b']), "{page}");
}

#[test]
fn no_number_takes_a_bar_off_the_axis() {
    for number in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, f64::MAX, -5.0, 0.0] {
        let mut input = past();
        input.timeline.incidents[0].age_ms = number as u64;
        let request = json!([{"opcode": "READ", "offset_ms": 0, "duration_ms": 0}]);
        let fields = json!({
            "count": u64::MAX, "until": "never", "fuse_requests": request, "command": "", "helper_pid": 7,
        });
        let mut entry = work("mount", 0, 0, fields);
        if let Entry::Work { work, .. } = &mut entry {
            work.duration_ms = number;
            (work.fuse_requests[0].offset_ms, work.fuse_requests[0].duration_ms) = (number, number);
        }
        input.timeline.entries = vec![entry.clone(), entry];
        let page = html(&input);
        let bars: Vec<_> = page.split("\"--left:").skip(1).collect();
        assert_eq!(bars.len(), 5, "{number}");
        for bar in bars {
            let (left, rest) = bar.split_once("%;width:").unwrap();
            let [left, width] =
                [left, rest.split_once('%').unwrap().0].map(|each| each.parse::<f64>().unwrap());
            assert!(left >= 0.0 && width >= 0.0 && left + width <= 100.02, "{number}: {left} {width}");
        }
    }
}

#[test]
fn a_flood_makes_a_bounded_page_that_counts_the_rest_and_keeps_the_failure() {
    let mut input = past();
    input.timeline.incidents = vec![input.timeline.incidents[0].clone(); 3000];
    input.timeline.entries = vec![work("mount", 1, 2, json!({})); 3000];
    input.timeline.entries.push(work("umount2", 50, 51, json!({"error": "EBUSY"})));
    let page = html(&input);
    assert!(page.len() < 400_000, "{}", page.len());
    for text in ["3000 earlier incidents", "And 2795 more", "Left out: 2962 more rows", "failed: EBUSY"] {
        assert!(page.contains(text), "{text}");
    }
}

#[test]
fn the_page_is_all_clear_only_if_the_node_was_seen_to_be() {
    let mut input = past();
    let all_clear = "Nothing is stuck";
    assert!(html(&input).contains(all_clear));
    let waiting = json!({
        "pod": {"uid": "u", "namespace": "shop", "name": "web"}, "node": "a", "since": at(0), "age_ms": 5000,
        "warnings": [{"reason": "FailedMount", "message": "secret <db> not found", "time": at(1), "silent_ms": 0}],
    });
    let mut with_a_pod = past();
    with_a_pod.report.as_mut().unwrap().waiting_pods = vec![serde_json::from_value(waiting).unwrap()];
    let page = html(&with_a_pod);
    assert!(!page.contains(all_clear) && page.contains("secret &lt;db&gt; not found"), "{page}");
    input.report.as_mut().unwrap().subject_known = false;
    assert!(!html(&input).contains(all_clear));
    let report = input.report.as_mut().unwrap();
    (report.subject_known, report.status.probes.calls) = (true, AttachMethod::Off);
    assert!(html(&input).contains(all_clear));
    input.timeline.incidents[0].closed_reason = None;
    assert!(!html(&input).contains(all_clear), "a retry loop may still be going round");
    input.report = None;
    let page = html(&input);
    assert!(!page.contains(all_clear) && page.contains("End not seen") && !page.contains("First step"));
}

#[test]
fn the_rules_still_write_the_kinds_of_note_that_the_agent_acts_on() {
    let mut kinds = Vec::new();
    for file in fs::read_dir(snapshots()).unwrap() {
        for Incident { diagnosis, .. } in input(file.unwrap().file_name()).report.unwrap().incidents {
            kinds.extend(diagnosis.chain.iter().chain(&diagnosis.evidence).filter_map(NoteKind::of));
        }
    }
    // An outcome is added later, when an incident goes quiet.
    let missing: Vec<_> = NoteKind::ALL.into_iter().filter(|kind| !kinds.contains(kind)).collect();
    assert_eq!(missing, [NoteKind::Outcome]);
}

#[test]
fn healthy_slow_work_has_no_culprit() {
    let mut input = input("fuse-daemon-stopped--signal-6.12.json");
    input.report.as_mut().unwrap().incidents.truncate(1);
    let blames =
        |input: &ReportInput| [">Culprit<", ">culprit<", ">cause<"].map(|word| html(input).contains(word));
    assert_eq!(blames(&input), [true; 3]);
    let diagnosis = &mut input.report.as_mut().unwrap().incidents[0].diagnosis;
    (diagnosis.severity, diagnosis.progressing) = (crate::model::Severity::Info, true);
    assert_eq!(blames(&input), [false; 3]);
    assert!(html(&input).contains("> slow but progressing <"));
}
