//! Measures the agent's cost under steady mount churn, as the numbers of mounts and mount namespaces grow.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mountwatch_tests::{Action, Agent, Node, PodVolume, call, settings, wait};
use serde_json::json;

use crate::cost::{mount_and_unmount, repeat};
use crate::crowd::time_why;
use crate::memory;
use crate::report::Table;

const CHURN_PAIRS: u32 = 200;
const CHURN_PAUSE: Duration = Duration::from_millis(20);
const MOUNTS_PER_BATCH: usize = 1_000;

pub fn measure() -> Result<Table> {
    let limit: usize = fs::read_to_string("/proc/sys/fs/mount-max")?.trim().parse()?;
    let nearly_full = limit.min(100_000) * 95 / 100;
    let mut table = Table::new(&[
        "Mounts",
        "Other namespaces",
        "Calls a second",
        "CPU of `run`, % of a core",
        "Resident peak, MiB",
        "`why` by itself, ms",
    ]);
    for (mounts, namespaces) in [(100, 0), (10_000, 0), (nearly_full, 0), (100, 500)] {
        let node = Node::with_lifetime(settings::patience() * 20)?;
        fill_table(&node, mounts)?;
        copy_table(&node, namespaces)?;
        let [rate, cpu, peak] = churn(&node)?;
        let incidents = if mounts * 2 >= limit { json!([{"cause": "mount-explosion"}]) } else { json!([]) };
        table.row(
            &mounts.to_string(),
            &[namespaces.to_string(), rate, cpu, peak, time_why(&node, &incidents)?],
        );
    }
    Ok(table)
}

/// Binds one small filesystem on directory after directory, until the node has `total` mounts.
fn fill_table(node: &Node, total: usize) -> Result<()> {
    let (source, parent) = (node.directory("source")?, node.directory("binds")?);
    node.init().run(call::mount_tmpfs(&source))?;
    let present = node.read("/proc/1/mountinfo")?.lines().count();
    let targets: Vec<_> = (present..total).map(|number| parent.join(number.to_string())).collect();
    for batch in targets.chunks(MOUNTS_PER_BATCH) {
        let binds = batch.iter().map(|target| call::mkdir(target).then(call::bind(&source, target)));
        node.init().run(Action::Sequence(binds.collect()))?;
    }
    Ok(())
}

/// Starts that many processes, each with its own copy of the node's table.
fn copy_table(node: &Node, namespaces: usize) -> Result<()> {
    let container = Action::spawn(&["unshare", "--mount", "sleep", "3600"]);
    node.actor("runtime")?.run(container.times(namespaces as u64))?;
    wait::until("every namespace is made", || {
        let names = node.ids_in("/proc")?.into_iter().flat_map(|pid| node.read(format!("/proc/{pid}/comm")));
        Ok(names.filter(|name| name.trim() == "sleep").count() == namespaces)
    })
}

/// Returns the calls per second, and the agent's share of a core and peak memory during the churn.
fn churn(node: &Node) -> Result<[String; 3]> {
    let (caller, target) = (node.actor("caller")?, PodVolume::create(node)?.path);
    let agent = Agent::run(node)?;
    // Wait until the first sweeps have run.
    sleep(settings::quiet_period());
    memory::forget_peak(&agent)?;

    let (start, used_before) = (Instant::now(), cpu_seconds(&agent)?);
    repeat(&caller, &mount_and_unmount(&target).then(Action::Sleep(CHURN_PAUSE)), CHURN_PAIRS)?;
    let calls = 2 * CHURN_PAIRS as usize;
    // An agent that falls behind is charged until it has caught up.
    let (churned, ours) = (start.elapsed(), json!({"event": "operation", "target": target}));
    wait::until("the agent has printed every call", || Ok(agent.events(ours.clone())?.len() == calls))?;
    let share = (cpu_seconds(&agent)? - used_before) / start.elapsed().as_secs_f64();

    let peak = memory::peak(&agent)?;
    agent.terminate()?;
    Ok([format!("{:.0}", calls as f64 / churned.as_secs_f64()), format!("{:.1}", share * 100.0), peak])
}

/// Returns user and system time, including that of threads that have ended.
fn cpu_seconds(agent: &Agent) -> Result<f64> {
    const FIELDS_FROM_STATE_TO_UTIME: usize = 11;
    let stat = fs::read_to_string(agent.proc("stat"))?;
    let (_, fields) = stat.rsplit_once(") ").context("the process's stat has no name")?;
    let times = fields.split(' ').skip(FIELDS_FROM_STATE_TO_UTIME).take(2);
    let ticks = times.map(str::parse::<u64>).sum::<Result<u64, _>>()?;
    Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}
