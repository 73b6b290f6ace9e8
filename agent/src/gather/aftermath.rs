//! Finds out what has become of the work that a fault held up, once a scan no longer finds that fault.

use super::Gatherer;
use crate::{
    host::MountTable,
    kernel::Answer,
    model::{Aftermath, Device, Errno, Finding, HelperKind, Job, Moment, Snapshot, Text, Use, fuse::Opcode},
    track::TryResult,
};
use std::collections::BTreeSet;

/// These stay inside the kernel, and mean that a signal has ended the wait.
const RESTART_ERRNOS: std::ops::RangeInclusive<i32> = 512..=516;

impl Gatherer {
    /// `seen` is when the last scan began that found the fault, and `snapshot` is of the first that did not, or later.
    pub fn aftermath(
        &mut self,
        finding: &Finding,
        seen: Moment,
        snapshot: &Snapshot,
        result_of: impl Fn(&Job) -> Option<TryResult>,
    ) -> Aftermath {
        let (stuck, now) = (&finding.stuck, snapshot.clock.now);
        let pids = finding.diagnosis.remedy.iter().filter_map(|remedy| remedy.pid);
        let exited = pids.filter(|pid| !self.node.is_running(*pid)).collect();
        let mut aftermath = Aftermath { node: snapshot.node.clone(), exited, ..Aftermath::default() };
        if !stuck.awaited.is_empty() {
            self.add_awaited(&mut aftermath, finding, snapshot);
            return aftermath;
        }
        if !stuck.has_waits && stuck.jobs.is_empty() {
            // A state that has changed is over. Only its deadline moves while calls are tried on a leftover volume.
            let cluster = &snapshot.cluster;
            let mut left = (cluster.lingering.iter().map(|each| &each.place))
                .chain(cluster.orphans.iter().map(|each| &each.place));
            aftermath.is_awaited =
                finding.diagnosis.cause.is_of_cluster() && left.any(|place| is_among(place, &finding.uses));
            aftermath.is_over = !aftermath.is_awaited;
            return aftermath;
        }

        // A table that cannot be read shows nothing to be unmounted.
        if let Ok(table) = self.node.mounts() {
            self.add_mounts(&mut aftermath, finding, seen, &table);
        }
        for job in &stuck.jobs {
            let result = result_of(job);
            let last_try = result.as_ref().map_or(seen, |result| result.time);
            let is_deserted = self.departures.is_deserted(&self.names, job, &finding.uses, last_try, now);
            // Kubelet removes a pod's directory only after its volumes are unmounted.
            *(if job.0 == HelperKind::Unmount {
                &mut aftermath.is_over
            } else {
                &mut aftermath.is_deserted
            }) |= is_deserted;
            match result {
                Some(TryResult { time, failure: Some(failure) }) => aftermath.failed(time, failure),
                Some(TryResult { time, failure: None }) if time >= seen => aftermath.succeeded(time),
                _ => {}
            }
        }
        self.add_threads(&mut aftermath, finding, seen);
        for (device, kind, before) in &stuck.rpc_calls {
            let count = self
                .inspector
                .filesystem(*device)
                .and_then(|found| self.inspector.rpc_successes(found, *kind));
            if count > Some(*before) {
                aftermath.succeeded(now);
            }
        }
        if let Some((connection, opcodes)) = &stuck.requests {
            self.add_requests(&mut aftermath, *connection, opcodes, seen);
        }
        aftermath
    }

    fn add_awaited(&self, aftermath: &mut Aftermath, finding: &Finding, snapshot: &Snapshot) {
        let stuck = &finding.stuck;
        let mut waits = snapshot.cluster.awaited.iter().filter(|wait| is_among(&wait.place, &stuck.awaited));
        let mut pods = stuck.awaited.iter().filter_map(|place| place.pod.as_ref());
        aftermath.is_awaited = waits.any(|wait| !stuck.awaits_attach || wait.attach.is_some());
        aftermath.is_deserted = pods.all(|pod| self.names.is_deleted(&pod.uid));
        aftermath.is_over = !aftermath.is_awaited && !aftermath.is_deserted;
    }

