//! Measures the agent's cost on a full but idle node, and on a node with ten times as much on it.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use mountwatch_tests::{Action, Node, PodVolume, Process};
use serde_json::json;

use crate::report::{Table, spread};
use crate::{crowd, memory, tracer};

/// A process has room for only so many stacks.
const THREADS_EACH: usize = 5_000;
const PODS: usize = 250;
const FUSE_CONNECTIONS: usize = 20;
/// The window is a whole multiple of the period of each of the agent's regular jobs.
const WINDOW: Duration = Duration::from_secs(10);
const SAMPLES: usize = 3;

pub fn measure() -> Result<Table> {
    let mut table = Table::new(&[
        "Idle threads",
        "Pods, each with a mount",
        "FUSE connections",
        "CPU of `run`, % of a core",
        "Resident, MiB",
        "`why` by itself, ms",
    ]);
    for factor in [1, 10] {
        let node = Node::with_lifetime(Duration::from_secs(600))?;
        let sleepers = (0..factor.min(room_for_threads()? / THREADS_EACH))
            .map(|_| node.actor("idle"))
            .collect::<Result<Vec<_>>>()?;
        for sleeper in &sleepers {
            sleeper.run(Action::Sleep(Duration::from_secs(3600)).on_threads(THREADS_EACH))?;
        }
        let _daemons =
            (0..factor * FUSE_CONNECTIONS).map(|_| PodVolume::on_fuse(&node)).collect::<Result<Vec<_>>>()?;
        (0..factor * (PODS - FUSE_CONNECTIONS)).try_for_each(|_| PodVolume::in_memory(&node).map(drop))?;

        let agent = tracer::as_deployed(&node)?;
        sleep(WINDOW / 2);
        let shares = (0..SAMPLES).map(|_| share_of_a_core(&agent)).collect::<Result<Vec<_>>>()?;
        let resident = memory::resident(&agent)?;
        agent.expect_none(json!({"event": "incident"}))?;
        agent.terminate()?;
        let counts = [factor * PODS, factor * FUSE_CONNECTIONS].map(|count| count.to_string());
        let figures = [spread(shares, 2), resident, crowd::time_why(&node, &json!([]))?];
        table.row(&(sleepers.len() * THREADS_EACH).to_string(), &[counts.as_slice(), &figures].concat());
    }
    Ok(table)
}

/// Leaves the rest of the machine a fifth of its PIDs.
fn room_for_threads() -> Result<usize> {
    let limit = |name| {
        anyhow::Ok(std::fs::read_to_string(format!("/proc/sys/kernel/{name}"))?.trim().parse::<usize>()?)
    };
    Ok(limit("pid_max")?.min(limit("threads-max")?) / 5 * 4)
}

fn share_of_a_core(process: &Process) -> Result<f64> {
    let (start, before) = (Instant::now(), cpu_time(process)?);
    sleep(WINDOW);
    Ok((cpu_time(process)? - before).as_secs_f64() / start.elapsed().as_secs_f64() * 100.0)
}

/// Returns the CPU time in nanoseconds, including that of threads that have ended.
pub fn cpu_time(process: &Process) -> Result<Duration> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    let pid = process.outer_pid.try_into()?;
    // SAFETY: both calls write only to the variable that they are given.
    let has_failed = unsafe {
        libc::clock_getcpuclockid(pid, &mut clock) != 0 || libc::clock_gettime(clock, &mut time) != 0
    };
    anyhow::ensure!(!has_failed, "process {pid} has no CPU clock");
    Ok(Duration::new(time.tv_sec.try_into()?, time.tv_nsec.try_into()?))
}
