//! Follows a wait to its root: through locks, filesystems, devices and FUSE daemons.

use super::{PATIENCE, fuse, network};
use crate::model::{
    Cause, Device, Endpoint, Moment, Resource, Root, Snapshot,
    snapshot::{Breakage, Filesystem, Freeze, FuseConnection, RpcKind, Wait},
};
use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

const MAX_LINKS: usize = 24;
/// How soon after a request a daemon's own wait must begin, to count as part of handling it.
const HANDLING_TIME: Duration = Duration::from_millis(500);

/// Frames in which a thread waits for a block device.
const WAITS_FOR_IO: &[&str] = &[
    "io_schedule",
    "folio_wait",
    "wait_on_page",
    "bit_wait_io",
    "blk_",
    "submit_bio_wait",
    "sync_dirty_buffer",
    "sync_mapping_buffers",
    "sync_page_io",
    "sync_io",
    "ll_rw_block",
    "wb_wait",
    "jbd2_",
    "wait_transaction_locked",
    "xlog_",
    "xfs_buf_",
    "xfs_ail_",
    "xfs_log_",
    "cleanup_mnt",
    "iomap_dio",
    "blkdev_",
    "ext4_sync_",
    "ext4_fill_super",
    "ext4_put_super",
    "freeze_super",
];
const FLUSHES: &[&str] = &[
    "balance_dirty_pages",
    "sync_filesystem",
    "sync_inode",
    "sync_fs_one_sb",
    "sync_file_range",
    "sync_bdevs",
    "sync_blockdev",
    "vfs_fsync",
    "do_fsync",
    "file_write_and_wait",
    "filemap_write_and_wait",
    "nfs_wb_",
];
/// Frames in which a network filesystem other than NFS waits for its server.
const WAITS_FOR_SERVER: &[&str] = &[
    "cifs_wait_for_server_reconnect",
    "cifs_reconnect_tcon",
    "smb2_reconnect",
    "ll_put_super",
    "ceph_open_session",
];
const WAITS_FOR_GRACE_PERIOD: &[&str] = &["synchronize_rcu", "exp_funnel_lock"];
/// Stands for every lock that could not be identified, and for RCU.
const NAMELESS_LOCK: u32 = 0;

#[derive(Clone, Debug, PartialEq)]
pub enum Link {
    Filesystem(Device),
    BlockDevice(Device),
    Server(Endpoint),
    /// The process that holds the lock.
    LockOwner(u32),
    Daemon(u32),
}

#[derive(Clone, Debug)]
pub struct WaitChain {
    pub links: Vec<Link>,
    pub root: Root,
    pub cause: Cause,
}

type Verdict = Option<(Root, Cause)>;

pub struct ChainResolver<'a> {
    snapshot: &'a Snapshot,
    by_process: HashMap<u32, Vec<&'a Wait>>,
    /// When the longest wait on each began.
    oldest: HashMap<Resource, Moment>,
    called_servers: HashSet<&'a Endpoint>,
}

/// The calls whose success would be progress for a wait on a network filesystem.
pub fn rpc_kind(wait: &Wait) -> RpcKind {
    let syscall = wait.syscall.as_deref().unwrap_or_default();
    match () {
        () if wait.stack.has(FLUSHES) || syscall.contains("write") => RpcKind::Write,
        () if syscall.trim_start_matches('p').starts_with("read") && !syscall.starts_with("readlink") => {
            RpcKind::Read
        }
        () => RpcKind::Any,
    }
}