    fn add_mounts(&self, aftermath: &mut Aftermath, finding: &Finding, seen: Moment, table: &MountTable) {
        let stuck = &finding.stuck;
        let is_mounted =
            |(device, point): &&(Device, Text)| table.at(point).is_some_and(|mount| mount.device == *device);
        aftermath.mount_point = stuck.mounts.iter().find(is_mounted).map(|(_, point)| point.clone());
        if !stuck.mounts.is_empty() && aftermath.mount_point.is_none() {
            // A daemon that gives up and unmounts itself leaves its pods with nothing.
            let daemon = finding
                .diagnosis
                .culprit
                .as_ref()
                .and_then(|culprit| culprit.pid)
                .filter(|_| stuck.requests.is_some());
            let mut unmounts = stuck.mounts.iter().filter_map(|(_, point)| self.mounts.last_unmount(point));
            match unmounts.find(|call| {
                call.started >= finding.age.since
                    && [call.caller.pid, call.caller.parent].map(Some).contains(&daemon)
            }) {
                Some(call) => aftermath.keeps_failing(call.started, "the daemon unmounted it".to_owned()),
                None => aftermath.is_over = true,
            }
        }
        for (kind, path) in stuck.jobs.iter().filter(|_| !stuck.has_waits) {
            match (kind, table.at(path)) {
                (HelperKind::Unmount, None) => aftermath.is_over = true,
                // A helper that stays as the daemon of its mount has no exit code.
                (HelperKind::Mount, Some(_)) if !finding.helpers.is_empty() => aftermath.succeeded(seen),
                _ => {}
            }
        }
    }

    fn add_threads(&self, aftermath: &mut Aftermath, finding: &Finding, seen: Moment) {
        for (tid, syscall) in &finding.stuck.threads {
            let end = self.inspector.wait_end(*tid);
            match end.filter(|(name, _)| Some(*name) == syscall.as_deref()) {
                Some((name, Answer { time, failure: Some(errno) })) => {
                    aftermath.failed(time, ending(name, errno))
                }
                Some((_, Answer { time, failure: None })) => aftermath.succeeded(time),
                // It is still in its syscall.
                None if end.is_none() && self.inspector.is_watched(*tid) && self.node.is_running(*tid) => {}
                // Its end was not seen. That it went on is weak evidence, which any failure outweighs.
                None if finding.diagnosis.progressing || self.node.is_running(*tid) => {
                    aftermath.succeeded(seen)
                }
                None => {}
            }
        }
    }

    /// Once a kind of request that was stuck has failed, only a success of that kind shows that the volume works.
    fn add_requests(
        &self,
        aftermath: &mut Aftermath,
        connection: Device,
        stuck: &BTreeSet<Opcode>,
        seen: Moment,
    ) {
        let state = self.inspector.filesystem(connection).and_then(|found| self.inspector.fuse_state(found));
        if state.is_some_and(|state| !state.connected) {
            return aftermath.keeps_failing(seen, "the FUSE connection was closed".to_owned());
        }
        for (opcode, Answer { time, failure }) in self.inspector.fuse_answers(connection) {
            let was_stuck = stuck.contains(&opcode);
            match failure {
                _ if time < seen || (opcode.is_housekeeping() && !was_stuck) => {}
                Some(errno) if was_stuck || stuck.is_empty() => {
                    aftermath.keeps_failing(time, ending(opcode, errno))
                }
                Some(_) => {}
                None => aftermath.succeeded(time),
            }
        }
    }
}

fn is_among(place: &Use, places: &[Use]) -> bool {
    places.iter().any(|other| other.is_same(place))
}

fn ending(work: impl std::fmt::Display, errno: Errno) -> String {
    if errno.0 == libc::EINTR || RESTART_ERRNOS.contains(&errno.0) {
        format!("{work} was interrupted or killed")
    } else {
        format!("{work} ended with {errno}")
    }
}
