//! Answers questions about what keeps a mount, a device or a filesystem in use.

use super::Inspector;
use crate::{
    kernel::{
        descriptors::{References, Searcher},
        holders::Search,
        mounts,
        superblocks::Superblock,
        threads::Thread,
    },
    model::{
        Device, Text,
        faults::{Hold, How},
    },
};
use std::{collections::BTreeSet, sync::Arc};

impl Inspector {
    /// Gives a handle for the searches that can block. Run those on a worker.
    pub fn searcher(&self) -> Searcher {
        Searcher(Arc::clone(&self.loaded))
    }

    fn search<'a>(&'a self, references: &'a References) -> Search<'a> {
        Search {
            memory: &self.memory,
            superblocks: &self.superblocks,
            references,
            registers: self.settings.registers,
        }
    }

    /// Finds what holds the mount with this ID.
    pub fn holds_of_mount(
        &self,
        device: Device,
        id: u32,
        references: &References,
        threads: &[Thread],
        backing_files: &[(How, u64)],
    ) -> BTreeSet<Hold> {
        self.filesystem(device)
            .map(|superblock| self.search(references).holds_of_mount(superblock, id, threads, backing_files))
            .unwrap_or_default()
    }

    /// Lists the processes that have opened one of these devices exclusively.
    pub fn claimants(&self, devices: &[Device], references: &References) -> BTreeSet<u32> {
        self.search(references).claimants(devices)
    }

    /// Lists the processes that keep one of these mount namespaces alive through a descriptor.
    pub fn namespace_holders(&self, namespaces: &[u32], references: &References) -> BTreeSet<u32> {
        self.search(references).namespace_holders(namespaces)
    }

    /// Gives the namespace and directory of a filesystem's mounts, if it has mounts and none is in namespace `node`.
    pub fn mounts_elsewhere(&self, superblock: &Superblock, node: u32) -> Option<Vec<(u32, (Device, Text))>> {
        let memory = &self.memory;
        let attached = mounts::of_filesystem(memory, superblock)
            .filter_map(|mount| Some((mount.namespace(memory)?, mount)));
        let others: Vec<_> =
            attached.map(|found| (found.0 != node).then_some(found)).collect::<Option<_>>()?;
        let named: Vec<_> = others
            .into_iter()
            .take(64)
            .filter_map(|(namespace, mount)| Some((namespace, mount.directory(memory)?)))
            .collect();
        (!named.is_empty() && superblock.exists(memory)).then_some(named)
    }
}
