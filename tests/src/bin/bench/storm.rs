//! Counts the calls that each tracer reports while one thread mounts and unmounts as fast as it can.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use mountwatch_tests::{Launch, Lines, Node, PodVolume};
use serde_json::json;

use crate::cost::{mount_and_unmount, repeat};
use crate::memory;
use crate::report::Table;
use crate::tracer::Peer;

/// The calls run in batches, so that a slow machine finishes each batch before the wait for the actor times
/// out.
const BATCHES: u32 = 10;
const PAIRS_PER_BATCH: u32 = 5_000;
const CALLS: u32 = 2 * BATCHES * PAIRS_PER_BATCH;

pub fn measure(memory: &mut Table) -> Result<Table> {
    let mut table = Table::new(&["Mount storm", "Calls a second", "Made", "Seen", "Reported as lost"]);
    let mut row = |tracer: &str, rate: f64, seen: usize, lost: u64| {
        table.row(tracer, &[format!("{rate:.0}"), CALLS.to_string(), seen.to_string(), lost.to_string()]);
    };

    let (rate, seen, lost) = under_mountsnoop()?;
    row("mountsnoop", rate, seen, lost);
    for command in ["trace", "run"] {
        let node = Node::start()?;
        let target = PodVolume::create(&node)?.path;
        let agent = Launch::new(&node, &[command]).start()?;
        if command == "run" {
            memory::record_steady(memory, &agent)?;
        }
        let rate = storm(&node, &target, &agent.stdout)?;
        if command == "run" {
            memory::record_peak(memory, "in the storm", &agent)?;
        }
        agent.terminate()?;
        let seen = agent.events(json!({"event": "operation", "target": target}))?.len();
        let lost =
            agent.events(json!({"event": "lost"}))?.iter().filter_map(|lost| lost["count"].as_u64()).sum();
        row(&format!("`mountwatch {command}`"), rate, seen, lost);
    }
    Ok(table)
}

fn under_mountsnoop() -> Result<(f64, usize, u64)> {
    let node = Node::start()?;
    let target = PodVolume::create(&node)?.path;
    let mountsnoop = Peer::mountsnoop(&node)?;
    let rate = storm(&node, &target, &mountsnoop.0.stdout)?;
    let seen = mountsnoop.stop()?.lines().filter(|line| line.contains(&*target.to_string_lossy())).count();
    // Mountsnoop logs "lost N events on CPU #C".
    let log = mountsnoop.0.stderr.so_far();
    let lost =
        log.iter().filter_map(|line| line.strip_prefix("lost ")?.split(' ').next()?.parse::<u64>().ok());
    Ok((rate, seen, lost.sum()))
}

/// Returns the calls per second, once the tracer's output has stopped growing.
fn storm(node: &Node, target: &Path, output: &Lines) -> Result<f64> {
    let caller = node.actor("caller")?;
    let start = Instant::now();
    for _ in 0..BATCHES {
        repeat(&caller, &mount_and_unmount(target), PAIRS_PER_BATCH)?;
    }
    let rate = f64::from(CALLS) / start.elapsed().as_secs_f64();
    // The wait is bounded, because mountsnoop also prints the calls of the rest of the machine.
    for _ in 0..20 {
        let lines = output.count();
        sleep(Duration::from_millis(500));
        if output.count() == lines {
            break;
        }
    }
    Ok(rate)
}
