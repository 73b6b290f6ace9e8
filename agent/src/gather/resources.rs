//! Describes filesystems and block devices, and asks the back end of each for its own facts and its server.

use super::{
    health::Health,
    mounts::{LostVolumes, Mounts},
    sources::Sources,
};
use crate::{
    backend::api::{Readers, Scan},
    host::Mount,
    model::{
        Device, Facts, Moment, Resource, TimeoutKind,
        snapshot::{Broken, Filesystem},
    },
};
use std::{cell::LazyCell, collections::BTreeSet};

/// No node has this many volumes.
const MAX_RESOURCES: usize = 4096;
const MAX_MOUNT_POINTS: usize = 64;

/// Lists the node's filesystems that have a request from before `cutoff`.
pub fn with_old_requests(sources: &mut Sources, cutoff: Moment) -> Vec<Resource> {
    let Sources { kernel, readers, node, .. } = sources;
    let slow: BTreeSet<_> =
        readers.all_mut().flat_map(|reader| reader.slow_filesystems(kernel, cutoff)).collect();
    let mounts = LazyCell::new(|| node.mounts().unwrap_or_default());
    slow.into_iter()
        .filter(|device| mounts.of_device(*device).next().is_some())
        .map(Resource::Filesystem)
        .collect()
}

pub struct Describer<'a> {
    pub readers: &'a mut Readers,
    pub health: &'a Health,
    pub mounts: &'a Mounts,
    pub lost: &'a LostVolumes,
}

impl Describer<'_> {
    /// Adds these resources with all that lies below them, and the servers that threads wait for.
    pub fn add(&mut self, scan: &mut Scan, mut pending: Vec<Resource>) {
        let calling = scan.snapshot.waits.iter().filter(|wait| wait.obstacle.server.is_some());
        let connections =
            calling.filter_map(|wait| scan.kernel.connection(scan.threads.thread(wait.tids[0])?));
        let servers: Vec<_> = connections
            .filter_map(|(backend, address)| self.readers.named(backend).server(scan.kernel, address))
            .collect();
        for server in servers {
            scan.add_server(server);
        }
        let mut seen = BTreeSet::new();
        while let Some(resource) = pending.pop() {
            if seen.len() == MAX_RESOURCES {
                scan.gap(format!("Only {MAX_RESOURCES} filesystems and devices were looked at."));
                break;
            }
            match resource {
                _ if !seen.insert(resource) => {}
                Resource::Filesystem(device) => {
                    self.add_filesystem(scan, device);
                    pending.extend(device.is_block().then_some(Resource::BlockDevice(device)));
                }
                Resource::BlockDevice(device) => pending.extend(self.add_device(scan, device)),
            }
        }
    }

    fn add_filesystem(&mut self, scan: &mut Scan, device: Device) {
        let Some(superblock) = scan.kernel.filesystem(device) else { return };
        let (table, reader) = (scan.node_mounts(), self.readers.of(superblock));
        // Volumes can share an export. Report only the mounts that the fault affects.
        let affected = reader.fault(scan.kernel, superblock).map(|fault| fault.mounts).unwrap_or_default();
        let is_concerned =
            |mount: &&Mount| !mount.covered && (affected.is_empty() || affected.contains(&mount.id));
        let mounts: Vec<_> = table.of_device(device).filter(is_concerned).collect();
        let waits = scan
            .snapshot
            .waits
            .iter()
            .filter(|wait| wait.obstacle.resource == Some(Resource::Filesystem(device)));
        let waiting_since = waits.map(|wait| wait.age.since).min();
        let former =
            self.mounts.former_points(scan.kernel.catalog, reader, superblock, &table, waiting_since);
        let uses = scan.uses_of(mounts.iter().take(MAX_RESOURCES).map(|mount| &mount.point).chain(&former));
        let broken = self.health.suspect(device).map(|suspect| {
            let fstype = Some(&superblock.fstype);
            let mut age = scan.age(TimeoutKind::State, suspect.since, suspect.is_lower_bound, fstype, &uses);
            // The filesystem broke at an unknown time before the agent started, and will not recover. Report
            // it at once.
            if suspect.is_lower_bound {
                age.deadline = suspect.since;
            }
            Broken { how: suspect.how, age }
        });
        let keepers = self.lost.get(&device).into_iter().flatten();
        let mut filesystem = Filesystem {
            fstype: superblock.fstype.clone(),
            source: mounts.first().map(|mount| mount.source.clone()),
            mount_points: mounts.iter().take(MAX_MOUNT_POINTS).map(|mount| mount.point.clone()).collect(),
            uses,
            freeze: scan.kernel.freeze(superblock),
            broken,
            fuse: None,
            server: None,
            rpc_calls: None,
            left_with: keepers
                .filter_map(|namespace| scan.threads.in_namespace(*namespace).first())
                .copied()
                .collect(),
            facts: Facts::default(),
        };
        scan.suspects.extend(&filesystem.left_with);
        if let Some(reader) = self.readers.of_mut(superblock) {
            reader.describe_filesystem(scan, superblock, &mut filesystem);
        }
        scan.snapshot.filesystems.insert(device, filesystem);
    }

    /// Returns what lies below the device.
    fn add_device(&mut self, scan: &mut Scan, device: Device) -> Vec<Resource> {
        let (mut block, completions) = match scan.node.sysfs.block_device(device) {
            Ok(found) => found,
            Err(why) => {
                scan.gap(format!("The state of device {device} is missing: {why}."));
                return Vec::new();
            }
        };
        block.completions = scan.sample(("completions", device.0.into()), completions);
        block.kernel_log = scan.log_lines(&block.name);
        self.readers.all_mut().for_each(|reader| reader.describe_device(scan, device, &mut block));
        let below = block.below.clone();
        scan.snapshot.devices.insert(device, block);
        below
    }
}
