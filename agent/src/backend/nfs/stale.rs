//! Learns which NFS mounts have a root that the server no longer knows.

use crate::{
    kernel::{Inspector, Memory, Superblock, attach_raw_tracepoint, mounts, take_map},
    model::Moment,
};
use anyhow::Result;
use aya::{
    Ebpf,
    maps::{HashMap, MapData},
};

pub struct StaleRoots {
    inodes: HashMap<MapData, [u64; 2], u64>,
    tried: bool,
}

impl StaleRoots {
    pub fn new(ebpf: &mut Ebpf) -> Result<Self> {
        Ok(Self { inodes: take_map(ebpf, "STALE_INODES")?, tried: false })
    }

    /// Attaches the probe on the first call. Call this once an NFS mount exists, because the module is then loaded.
    pub fn watch(&mut self, kernel: &Inspector) -> Result<()> {
        if std::mem::replace(&mut self.tried, true) {
            return Ok(());
        }
        attach_raw_tracepoint(&mut kernel.probes(), "nfs_revalidated", "nfs_revalidate_inode_exit")
    }

    /// Lists the ID of each stale mount and when it went stale. Volumes that are directories of one export share a
    /// filesystem, and go stale one by one.
    pub fn of_filesystem(&self, memory: &Memory, superblock: &Superblock) -> Vec<(u32, Moment)> {
        if self.inodes.keys().next().is_none() {
            return Vec::new();
        }
        let stale = |mount: mounts::KernelMount| {
            Some((mount.id(memory)?, Moment(self.inodes.get(&mount.root_inode(memory)?, 0).ok()?)))
        };
        mounts::of_filesystem(memory, superblock).filter_map(stale).collect()
    }
}