impl<'a> ChainResolver<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let mut by_process: HashMap<_, Vec<_>> = HashMap::new();
        snapshot.waits.iter().for_each(|wait| by_process.entry(wait.pid).or_default().push(wait));
        let oldest = snapshot
            .waits
            .iter()
            .rev()
            .filter_map(|wait| Some((wait.obstacle.resource?, wait.age.since)))
            .collect();
        let called_servers = snapshot
            .waits
            .iter()
            .chain(snapshot.abandoned.iter().map(|each| &each.last))
            .filter_map(|wait| wait.obstacle.server.as_ref())
            .collect();
        Self { snapshot, by_process, oldest, called_servers }
    }

    pub fn of_wait(&self, wait: &Wait) -> WaitChain {
        let overlay = wait
            .obstacle
            .overlay
            .filter(|overlay| wait.obstacle.resource != Some(Resource::Filesystem(*overlay)));
        let mut links = Vec::from_iter(overlay.map(Link::Filesystem));
        let (root, cause) = self.wait(wait, &mut links).unwrap_or_else(|| match wait.obstacle.resource {
            Some(Resource::Filesystem(device)) => {
                links.push(Link::Filesystem(device));
                (Root::Filesystem(device), Cause::Unknown)
            }
            Some(Resource::BlockDevice(device)) => {
                links.push(Link::BlockDevice(device));
                (Root::BlockDevice(device), Cause::Unknown)
            }
            None => (Root::Process(wait.pid), Cause::Unknown),
        });
        WaitChain { links, root, cause }
    }

    /// For a filesystem that is at fault with no thread waiting on it.
    pub fn of_filesystem(&self, device: Device) -> Option<WaitChain> {
        let mut links = Vec::new();
        let (root, cause) = self.filesystem(device, None, &mut links)?;
        Some(WaitChain { links, root, cause })
    }

    /// Adds a link, and takes it and all after it back if they lead nowhere.
    fn through(
        &self,
        link: Link,
        links: &mut Vec<Link>,
        follow: impl FnOnce(&mut Vec<Link>) -> Verdict,
    ) -> Verdict {
        let length = links.len();
        if length >= MAX_LINKS || links.contains(&link) {
            return None;
        }
        links.push(link);
        let verdict = follow(links);
        if verdict.is_none() {
            links.truncate(length);
        }
        verdict
    }

    fn waits_of(&self, pid: u32) -> impl Iterator<Item = &'a Wait> {
        self.by_process.get(&pid).into_iter().flatten().copied()
    }

    fn wait(&self, wait: &Wait, links: &mut Vec<Link>) -> Verdict {
        let obstacle = &wait.obstacle;
        let contention =
            Some((Root::Lock(obstacle.lock.map_or(NAMELESS_LOCK, |lock| lock.id)), Cause::LockContention));
        if let Some((pid, tid)) = obstacle.lock.and_then(|lock| lock.owner) {
            let owners_wait = self.waits_of(pid).find(|other| other.tids.contains(&tid));
            let beyond = |links: &mut _| self.wait(owners_wait?, links);
            return self.through(Link::LockOwner(pid), links, beyond).or_else(|| {
                // An owner that is stuck for no known reason belongs to the same unknown.
                owners_wait
                    .is_none_or(|other| other.obstacle.resource != obstacle.resource)
                    .then_some(contention)?
            });
        }
        let beyond = match (obstacle.resource, &obstacle.server) {
            (Some(Resource::Filesystem(device)), _) => self.filesystem(device, Some(wait), links),
            (Some(Resource::BlockDevice(device)), _) => self.device(device, links),
            (None, _) => None,
        };
        let is_contended =
            obstacle.lock.is_some() || (wait.call.is_some() && wait.stack.has(WAITS_FOR_GRACE_PERIOD));
        beyond
            .or_else(|| self.server(obstacle.server.as_ref()?, None, Some(wait), links))
            .or(contention.filter(|_| is_contended))
    }

    /// `wait` is `None` where a loop device, and not a thread, depends on the filesystem.
    fn filesystem(&self, device: Device, wait: Option<&Wait>, links: &mut Vec<Link>) -> Verdict {
        if let Some(position) = links.iter().position(|link| *link == Link::Filesystem(device)) {
            return self.cycle(&links[position..]);
        }
        let is_io = wait.is_none_or(|wait| {
            wait.obstacle.in_io
                || wait.stack.0.is_empty()
                || wait.stack.has(WAITS_FOR_IO)
                || wait.stack.has(FLUSHES)
        });
        self.through(Link::Filesystem(device), links, |links| {
            let Some(filesystem) = self.snapshot.filesystems.get(&device) else {
                return is_io.then(|| self.device(device, links))?;
            };
            let here = |cause| Some((Root::Filesystem(device), cause));
            match filesystem.broken.map(|broken| broken.how) {
                Some(Breakage::DaemonGone) => return here(Cause::FuseDaemonGone),
                Some(_) if wait.is_none() => return here(Cause::StaleMount),
                _ => {}
            }
            let is_remote_call =
                wait.is_some_and(|wait| wait.obstacle.request.is_some() || wait.obstacle.server.is_some());
            if filesystem.freeze.is_some() && !is_remote_call {
                return self.frozen(device, filesystem, links);
            }
            match (&filesystem.fuse, &filesystem.server) {
                (Some(connection), _) => self.fuse(device, connection, wait, links),
                (_, Some(endpoint)) => self.server(
                    wait.and_then(|wait| wait.obstacle.server.as_ref()).unwrap_or(endpoint),
                    Some((device, filesystem)),
                    wait,
                    links,
                ),
                _ if wait.is_some_and(|wait| wait.stack.has(WAITS_FOR_SERVER)) => {
                    here(Cause::ServerUnreachable)
                }
                _ => is_io.then(|| self.device(device, links))?,
            }
        })
    }

    /// A chain that comes back to itself is a deadlock, if a FUSE daemon is part of it.
    fn cycle(&self, links: &[Link]) -> Verdict {
        let connections = links.windows(2).filter_map(|pair| match pair {
            [Link::Filesystem(device), Link::Daemon(_)] => Some(*device),
            _ => None,
        });
        connections.min().map(|device| (Root::Filesystem(device), Cause::FuseDeadlock))
    }

    fn frozen(&self, device: Device, filesystem: &Filesystem, links: &mut Vec<Link>) -> Verdict {
        // Suspending a device freezes its filesystem, and a freeze that has not completed waits for the device.
        let is_suspended = self.snapshot.devices.get(&device).is_some_and(|block| block.suspended);
        let below = (is_suspended || filesystem.freeze == Some(Freeze::Starting))
            .then(|| self.device(device, links))
            .flatten();
        below.or(Some((Root::Filesystem(device), Cause::FilesystemFrozen)))
    }

    fn fuse(
        &self,
        device: Device,
        connection: &FuseConnection,
        wait: Option<&Wait>,
        links: &mut Vec<Link>,
    ) -> Verdict {
        let here = |cause| Some((Root::Filesystem(device), cause));
        if !connection.connected || (connection.daemon.is_none() && connection.last_server.is_some()) {
            return here(Cause::FuseDaemonGone);
        }
        if !connection.initialized {
            return here(Cause::FuseNeverInitialized);
        }
        if connection.has_no_request() && wait.is_none_or(|wait| wait.obstacle.request.is_none()) {
            return None;
        }
        let Some(daemon) = connection.daemon else { return here(Cause::FuseDaemonUnresponsive) };
        if fuse::is_stopped(self.snapshot, connection) {
            return here(Cause::FuseDaemonStopped);
        }
        if self.waits_of(daemon.pid).any(|wait| wait.stack.has(fuse::INVALIDATES)) {
            return here(Cause::FuseDeadlock);
        }
        // A thread of the daemon that calls into a hang long after it began, while others still read, is only a victim.
        let holds_it_up = |own: &&Wait| {
            let is_own_request =
                own.obstacle.request.is_some() && own.obstacle.resource == Some(Resource::Filesystem(device));
            let oldest = self.oldest.get(&Resource::Filesystem(device)).copied().unwrap_or(own.age.since);
            !is_own_request
                || connection.unread > 0
                || !connection.has_reader
                || own.age.since - oldest < HANDLING_TIME
        };
        let is_known = |verdict: &(Root, Cause)| verdict.1 != Cause::Unknown;
        let beyond = |links: &mut _| {
            self.waits_of(daemon.pid)
                .filter(holds_it_up)
                .take(MAX_LINKS)
                .find_map(|wait| self.wait(wait, links))
                .filter(is_known)
        };
        self.through(Link::Daemon(daemon.pid), links, beyond).or(here(Cause::FuseDaemonUnresponsive))
    }

    fn server(
        &self,
        endpoint: &Endpoint,
        mount: Option<(Device, &Filesystem)>,
        wait: Option<&Wait>,
        links: &mut Vec<Link>,
    ) -> Verdict {
        let server = self.snapshot.servers.iter().find(|server| server.endpoint == *endpoint)?;
        let whole = Root::Server(endpoint.clone());
        // Mounts share a connection, so its replies may all be a neighbour's. Only the data of this filesystem counts.
        let moves_data = match mount.and_then(|(_, filesystem)| filesystem.rpc_calls) {
            Some(calls) if wait.map(rpc_kind) == Some(RpcKind::Write) => calls.writes.gain() > 0,
            Some(calls) => calls.writes.gain() > 0 || calls.reads.gain() > 0,
            None => mount.is_some() && wait.is_none_or(|wait| wait.obstacle.server.is_none()),
        };
        // Volumes can share a filesystem too. A single call may queue behind their data, but not for long.
        let is_overtaken = wait.is_some_and(|wait| {
            wait.obstacle.server.is_some()
                && !wait.stack.has(FLUSHES)
                && self.snapshot.clock.now - wait.age.since >= PATIENCE
        });
        let own = mount.map_or(whole.clone(), |(device, _)| Root::Filesystem(device));
        let verdict = match server.replies.gain() {
            // The pauses between its tries grow to 15 s, so a sample may have no reply.
            _ if server.connected && wait.is_some_and(network::is_put_off) => (own, Cause::ServerStalled),
            0 if self.called_servers.contains(endpoint) || !server.connected => {
                (whole, Cause::ServerUnreachable)
            }
            0 => return None,
            _ if moves_data && !is_overtaken => (whole, Cause::SlowWriteback),
            _ => (own, Cause::ServerStalled),
        };
        self.through(Link::Server(endpoint.clone()), links, |_| Some(verdict))
    }

    fn device(&self, device: Device, links: &mut Vec<Link>) -> Verdict {
        let block = self.snapshot.devices.get(&device)?;
        self.through(Link::BlockDevice(device), links, |links| {
            let here = |cause| Some((Root::BlockDevice(device), cause));
            if block.suspended {
                return here(Cause::DeviceStalled);
            }
            if block.completions.gain() > 0 {
                return here(Cause::SlowWriteback);
            }
            let beyond = block.below.iter().find_map(|below| match *below {
                Resource::BlockDevice(lower) => self
                    .device(lower, links)
                    .filter(|(_, cause)| *cause != Cause::SlowWriteback || block.below.len() == 1),
                Resource::Filesystem(lower) => self.filesystem(lower, None, links),
            });
            beyond.or(here(Cause::DeviceStalled).filter(|_| block.in_flight > 0))
        })
    }
}
