//! Adds facts that only the snapshot has: waits from before the probes attached, and whether a daemon is gone.

use super::sample::{Call, Connection, NOTABLE_WAIT_MS, Requests};
use crate::model::{
    Culprit, Device, Resource, Snapshot, Syscall,
    fuse::Opcode,
    snapshot::{Breakage, Wait},
};
use std::collections::{BTreeMap, BTreeSet};

fn age_ms(wait: &Wait, snapshot: &Snapshot) -> u64 {
    (snapshot.clock.now - wait.age.since).as_millis() as u64
}

pub fn calls(seen: &[Call], snapshot: &Snapshot) -> Vec<Call> {
    let seen = BTreeSet::from_iter(seen.iter().map(|call| call.tid));
    let untraced = snapshot.waits.iter().filter(|wait| wait.call.is_none());
    let mounting = untraced.filter_map(|wait| {
        Some((wait, serde_json::from_value::<Syscall>(wait.syscall.clone()?.into()).ok()?))
    });
    let calls = mounting.flat_map(|(wait, syscall)| {
        wait.tids.iter().filter(|tid| !seen.contains(tid)).map(move |tid| Call {
            started: None,
            age_ms: age_ms(wait, snapshot),
            age_is_lower_bound: true,
            syscall,
            pid: wait.pid,
            tid: *tid,
            comm: snapshot.processes.get(&wait.pid).map(|process| process.comm.clone()).unwrap_or_default(),
            source: None,
            target: wait.path.clone(),
            fstype: None,
            flags: Vec::new(),
            pod: wait.uses.iter().find_map(|each| each.pod.clone()),
            volume: wait.uses.first().map(|each| each.volume.clone()),
        })
    });
    calls.collect()
}

pub fn complete(connections: &mut [Connection], snapshot: &Snapshot) {
    let mut awaited = BTreeMap::<Device, BTreeMap<Opcode, Requests>>::new();
    for wait in &snapshot.waits {
        if let (Some(Resource::Filesystem(device)), Some(opcode)) =
            (wait.obstacle.resource, wait.obstacle.request)
        {
            let none =
                || Requests { opcode: opcode.to_string(), count: 0, oldest_ms: 0, age_is_lower_bound: true };
            let requests = awaited.entry(device).or_default().entry(opcode).or_insert_with(none);
            requests.count += wait.tids.len() as u32;
            // A traced call's age covers all the requests that it has made.
            if wait.call.is_none() {
                requests.oldest_ms = requests.oldest_ms.max(age_ms(wait, snapshot));
            }
        }
    }
    for connection in connections {
        let device = Device(connection.connection);
        connection.daemon = daemon(device, snapshot).or(connection.daemon.take());
        let broken = snapshot.filesystems.get(&device).and_then(|filesystem| filesystem.broken);
        connection.daemon_is_gone = broken.is_some_and(|broken| broken.how == Breakage::DaemonGone);
        for found in
            awaited.remove(&device).unwrap_or_default().into_values().filter(|found| found.oldest_ms > 0)
        {
            let in_flight = connection.in_flight.get_or_insert_default();
            match in_flight.iter_mut().find(|seen| seen.opcode == found.opcode) {
                Some(seen) if seen.oldest_ms + NOTABLE_WAIT_MS >= found.oldest_ms => {}
                Some(seen) => *seen = Requests { count: seen.count.max(found.count), ..found },
                None => in_flight.push(found),
            }
        }
    }
}

/// Returns the daemon that a diagnosis would name, even if it has never been seen to reply.
fn daemon(connection: Device, snapshot: &Snapshot) -> Option<Culprit> {
    let pid = snapshot.filesystems.get(&connection)?.fuse.as_ref()?.daemon?.pid;
    let process = snapshot.processes.get(&pid)?;
    Some(Culprit {
        pid: Some(pid),
        comm: Some(process.comm.clone()),
        pod: process.pod.clone(),
        container: process.container.clone(),
        ..Culprit::default()
    })
}
