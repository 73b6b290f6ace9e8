//! Measures the time that each tracer adds to an unrelated system call, a mount and a FUSE request.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use mountwatch_tests::{Action, Actor, Fuse, Node, PodVolume, call, syscall};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use crate::report::{Table, spread};
use crate::tracer::Tracer;

const ROUNDS: usize = 11;
const PARALLEL_CALLERS: usize = 4;
const TRACERS: [Tracer; 4] = [Tracer::None, Tracer::Mountsnoop, Tracer::Bpftrace, Tracer::Mountwatch];
const WORKLOADS: [&str; 4] =
    ["`getppid`", "FUSE round trip", "FUSE round trip, four callers", "Mount and unmount"];

/// Nanoseconds per operation, by tracer and then by workload.
type Round = [[f64; WORKLOADS.len()]; TRACERS.len()];

pub fn measure() -> Result<Table> {
    let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
    let mut table =
        Table::new(&["Cost", "No tracer, ns", "mountsnoop, ratio", "bpftrace, ratio", "mountwatch, ratio"]);
    for (workload, name) in WORKLOADS.iter().enumerate() {
        let untraced = |round: &Round| round[Tracer::None as usize][workload];
        let ratio = |tracer: Tracer| {
            spread(rounds.iter().map(|round| round[tracer as usize][workload] / untraced(round)), 2)
        };
        table.row(
            name,
            &[
                spread(rounds.iter().map(untraced), 0),
                ratio(Tracer::Mountsnoop),
                ratio(Tracer::Bpftrace),
                ratio(Tracer::Mountwatch),
            ],
        );
    }
    Ok(table)
}

fn round(number: usize) -> Result<Round> {
    let node = Node::start()?;
    let (caller, daemon) = (node.actor("caller")?, node.actor("daemon")?);
    // A wake-up across cores costs more than a FUSE request does, and would hide the probes' share.
    share_a_core(&[&caller, &daemon])?;
    let fuse = Fuse::mount_by(&node, daemon, &PodVolume::create(&node)?.path)?;
    let target = PodVolume::create(&node)?.path;

    let crowd = (0..PARALLEL_CALLERS).map(|_| node.actor("caller")).collect::<Result<Vec<_>>>()?;

    let mut round = Round::default();
    // The tracers' order rotates, so that drift favours none of them.
    for tracer in TRACERS.into_iter().cycle().skip(number).take(TRACERS.len()) {
        round[tracer as usize] = tracer.around(&node, || {
            Ok([
                nanoseconds_each(&[&caller], syscall!(libc::SYS_getppid), 500_000)?,
                nanoseconds_each(&[&caller], call::statfs(&fuse.path), 20_000)?,
                nanoseconds_each(&Vec::from_iter(&crowd), call::statfs(&fuse.path), 5_000)?,
                // Mounts come last, because a tracer may still be printing them afterwards.
                nanoseconds_each(&[&caller], mount_and_unmount(&target), 3_000)?,
            ])
        })?;
    }
    Ok(round)
}

pub fn mount_and_unmount(target: &Path) -> Action {
    call::mount_tmpfs(target).then(call::umount(target, 0))
}

/// The callers run at once, each `count` times.
fn nanoseconds_each(callers: &[&Actor], action: Action, count: u32) -> Result<f64> {
    repeat(callers[0], &action, count / 10)?;
    let start = Instant::now();
    callers.iter().try_for_each(|caller| caller.start(action.clone().times(count.into())))?;
    for caller in callers {
        ensure!(caller.finish()? == i64::from(count), "not all succeeded: {action:?}");
    }
    Ok(start.elapsed().as_secs_f64() * 1e9 / f64::from(count) / callers.len() as f64)
}

pub fn repeat(caller: &Actor, action: &Action, count: u32) -> Result<()> {
    let succeeded = caller.run(action.clone().times(count.into()))?;
    ensure!(succeeded == i64::from(count), "only {succeeded} of {count} succeeded: {action:?}");
    Ok(())
}

pub fn share_a_core(actors: &[&Actor]) -> Result<()> {
    let mut core = CpuSet::new();
    core.set(sched_getcpu());
    for actor in actors {
        let pid = Pid::from_raw(actor.outer_pid.try_into()?).context("an actor has no PID")?;
        sched_setaffinity(Some(pid), &core)?;
    }
    Ok(())
}
