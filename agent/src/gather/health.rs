//! Looks for volumes that are broken though nobody waits on them: calls there fail at once.

use super::Gatherer;
use crate::{
    host::MountTable,
    kernel::Superblock,
    model::{AttachMethod, Device, Moment, Resource, kubelet::VolumePath, snapshot::Breakage},
    track::Symptoms,
    util,
};
use std::{cell::LazyCell, collections::HashMap, time::Duration};

/// Filesystems also come and go without a call that the probes see.
const RELIST_AFTER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Health {
    checked: Option<Moment>,
    listed: Moment,
    calls_ended: u64,
    /// What looks wrong with each, since when, and whether that time is only a lower bound.
    pub suspects: HashMap<Device, (Breakage, Moment, bool)>,
}

impl Gatherer {
    /// Looking at every filesystem is the dearest part of a calm pass, so not every pass does.
    pub(super) fn is_check_due(&self) -> bool {
        let interval = (self.settings.timeouts.shortest() / 5).min(Duration::from_secs(5));
        self.troubled || self.health.checked.is_none_or(|checked| util::now() - checked >= interval)
    }

    /// The suspects that back a volume and have been so since `cutoff`.
    pub(super) fn unhealthy_filesystems(
        &mut self,
        symptoms: &mut Symptoms,
        is_check_due: bool,
        cutoff: Moment,
    ) -> Vec<Resource> {
        let now = util::now();
        for death in symptoms.deaths.drain(..) {
            self.deaths.insert(death.process.pid, death);
        }
        if is_check_due {
            self.check_health(now, symptoms.calls_ended);
        }
        let ripe = self
            .health
            .suspects
            .iter()
            .filter(|(_, (_, since, is_lower_bound))| *since <= cutoff || *is_lower_bound);
        let mounts = LazyCell::new(|| self.node.mounts().unwrap_or_default());
        ripe.map(|(device, _)| *device)
            .filter(|device| {
                backs_a_volume(&mounts, *device) || !self.keepers_of_lost_volume(*device, &mounts).is_empty()
            })
            .map(Resource::Filesystem)
            .collect()
    }

    fn check_health(&mut self, now: Moment, calls_ended: u64) {
        if calls_ended != self.health.calls_ended
            || self.inspector.status().probes.calls == AttachMethod::Off
            || now - self.health.listed >= RELIST_AFTER
        {
            (self.health.calls_ended, self.health.listed) = (calls_ended, now);
            self.inspector.list_filesystems(now);
            self.inspector.forget_closed_connections();
            let inspector = &self.inspector;
            let is_served = |device| {
                inspector
                    .filesystem(device)
                    .and_then(|found| inspector.fuse_state(found))
                    .is_some_and(|state| state.initialized)
            };
            self.found_daemons.retain(|device, _| is_served(*device));
        }
        let is_first_look = self.health.checked.replace(now).is_none();
        let suspect = |superblock: &Superblock| {
            let (how, began) = self.symptom_of(superblock)?;
            self.inspector.filesystem(superblock.device)?;
            let earlier =
                self.health.suspects.get(&superblock.device).filter(|(earlier, ..)| *earlier == how);
            Some((
                superblock.device,
                began.map(|began| (how, began, false)).or(earlier.copied()).unwrap_or((
                    how,
                    now,
                    is_first_look,
                )),
            ))
        };
        self.health.suspects = self.inspector.filesystems().filter_map(suspect).collect();
    }

    /// What looks wrong, and since when if that is known.
    fn symptom_of(&self, superblock: &Superblock) -> Option<(Breakage, Option<Moment>)> {
        if let Some(since) = self.inspector.stale_mounts(superblock).into_iter().map(|(_, since)| since).min()
        {
            return Some((Breakage::StaleHandle, Some(since)));
        }
        if !superblock.is_fuse() {
            return self.inspector.is_shut_down(superblock).then_some((Breakage::ShutDown, None));
        }
        let state = self.inspector.fuse_state(superblock)?;
        let replies = self.inspector.fuse_replies(superblock.device);
        let died =
            self.last_server(superblock.device).and_then(|pid| self.deaths.get(&pid)).map(|death| death.time);
        if !state.connected || (died.is_some() && state.initialized && !state.has_reader) {
            return Some((Breakage::DaemonGone, died));
        }
        replies.root_failing.map(|(since, errno)| (Breakage::RootFails(errno), Some(since)))
    }
}

fn backs_a_volume(mounts: &MountTable, device: Device) -> bool {
    mounts.of_device(device).any(|mount| !mount.covered && VolumePath::parse(&mount.point).is_some())
}
