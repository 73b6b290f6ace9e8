//! Adds a made-up back end to the list, and shows that the diagnosis needs no other change to use it.

use crate::{
    backend::{
        LIST,
        api::{Backend, Backends, Case, Explanation, Rule, Rules, Step},
    },
    catalog::Description,
    diagnose::findings,
    model::{
        Cause, Device, Diagnosis, Endpoint, Root, Snapshot,
        snapshot::{BlockDevice, Server},
    },
};
use serde::{Deserialize, Serialize};
use serde_json::json;

const TAPE: Description =
    Description { name: "tape", title: "Tape", usual_port: Some(10000), ..Description::EMPTY };
static JAMMED: Rule = Rule { cause: Cause::DeviceStalled, explain: jammed };

#[derive(Serialize, Deserialize)]
struct Jam {
    reel: u32,
}

struct TapeRules;

impl Rules for TapeRules {
    fn device<'a>(&self, _snapshot: &'a Snapshot, device: Device, block: &'a BlockDevice) -> Step<'a> {
        block
            .facts
            .get::<Jam>(TAPE.name)
            .map_or(Step::NotMine, |_| Step::Cause(JAMMED.at(Root::BlockDevice(device))))
    }
}

fn jammed(case: &Case) -> Option<Explanation> {
    let Jam { reel } = case.device()?.1.facts.get(TAPE.name)?;
    Some(Explanation { summary: format!("Reel {reel} is jammed."), ..Explanation::default() })
}

/// The snapshot goes through JSON first, as it does in a bundle.
fn diagnoses(snapshot: &Snapshot) -> Vec<Diagnosis> {
    let backends =
        Backends::new(&[LIST, &[Backend { rules: &TapeRules, ..Backend::described(&TAPE) }]].concat());
    let stored = serde_json::from_value(json!(snapshot)).unwrap();
    findings(&stored, &backends).into_iter().map(|finding| finding.diagnosis).collect()
}

fn stalled_disk(change: impl Fn(&mut BlockDevice)) -> Snapshot {
    let saved = include_str!("../../../tests/snapshots/device-stalled--suspended-6.12.json");
    let mut snapshot: Snapshot = serde_json::from_str(saved).unwrap();
    snapshot.filesystems.values_mut().for_each(|filesystem| filesystem.freeze = None);
    snapshot.waits.iter_mut().for_each(|wait| wait.obstacle.in_io = true);
    for block in snapshot.devices.values_mut().filter(|block| block.suspended) {
        (block.suspended, block.in_flight, block.completions, block.below) =
            (false, 1, Default::default(), Vec::new());
        change(block);
    }
    snapshot
}

fn endpoint() -> Endpoint {
    Endpoint { address: "192.0.2.7".into(), port: "".into(), net_ns: 1 }
}

fn server(connected: bool) -> Server {
    let replies = json!({"before": [0, 5], "after": [1, 5]});
    let server = json!({
        "protocol": "tape", "endpoint": endpoint(), "pid": 77, "connected": connected, "replies": replies,
        "namespace_abandoned": false, "kernel_log": [],
    });
    serde_json::from_value(server).unwrap()
}

fn blames_the_server(diagnosis: &Diagnosis) -> bool {
    let culprit = diagnosis.culprit.clone().unwrap_or_default();
    diagnosis.cause == Cause::ServerUnreachable
        && (culprit.server, culprit.pid) == (Some(endpoint().address), Some(77))
        && diagnosis.remedy[0].command.contains("/dev/tcp/192.0.2.7/10000")
}

#[test]
fn its_facts_reach_its_rule() {
    let found = diagnoses(&stalled_disk(|block| block.facts.insert(TAPE.name, &Jam { reel: 7 }).unwrap()));
    assert!(
        found.iter().any(|each| each.summary == "Reel 7 is jammed." && !each.pods.is_empty()),
        "{found:#?}"
    );
}

#[test]
fn a_block_device_leads_to_its_server_only_if_that_is_down() {
    for connected in [false, true] {
        let mut snapshot = stalled_disk(|block| block.server = Some(endpoint()));
        snapshot.servers.push(server(connected));
        let found = diagnoses(&snapshot);
        assert_eq!(found.iter().any(blames_the_server), !connected, "{found:#?}");
        assert_eq!(found.iter().any(|each| each.cause == Cause::DeviceStalled), connected, "{found:#?}");
    }
}

#[test]
fn a_daemon_leads_to_its_server_only_if_that_is_down() {
    let saved = include_str!("../../../tests/snapshots/fuse-daemon-unresponsive--rclone-7.3.json");
    for connected in [false, true] {
        let mut snapshot: Snapshot = serde_json::from_str(saved).unwrap();
        let connections = snapshot.filesystems.values_mut().filter_map(|filesystem| filesystem.fuse.as_mut());
        connections.for_each(|connection| connection.server = Some(endpoint()));
        snapshot.servers.push(server(connected));
        let found = diagnoses(&snapshot);
        assert_eq!(found.iter().any(blames_the_server), !connected, "{found:#?}");
        assert_eq!(
            found.iter().any(|each| each.cause == Cause::FuseDaemonUnresponsive),
            connected,
            "{found:#?}"
        );
    }
}
