//! The screen on nodes that are too crowded or too odd to stage.

use super::{
    Key, Sample, Sampler, Screen, plain,
    text::{is_steady, width, wrap},
};
use serde_json::{Value, json};
use std::time::{Duration, Instant, SystemTime};

const ODD: &str = "日本\u{1b}[2J\n\u{202e}e\u{301}👩\u{200d}🚒🇩🇪\u{200b}";

fn incident(id: &str, severity: &str) -> Value {
    json!({
        "time": "2030-01-01T12:00:00Z", "node": "a", "id": id, "state": "open", "since": "2030-01-01T11:00:00Z",
        "age_ms": 5000, "age_is_lower_bound": false, "severity": severity, "progressing": false,
        "cause": "fuse-daemon-unresponsive", "summary": format!("{ODD} is stuck. ").repeat(9), "holders": [],
        "culprit": {"pid": 7, "comm": ODD}, "victim_count": 0, "victims": [], "blocked": [], "volumes": [],
        "pods": [{"uid": "u", "namespace": "shop", "name": id}], "chain": [], "evidence": [], "trace_ids": [],
        "remedy": [{"command": format!("umount '/{}'", "long~".repeat(40)), "where": "a", "risk": "The last word."}],
    })
}

fn connection(id: u32, count: u64, sum_us: u64) -> Value {
    let latency = json!([{"opcode": "READ", "count": count, "sum_us": sum_us, "buckets": []}]);
    json!({
        "traffic": {"connection": id, "in_flight": [], "latency": latency},
        "fstype": ODD, "mount_point": ODD, "daemon": {"pid": 7, "comm": ODD}, "uses": [],
    })
}

fn answer(second: u64, incidents: &[Value], connections: &[Value]) -> Value {
    json!({
        "report": {
            "schema": 1, "source": "agent", "node": ODD, "timeout_ms": 10000, "subject_known": true,
            "probes": {"calls": "fentry", "fuse": "kprobe", "sweep": "iterator", "helpers": "tracepoint"},
            "degraded": [{"sense": "names", "reason": ODD}], "other_incidents": 0, "incidents": incidents, "fuse": [],
            "looked_at": {"threads": 9, "mounts": 8, "volumes": 1, "fuse_connections": 0},
        },
        "activity": {"time": second * 1_000_000_000, "calls": [], "call_count": 0, "connections": connections},
    })
}

fn take(sampler: &mut Sampler, answer: Value) -> Sample {
    sampler.take(serde_json::from_value(answer).unwrap(), SystemTime::UNIX_EPOCH)
}

fn update(screen: &mut Screen, incidents: &[Value], connections: &[Value]) {
    screen.update(take(&mut Sampler::default(), answer(1, incidents, connections)), Instant::now());
}

fn crowded() -> Screen {
    let incidents: Vec<_> = (0..30).map(|index| incident(&format!("web-{index}"), "critical")).collect();
    let mut screen = Screen::default();
    update(&mut screen, &incidents, &Vec::from_iter((100..150).map(|id| connection(id, 0, 0))));
    screen
}

fn text(screen: &mut Screen) -> String {
    screen.lines(80, 24, Instant::now()).into_iter().map(|line| line.text + "\n").collect()
}

fn selection(screen: &mut Screen) -> String {
    text(screen).lines().find(|line| line.starts_with('>')).unwrap().to_owned()
}

#[test]
fn nothing_overflows_and_the_selection_shows_at_any_size() {
    let mut screen = crowded();
    screen.fail(ODD.repeat(9));
    for key in [Key::Down, Key::Open, Key::End, Key::Back, Key::End, Key::Open, Key::Back, Key::Up, Key::Open]
    {
        screen.press(key);
        for (room, height) in [0, 1, 2, 3, 39, 40, 80, 300]
            .into_iter()
            .flat_map(|room| [0, 1, 9, 10, 11, 21, 22, 24, 200].map(|height| (room, height)))
        {
            let lines = screen.lines(room, height, Instant::now());
            let fits = lines.iter().all(|line| width(&line.text) <= room && line.text.chars().all(is_steady));
            assert!(fits && lines.len() <= height, "{room} by {height}: {lines:#?}");
            if lines.last().is_some_and(|footer| footer.text.starts_with("Enter")) {
                assert!(lines.iter().any(|line| line.text.starts_with('>')), "{lines:#?}");
                assert!(lines.iter().any(|line| line.text.starts_with("Degraded")), "{lines:#?}");
            }
        }
    }
}

