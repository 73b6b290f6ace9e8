//! Questions about filesystems: which there are, how they are, and what lies below them.

use super::Inspector;
use crate::{
    kernel::{
        members::AgentField,
        one_line,
        superblocks::{Superblock, Superblocks},
    },
    model::{Device, Moment, Resource, snapshot::Freeze},
    util::now,
};
use mountwatch_ebpf::layout::ProbeField;

impl Inspector {
    /// Lists the filesystems again, unless that was done at or after `since`.
    pub fn list_filesystems(&mut self, since: Moment) {
        if self.superblocks.listed < since {
            self.superblocks = Superblocks::list(&self.memory, now());
        }
        if self.superblocks.all().any(Superblock::is_nfs)
            && let Err(error) = self.stale_roots.watch(&self.memory)
        {
            log::warn!("stale NFS mounts are not noticed: {}", one_line(&error));
            self.status.degrade("nfs", one_line(&error));
        }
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

    pub fn is_shut_down(&self, superblock: &Superblock) -> bool {
        superblock.is_shut_down(&self.memory)
    }

    /// What holds a loop device's data.
    pub fn loop_backing(&self, device: Device) -> Option<Resource> {
        let (_, own) = self.superblocks.block_devices(&self.memory).find(|(found, _)| *found == device)?;
        let inode =
            self.memory.pointer(Superblocks::loop_file(&self.memory, own)?.1, ProbeField::FileInode)?;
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
