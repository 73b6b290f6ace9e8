//! Profiles the FUSE daemons of the open incidents. Only `bundle` and `report` do this, so a scan pays nothing for it.

use super::daemon_logs;
use crate::{
    host::{Node, mounts_with_options, program},
    model::{
        Answer, DaemonProfile, Device, Diagnosis, Resource, Snapshot, Text, ThreadState, redact,
        snapshot::{Filesystem, Process},
    },
    util::{Unavailable, distinct},
};
use std::{cmp::Reverse, sync::Arc};

const MAX_DAEMONS: usize = 16;
const MAX_MOUNTS: usize = 8;

/// Also returns how many daemons were left out. Those of the most severe incidents come first.
pub fn profiles(node: &Node, answer: &Answer) -> (Vec<DaemonProfile>, usize) {
    let Some(snapshot) = &answer.snapshot else { return Default::default() };
    let mut incidents: Vec<_> = answer.report.incidents.iter().collect();
    incidents.sort_by_key(|incident| Reverse(incident.diagnosis.severity));
    let mut involved = Vec::new();
    for incident in incidents {
        for (device, filesystem) in &snapshot.filesystems {
            let pid = daemon_of(filesystem)
                .filter(|_| involves(&incident.diagnosis, snapshot, *device, filesystem));
            involved.extend(pid.map(|pid| (pid, &incident.id, *device)));
        }
    }
    let pids = distinct(involved.iter().map(|(pid, ..)| pid));
    let one = |pid: &u32| {
        let own = || involved.iter().filter(|(each, ..)| each == pid);
        let (unknown, devices) = (Process::default(), distinct(own().map(|(.., device)| device)));
        let process = snapshot.processes.get(pid).unwrap_or(&unknown);
        let mut profile = DaemonProfile {
            pid: *pid,
            comm: process.comm.clone(),
            incidents: distinct(own().map(|(_, id, _)| *id)),
            pod: process.pod.clone(),
            container: process.container.clone(),
            image: answer.images.get(pid).cloned(),
            ..DaemonProfile::default()
        };
        complete(&mut profile, node, process, &devices);
        profile
    };
    (pids.iter().take(MAX_DAEMONS).map(one).collect(), pids.len().saturating_sub(MAX_DAEMONS))
}

fn daemon_of(filesystem: &Filesystem) -> Option<u32> {
    filesystem.fuse.as_ref()?.owner()
}

/// A daemon need not be the culprit: its server may be, or the disk below it.
fn involves(diagnosis: &Diagnosis, snapshot: &Snapshot, device: Device, filesystem: &Filesystem) -> bool {
    let is_culprit = diagnosis.culprit.as_ref().is_some_and(|culprit| culprit.pid == daemon_of(filesystem));
    let mut volumes = filesystem.uses.iter().map(|place| &place.volume);
    let mut waits =
        snapshot.waits.iter().filter(|wait| wait.obstacle.resource == Some(Resource::Filesystem(device)));
    is_culprit
        || volumes.any(|volume| {
            (volume.name.is_some() || volume.handle.is_some()) && diagnosis.volumes.contains(volume)
        })
        || waits.any(|wait| diagnosis.victims.iter().any(|victim| wait.tids.contains(&victim.tid)))
}

fn complete(profile: &mut DaemonProfile, node: &Node, process: &Process, devices: &[Device]) {
    let (pid, cgroup) = (profile.pid, process.detail.as_ref().map(|detail| &detail.cgroup));
    // The PID of a daemon that has exited may belong to another process by now.
    let is_alive = process.state.is_some_and(|state| state != ThreadState::Zombie) && node.is_running(pid);
    if let Some(found) =
        cgroup.filter(|_| profile.image.is_none()).and_then(|path| program::container_of(node, path))
    {
        (profile.image, profile.container) = (found.image, profile.container.take().or(found.name));
    }
    if devices.len() > MAX_MOUNTS {
        profile.missing.push(format!("Its other {} mounts: they did not fit.", devices.len() - MAX_MOUNTS));
    }
    // The daemon's own namespace comes first, because its arguments name the mount points there.
    let mut wanted: Vec<_> = devices.iter().copied().take(MAX_MOUNTS).collect();
    for viewer in is_alive.then_some(pid).into_iter().chain([node.pid()]) {
        let found =
            noting(profile, "Its mount options", mounts_with_options(viewer, &wanted)).unwrap_or_default();
        wanted.retain(|device| found.iter().all(|mount| mount.device != *device));
        profile.mounts.extend(found);
    }
    if is_alive {
        add_program(profile, node);
    } else {
        profile.missing.push("Its executable and command line: the daemon has exited.".to_owned());
    }
    let stream = |number| is_alive.then(|| program::link_of(pid, &format!("fd/{number}")).ok()).flatten();
    profile.logs = daemon_logs::places(profile, [1, 2].map(stream));
}

fn add_program(profile: &mut DaemonProfile, node: &Node) {
    let pid = profile.pid;
    let points: Vec<Text> = profile.mounts.iter().map(|mount| mount.point.clone()).collect();
    if let Some(raw) = noting(profile, "Its command line", node.command_line(pid)) {
        profile.args = redact::daemon_arguments(&raw, &points);
    }
    profile.executable = noting(profile, "Its executable", program::link_of(pid, "exe"));
    let Some(executable) = profile.executable.clone() else { return };
    if executable.as_bytes().ends_with(b" (deleted)") {
        return profile.missing.push("Its version: the executable was replaced or deleted.".to_owned());
    }
    let Some(mounts) = noting(profile, "Its version", node.mounts_of(pid)).map(Arc::new) else { return };
    let Some(build) = noting(profile, "Its version", program::go_build(pid, &executable, &mounts)) else {
        return;
    };
    profile.go_build = build;
    profile.package = noting(profile, "Its package", program::package(pid, &executable, &mounts)).flatten();
}

fn noting<T>(profile: &mut DaemonProfile, what: &str, read: Result<T, Unavailable>) -> Option<T> {
    read.inspect_err(|why| profile.missing.push(format!("{what}: {why}."))).ok()
}