#[test]
fn hidden_rows_are_counted_and_can_be_reached() {
    let mut screen = crowded();
    let shown = text(&mut screen);
    let hidden = 30 - shown.matches("CRITICAL").count();
    assert!(
        shown
            .lines()
            .any(|line| line.starts_with("Incidents: 30") && line.ends_with(&format!(" {hidden} hidden")))
    );
    (0..79).for_each(|_| screen.press(Key::Down));
    assert!(selection(&mut screen).starts_with("> 149"));
    assert!(text(&mut screen).contains("hidden above, 0 below"));
}

#[test]
fn the_selection_follows_its_incident_and_the_page_outlives_it() {
    let mut screen = Screen::default();
    update(&mut screen, &[], &[connection(1, 0, 0)]);
    update(&mut screen, &[incident("mild", "warning")], &[connection(1, 0, 0)]);
    update(&mut screen, &[incident("mild", "warning"), incident("grave", "critical")], &[]);
    let shown = text(&mut screen);
    assert!(shown.find("shop/grave").unwrap() < shown.find("shop/mild").unwrap());
    assert!(selection(&mut screen).contains("shop/mild"));

    screen.press(Key::Open);
    update(&mut screen, &[incident("grave", "critical")], &[]);
    let shown = text(&mut screen);
    assert!(shown.contains("CLOSED") && shown.contains("incident mild"), "{shown}");
    screen.press(Key::End);
    assert!(text(&mut screen).contains("The last word."));
    screen.press(Key::Back);
    assert!(selection(&mut screen).contains("shop/grave"));
}

#[test]
fn silence_makes_the_screen_stale() {
    let lines = crowded().lines(80, 24, Instant::now() + Duration::from_secs(3600));
    assert!(lines[1].text.starts_with("STALE, from 1h"), "{lines:#?}");
}

#[test]
fn rates_come_from_two_answers_and_never_from_totals_that_fell() {
    let mut sampler = Sampler::default();
    take(&mut sampler, answer(10, &[], &[1, 2, 3].map(|id| connection(id, 100, 900))));
    let later = [connection(1, 100, 900), connection(2, 150, 5900), connection(3, 5, 5), connection(4, 9, 9)];
    let connections = take(&mut sampler, answer(12, &[], &later)).connections.unwrap();
    let rates =
        connections.iter().map(|each| (each.connection, each.requests_per_second, each.mean_latency_us));
    assert_eq!(
        Vec::from_iter(rates),
        [(2, Some(25.0), Some(100)), (1, Some(0.0), None), (3, None, None), (4, None, None)]
    );
}

#[test]
fn failed_requests_stand_beside_the_rate() {
    let mut sample = take(&mut Sampler::default(), answer(1, &[], &[1, 2].map(|id| connection(id, 0, 0))));
    for (each, errors) in sample.connections.iter_mut().flatten().zip([4.0, 0.0]) {
        (each.requests_per_second, each.errors_per_second) = (Some(25.0), Some(errors));
    }
    let shown = plain(&sample);
    assert!(shown.contains(" 25, 4 failed ") && shown.matches("failed").count() == 1, "{shown}");
}

#[test]
fn what_cannot_be_seen_is_not_called_quiet() {
    let mut blind = answer(1, &[], &[connection(1, 0, 0)]);
    blind["report"]["probes"] = json!({"calls": "off", "fuse": "off", "sweep": "off", "helpers": "off"});
    let shown = plain(&take(&mut Sampler::default(), blind.clone()));
    assert!(!shown.contains("none") && shown.matches('?').count() == 3, "{shown}");
    blind["activity"] = Value::Null;
    assert!(plain(&take(&mut Sampler::default(), blind)).contains("the agent is older"));
}

proptest::proptest! {
    #[test]
    fn wrapping_loses_nothing(text in "[a 日]{0,60}", room in 2..30usize, indent in 0..14usize) {
        let lines = wrap(&text, room, indent);
        assert!(lines.iter().all(|line| width(line) <= room), "{lines:?}");
        assert_eq!(lines.concat().replace(' ', ""), text.replace(' ', ""));
    }
}

#[test]
fn healthy_slow_work_has_no_culprit() {
    for is_progressing in [false, true] {
        let mut slow = incident("web", "info");
        slow["progressing"] = json!(is_progressing);
        let text = plain(&take(&mut Sampler::default(), answer(1, &[slow], &[])));
        assert_eq!(text.contains("[7]"), !is_progressing, "{text}");
        assert_eq!(text.contains("unresponsive"), !is_progressing, "{text}");
    }
}
