//! Questions about filesystems: which there are, how they are, and what lies below them.

use super::Inspector;
use crate::{
    kernel::{
        members::AgentField,
        superblocks::{Superblock, Superblocks},
    },
    model::{Device, Moment, Resource, snapshot::Freeze},
    util::now,
};
use mountwatch_ebpf::layout::ProbeField;

impl Inspector {
    /// Lists the filesystems again, unless that was done at or after `since`.
    pub fn list_filesystems(&mut self, since: Moment) {
        self.superblocks.refresh(&self.memory, self.catalog, since, now());
    }

    pub fn superblocks(&self) -> &Superblocks {
        &self.superblocks
    }

    pub fn filesystems(&self) -> impl Iterator<Item = &Superblock> {
        self.superblocks.all()
    }

    pub fn filesystem(&self, device: Device) -> Option<&Superblock> {
        self.superblocks.get(device).filter(|superblock| superblock.exists(&self.memory))
    }

    pub fn freeze(&self, superblock: &Superblock) -> Option<Freeze> {
        superblock.freeze(&self.memory)
    }

    /// Lists the block devices that pass a test, each with the address of its driver's own state.
    pub fn disks(&self, is_wanted: impl Fn(Device) -> bool) -> impl Iterator<Item = (Device, u64)> {
        let memory = &self.memory;
        self.superblocks.block_devices(memory).filter(move |(device, _)| is_wanted(*device)).filter_map(
            |(device, inode)| {
                let disk = memory
                    .pointer(memory.container(inode, AgentField::BlockInode)?, AgentField::BlockInodeDisk)?;
                Some((device, memory.pointer(disk, AgentField::DiskPrivate)?))
            },
        )
    }

    /// Finds the filesystem or the block device that holds an open file's data.
    pub fn storage_of_file(&self, file: u64) -> Option<Resource> {
        let inode = self.memory.pointer(file, ProbeField::FileInode)?;
        let holder = self
            .memory
            .pointer(self.memory.pointer(inode, AgentField::InodeMapping)?, AgentField::MappingInode)?;
        match self.superblocks.at(self.memory.pointer(holder, AgentField::InodeSuper)?)? {
            superblock if superblock.fstype == *"bdev" => {
                self.memory.read(holder, ProbeField::InodeDevice).map(Device).map(Resource::BlockDevice)
            }
            superblock => Some(Resource::Filesystem(superblock.device)),
        }
    }
}
