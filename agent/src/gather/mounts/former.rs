//! Remembers which volume a filesystem belonged to, in case it stays alive after the node unmounts it.

use super::calls::MountCalls;
use crate::{
    backend::api::Reader,
    catalog::Catalog,
    gather::{departures::Departures, sources::Sources},
    host::MountTable,
    kernel::Superblock,
    model::{Device, Moment, Operation, Text, kubelet::VolumePath},
};
use std::collections::{BTreeSet, HashMap};

const MAX_FILESYSTEMS: usize = 4096;
const MAX_POINTS: usize = 256;
const MAX_KEEPERS: usize = 8;

/// Maps each filesystem to the mount namespaces that still have it.
pub type LostVolumes = HashMap<Device, BTreeSet<u32>>;

#[derive(Default)]
pub struct FormerMounts(HashMap<Device, Points>);

struct Points {
    fstype: Text,
    /// The volume directories, oldest first, each with the time of the last table that had the filesystem
    /// there.
    seen: Vec<(Text, Moment)>,
}

impl FormerMounts {
    /// Records the node's table, and forgets the filesystems that no longer exist.
    pub fn note(&mut self, table: &MountTable, read: Moment, exists: impl Fn(Device) -> bool) {
        self.0.retain(|device, _| table.of_device(*device).next().is_some() || exists(*device));
        let volumes = table.all().iter().filter(|mount| !mount.covered && mount.fstype != *"tmpfs");
        for mount in volumes.filter(|mount| VolumePath::parse(&mount.point).is_some()) {
            if self.0.len() == MAX_FILESYSTEMS && !self.0.contains_key(&mount.device) {
                continue;
            }
            let new = || Points { fstype: mount.fstype.clone(), seen: Vec::new() };
            let points = self.0.entry(mount.device).or_insert_with(new);
            if points.fstype != mount.fstype {
                *points = new();
            }
            points.seen.retain(|(point, _)| *point != mount.point);
            points.seen.drain(..usize::from(points.seen.len() == MAX_POINTS));
            points.seen.push((mount.point.clone(), read));
        }
    }

    pub fn points(
        &self,
        calls: &MountCalls,
        catalog: &Catalog,
        reader: &dyn Reader,
        superblock: &Superblock,
        table: &MountTable,
        waiting_since: Option<Moment>,
    ) -> Vec<Text> {
        let is_off_node = table.of_device(superblock.device).next().is_none();
        let known = self.0.get(&superblock.device).filter(|points| points.fstype == superblock.fstype);
        let seen = known.map_or(&[][..], |points| &points.seen);
        let last_read = seen.last().map(|(_, read)| *read);
        let was_detached = |point: &Text| {
            let unmount = calls.last_unmount(point).filter(|call| call.has_flag("MNT_DETACH"));
            unmount.zip(waiting_since).is_some_and(|(call, since)| call.started >= since)
        };
        let is_former = |(point, read): &&(Text, Moment)| {
            (is_off_node && Some(*read) == last_read) || was_detached(point)
        };
        let mut points: Vec<_> = seen.iter().filter(is_former).map(|(point, _)| point.clone()).collect();
        if is_off_node
            && points.is_empty()
            && let Some(sent) = reader.first_request(superblock)
        {
            let is_of_its_type =
                |fstype: &Text| catalog.of_type(fstype).is_some_and(|found| superblock.is_of(found.name));
            points = short_lived_points(calls, sent, is_of_its_type);
        }
        points
    }

    /// Finds the mount namespaces that still have a pod's volume, after its daemon has ended and the node has
    /// lost the mount. A daemon such as sshfs unmounts itself when it gives up.
    pub fn keepers(
        &self,
        sources: &Sources,
        calls: &MountCalls,
        departures: &Departures,
        device: Device,
    ) -> Option<BTreeSet<u32>> {
        let Sources { kernel, readers, node, names, .. } = sources;
        let superblock = kernel.filesystem(device)?;
        let copies = kernel.mounts_elsewhere(superblock, calls.node_namespace?)?;
        let table = node.mounts().unwrap_or_default();
        let former = self.points(calls, kernel.catalog, readers.of(superblock), superblock, &table, None);
        let uses: Vec<_> =
            former.iter().filter_map(VolumePath::parse).flat_map(|path| names.all_of_path(&path)).collect();
        if !departures.has_a_pod(names, &uses) {
            return None;
        }
        // A container has the volume at a path of its own. Other namespaces only have copies of kubelet's
        // directories.
        let (in_containers, others): (Vec<_>, Vec<_>) =
            copies.into_iter().partition(|(_, (device, directory))| {
                VolumePath::parse(&table.path_of(*device, directory).unwrap_or(directory.clone())).is_none()
            });
        let keepers = if in_containers.is_empty() { others } else { in_containers };
        Some(keepers.into_iter().map(|(namespace, _)| namespace).take(MAX_KEEPERS).collect())
    }
}

/// Finds a mount that came and went between two reads of the table. `sent` is the time of the filesystem's
/// first request, which falls within the call that mounted it.
fn short_lived_points(calls: &MountCalls, sent: Moment, is_of_its_type: impl Fn(&Text) -> bool) -> Vec<Text> {
    let has_sent_it = |call: &&Operation| {
        let started = call.sequence.as_ref().map_or(call.started, |sequence| sequence.started);
        call.fstype.as_ref().is_some_and(&is_of_its_type)
            && (started..=call.ended.unwrap_or(started)).contains(&sent)
    };
    let recent = || calls.recent.iter().map(|call| &**call);
    let [mount] = recent().filter(has_sent_it).collect::<Vec<_>>()[..] else { return Vec::new() };
    let is_its_bind = |call: &&Operation| {
        call.started > sent
            && call
                .source
                .as_ref()
                .zip(mount.target.as_ref())
                .is_some_and(|(source, point)| source.is_within(point))
    };
    let targets =
        [mount].into_iter().chain(recent().filter(is_its_bind)).filter_map(|call| call.target.clone());
    let was_unmounted = |point: &Text| calls.last_unmount(point).is_some_and(|call| call.started > sent);
    targets.filter(|point| VolumePath::parse(point).is_some() && was_unmounted(point)).collect()
}
