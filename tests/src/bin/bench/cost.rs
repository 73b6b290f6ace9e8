//! What each tracer adds to an unrelated system call, to a mount and to a FUSE request.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use mountwatch_tests::{Action, Actor, Fuse, Node, PodVolume, call, syscall};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use crate::report::{Table, spread};
use crate::tracer::Tracer;

const ROUNDS: usize = 9;
const TRACERS: [Tracer; 3] = [Tracer::None, Tracer::Mountsnoop, Tracer::Mountwatch];
const WORKLOADS: [&str; 3] = ["`getppid`", "Mount and unmount", "FUSE round trip"];

/// Nanoseconds per operation, by tracer and then by workload.
type Round = [[f64; WORKLOADS.len()]; TRACERS.len()];

pub fn measure() -> Result<Table> {
    let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
    let mut table = Table::new(&["Cost", "No tracer, ns", "mountsnoop, ratio", "mountwatch, ratio"]);
    for (workload, name) in WORKLOADS.iter().enumerate() {
        let untraced = |round: &Round| round[Tracer::None as usize][workload];
        let ratio = |tracer: Tracer| {
            spread(rounds.iter().map(|round| round[tracer as usize][workload] / untraced(round)), 2)
        };
        table.row(
            name,
            &[spread(rounds.iter().map(untraced), 0), ratio(Tracer::Mountsnoop), ratio(Tracer::Mountwatch)],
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

    let mut round = Round::default();
    // Each tracer takes each place in turn, so that drift favours none.
    for tracer in TRACERS.into_iter().cycle().skip(number).take(TRACERS.len()) {
        round[tracer as usize] = tracer.around(&node, || {
            Ok([
                nanoseconds_each(&caller, syscall!(libc::SYS_getppid), 1_000_000)?,
                nanoseconds_each(&caller, mount_and_unmount(&target), 3_000)?,
                nanoseconds_each(&caller, call::statfs(&fuse.path), 30_000)?,
            ])
        })?;
    }
    Ok(round)
}

pub fn mount_and_unmount(target: &Path) -> Action {
    call::mount_tmpfs(target).then(call::umount(target, 0))
}

fn nanoseconds_each(caller: &Actor, action: Action, count: u32) -> Result<f64> {
    let warm_up = count / 10;
    repeat(caller, &action, warm_up)?;
    let start = Instant::now();
    repeat(caller, &action, count)?;
    Ok(start.elapsed().as_secs_f64() * 1e9 / f64::from(count))
}

pub fn repeat(caller: &Actor, action: &Action, count: u32) -> Result<()> {
    let succeeded = caller.run(action.clone().times(count.into()))?;
    ensure!(succeeded == i64::from(count), "only {succeeded} of {count} succeeded: {action:?}");
    Ok(())
}

fn share_a_core(actors: &[&Actor]) -> Result<()> {
    let mut core = CpuSet::new();
    core.set(sched_getcpu());
    for actor in actors {
        let pid = Pid::from_raw(actor.outer_pid.try_into()?).context("an actor has no PID")?;
        sched_setaffinity(Some(pid), &core)?;
    }
    Ok(())
}
