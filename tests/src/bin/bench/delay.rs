//! Measures how soon the agent is ready, and how long after its deadline a hang is reported.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mountwatch_tests::otlp::Receiver;
use mountwatch_tests::{Action, Fuse, Launch, Node, PodVolume, call, settings};
use serde_json::json;

use crate::report::{Table, milliseconds, spread};

const SAMPLES: usize = 7;

struct Sample {
    ready: f64,
    printed: f64,
    received: f64,
}

pub fn measure(table: &mut Table) -> Result<()> {
    let samples = |hang: fn(&Fuse, &PodVolume) -> Action| -> Result<Vec<Sample>> {
        (0..SAMPLES).map(|_| sample(hang)).collect()
    };
    let in_mount = samples(|fuse, pod| call::bind(&fuse.path.join("dir"), &pod.path))?;
    let in_statfs = samples(|fuse, _| call::statfs(&fuse.path))?;

    table.row("Start to `ready`", &[spread(in_mount.iter().map(|sample| sample.ready), 0)]);
    for (call, samples) in [("`mount`", in_mount), ("`statfs`", in_statfs)] {
        let printed = spread(samples.iter().map(|sample| sample.printed), 0);
        let received = spread(samples.iter().map(|sample| sample.received), 0);
        table.row(&format!("Hang in {call}: deadline to stdout"), &[printed]);
        table.row(&format!("Hang in {call}: deadline to the OTLP receiver"), &[received]);
    }
    Ok(())
}

fn sample(hang: fn(&Fuse, &PodVolume) -> Action) -> Result<Sample> {
    let (node, receiver) = (Node::start()?, Receiver::start()?);
    let launched = Instant::now();
    let agent =
        Launch::new(&node, &["run"]).env("OTEL_EXPORTER_OTLP_ENDPOINT", &receiver.endpoint).start()?;
    let (ready, _) = agent.expect_timed(json!({"event": "ready"}))?;

    let fuse = Fuse::mount(&node, &PodVolume::create(&node)?.path)?;
    let action = hang(&fuse, &PodVolume::create(&node)?);
    let caller = node.actor("caller")?;
    caller.run(Action::Sleep(Duration::ZERO))?;
    fuse.daemon.stop()?;
    // The random pause makes hangs begin at any phase of the agent's timers.
    sleep(Duration::from_millis(fastrand::u64(..1000)));

    // The call starts a little after this, so the measured delays are slightly too long.
    let deadline = Instant::now() + settings::timeout();
    caller.start(action)?;
    let (printed, _) = agent.expect_timed(json!({"event": "incident", "state": "open"}))?;
    let (received, _) = receiver.expect_timed(json!({"name": "stuck"}))?;
    let late = |time: Instant| {
        time.checked_duration_since(deadline).map(milliseconds).context("reported before its deadline")
    };
    Ok(Sample { ready: milliseconds(ready - launched), printed: late(printed)?, received: late(received)? })
}
