//! Measures `why` and the agent on a node with thousands of hung threads.

use std::thread::sleep;
use std::time::Instant;

use anyhow::{Result, ensure};
use mountwatch_tests::{Agent, Fuse, Launch, Node, PodVolume, call, pattern, settings};
use serde_json::{Value, json};

use crate::memory;
use crate::report::{Table, milliseconds, spread};

const THREADS: usize = 5_000;
const SAMPLES: usize = 5;

pub fn measure(delays: &mut Table, memory: &mut Table) -> Result<()> {
    let node = Node::start()?;
    let fuse = Fuse::mount(&node, &PodVolume::create(&node)?.path)?;
    fuse.daemon.stop()?;
    let driver = node.actor("csi-driver")?;
    driver.run(call::statfs(&fuse.path).on_threads(THREADS))?;
    driver.wait_threads_blocked_in(THREADS, Fuse::WAIT)?;
    sleep(settings::timeout());

    let incident = json!({"cause": "fuse-daemon-stopped", "victim_count": THREADS});
    delays.row(&format!("`why` by itself, {THREADS} hung threads"), &[time_why(&node, &json!([incident]))?]);

    let agent = Agent::run(&node)?;
    memory::forget_peak(&agent)?;
    agent.expect(incident)?;
    sleep(settings::quiet_period());
    memory::record_peak(memory, &format!("with {THREADS} hung threads"), &agent)
}

/// Times the whole command. A quick answer counts only if it is correct.
pub fn time_why(node: &Node, incidents: &Value) -> Result<String> {
    let mut samples = Vec::new();
    for _ in 0..SAMPLES {
        let start = Instant::now();
        let finished = Launch::new(node, &["why"]).finish()?;
        samples.push(milliseconds(start.elapsed()));
        ensure!(finished.code <= 1, "`why` could not look: {}", finished.stderr);
        let answer = serde_json::from_str(&finished.stdout)?;
        pattern::require(&answer, json!({"source": "self", "incidents": incidents}))?;
    }
    Ok(spread(samples, 0))
}
