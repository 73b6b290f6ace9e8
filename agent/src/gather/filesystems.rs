//! Describes filesystems, and follows them down to their devices and servers.

use super::{Pass, history::Counter};
use crate::{
    host::{self, Mount},
    kernel::{ServerState, Superblock},
    model::{
        Device, Moment, Resource, Text, TimeoutKind,
        snapshot::{Breakage, Broken, Filesystem, RpcCalls, RpcKind, Server},
    },
};
use std::{collections::BTreeSet, time::Duration};

/// More than a node has volumes.
const MAX_RESOURCES: usize = 4096;
const MAX_MOUNT_POINTS: usize = 64;
/// Older lines of the kernel log may be about an earlier user of the same device name.
const LOG_WINDOW: Duration = Duration::from_secs(600);

impl Pass<'_> {
    pub(super) fn add_resources(&mut self, mut pending: Vec<Resource>) {
        let waiting = self
            .snapshot
            .waits
            .iter()
            .filter(|wait| wait.obstacle.server.is_some())
            .filter_map(|wait| self.thread_index.thread(wait.tids[0]));
        let servers: Vec<_> =
            waiting.filter_map(|thread| self.gatherer.inspector.server_of_thread(thread)).collect();
        servers.into_iter().for_each(|server| self.add_server(server));
        let mut seen = BTreeSet::new();
        while let Some(resource) = pending.pop() {
            if seen.len() == MAX_RESOURCES {
                self.gap(format!("Only {MAX_RESOURCES} filesystems and devices were looked at."));
                break;
            }
            match resource {
                _ if !seen.insert(resource) => {}
                Resource::Filesystem(device) => {
                    self.add_filesystem(device);
                    pending.extend(device.is_block().then_some(Resource::BlockDevice(device)));
                }
                Resource::BlockDevice(device) => pending.extend(self.add_device(device)),
            }
        }
    }

    fn add_filesystem(&mut self, device: Device) {
        let Some(superblock) = self.gatherer.inspector.filesystem(device).cloned() else { return };
        let table = self.node_mounts();
        // Of an export with a stale directory, the other directories are well.
        let stale = self.gatherer.inspector.stale_mounts(&superblock);
        let is_concerned = |mount: &&Mount| {
            !mount.covered && (stale.is_empty() || stale.iter().any(|(id, _)| *id == mount.id))
        };
        let mounts: Vec<_> = table.of_device(device).filter(is_concerned).collect();
        let waits = self
            .snapshot
            .waits
            .iter()
            .filter(|wait| wait.obstacle.resource == Some(Resource::Filesystem(device)));
        let former = self.gatherer.former_points(&superblock, &table, waits.map(|wait| wait.age.since).min());
        let uses = self.uses_of(mounts.iter().take(MAX_RESOURCES).map(|mount| &mount.point).chain(&former));
        let keepers = self.gatherer.keepers_of_lost_volume(device, &table);
        let server = self.gatherer.inspector.server_of_filesystem(&superblock);
        let mut filesystem = Filesystem {
            fstype: superblock.fstype.clone(),
            source: mounts.first().map(|mount| mount.source.clone()),
            mount_points: mounts.iter().take(MAX_MOUNT_POINTS).map(|mount| mount.point.clone()).collect(),
            uses,
            freeze: self.gatherer.inspector.freeze(&superblock),
            broken: None,
            fuse: None,
            server: server.as_ref().map(|server| server.endpoint.clone()),
            rpc_calls: self.rpc_calls(&superblock),
            left_with: keepers
                .iter()
                .filter_map(|namespace| self.thread_index.in_namespace(*namespace).first())
                .copied()
                .collect(),
        };
        self.suspects.extend(&filesystem.left_with);
        filesystem.fuse = self.fuse_connection(&superblock, &filesystem);
        let has_successor = filesystem.fuse.as_ref().is_some_and(|fuse| fuse.daemon.is_some());
        let suspect = self
            .gatherer
            .health
            .suspects
            .get(&device)
            .filter(|(how, ..)| !(*how == Breakage::DaemonGone && has_successor));
        filesystem.broken = suspect.map(|(how, since, is_lower_bound)| {
            let mut age = self.age(
                TimeoutKind::State,
                *since,
                *is_lower_bound,
                Some(&filesystem.fstype),
                &filesystem.uses,
            );
            // It was so before the agent looked, for nobody knows how long, and it will not mend itself.
            if *is_lower_bound {
                age.deadline = *since;
            }
            Broken { how: *how, age }
        });
        server.into_iter().for_each(|server| self.add_server(server));
        self.snapshot.filesystems.insert(device, filesystem);
    }

    fn rpc_calls(&mut self, superblock: &Superblock) -> Option<RpcCalls> {
        let mut sample = |kind| {
            let count = self.gatherer.inspector.rpc_successes(superblock, kind)?;
            Some(self.gatherer.history.sample(
                Counter::RpcCalls(superblock.device, kind),
                self.snapshot.clock.now,
                count,
            ))
        };
        Some(RpcCalls {
            all: sample(RpcKind::Any)?,
            reads: sample(RpcKind::Read)?,
            writes: sample(RpcKind::Write)?,
        })
    }

    /// Returns what lies below it.
    fn add_device(&mut self, device: Device) -> Vec<Resource> {
        let (mut block, completions) = match host::block_device(device) {
            Ok(found) => found,
            Err(why) => {
                self.gap(format!("The state of device {device} is missing: {why}."));
                return Vec::new();
            }
        };
        if device.is_loop() && block.below.is_empty() {
            block.below.extend(self.gatherer.inspector.loop_backing(device));
        }
        block.completions =
            self.gatherer.history.sample(Counter::Completions(device), self.snapshot.clock.now, completions);
        block.kernel_log = self.log_lines(&block.name);
        let below = block.below.clone();
        self.snapshot.devices.insert(device, block);
        below
    }

    /// Several transports can lead to one server. The longest waiter's is met first, and speaks for it.
    fn add_server(&mut self, ServerState { transport, endpoint, protocol, connected, replies }: ServerState) {
        if self.snapshot.servers.iter().any(|server| server.endpoint == endpoint) {
            return;
        }
        let node = self.thread_index.living(self.gatherer.node.pid()).map(|thread| thread.net_ns());
        let inhabitant = self.inhabitant(endpoint.net_ns);
        let namespace_pid = inhabitant.filter(|_| node != Some(endpoint.net_ns));
        self.suspects.extend(namespace_pid);
        self.snapshot.servers.push(Server {
            connected,
            namespace_pid,
            transport: protocol,
            replies: self.gatherer.history.sample(
                Counter::Replies(transport),
                self.snapshot.clock.now,
                replies,
            ),
            namespace_abandoned: !self.thread_index.is_blind() && inhabitant.is_none(),
            kernel_log: self.log_lines(&endpoint.address),
            endpoint,
        });
    }

    /// Threads that are themselves stuck on a server do not count: they may be all that is left of a pod.
    fn inhabitant(&self, net_ns: u32) -> Option<u32> {
        let is_stuck = |thread| {
            self.gatherer.inspector.sleeper(thread).is_some_and(|sleeper| sleeper.obstacle.server.is_some())
        };
        let found =
            self.thread_index.threads.iter().find(|thread| thread.net_ns() == net_ns && !is_stuck(thread));
        found.map(|thread| thread.pid())
    }

    fn log_lines(&self, name: &Text) -> Vec<Text> {
        let since = Moment(self.snapshot.clock.now.0.saturating_sub(LOG_WINDOW.as_nanos() as u64));
        let period = self.gatherer.inspector.on_log_clock(since)
            ..=self.gatherer.inspector.on_log_clock(self.snapshot.clock.now);
        self.gatherer.kernel_log.as_ref().map(|log| log.about(name, period)).unwrap_or_default()
    }
}
