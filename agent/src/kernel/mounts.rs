//! Lists the mounts of a filesystem in every namespace, from the kernel's own list.

use super::{members::AgentField, memory::Memory, superblocks::Superblock};
use crate::model::{Device, Text};
use mountwatch_ebpf::layout::ProbeField;

const MAX_MOUNTS: usize = 200_000;
const MAX_DEPTH: usize = 64;

/// This is the address of a `struct mount`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KernelMount(pub(super) u64);

pub fn of_filesystem<'a>(
    memory: &'a Memory,
    superblock: &Superblock,
) -> impl Iterator<Item = KernelMount> + use<'a> {
    // The list is circular before Linux 6.18. Since then it ends in a null pointer.
    let (link, head) = (
        memory.offset(AgentField::MountSiblingLink),
        memory.field(superblock.address, AgentField::SuperMounts),
    );
    let next = move |at: Option<u64>| {
        let node = memory.pointer_at(at?).filter(|node| Some(*node) != head)?;
        node.checked_sub(link.unwrap_or(0))
    };
    let after = move |mount: &u64| {
        next(link.or(memory.offset(AgentField::MountNextSibling)).map(|offset| mount + offset))
    };
    let address = superblock.address;
    std::iter::successors(next(head), after)
        .take(MAX_MOUNTS)
        .take_while(move |mount| memory.pointer(*mount, ProbeField::MountSuper) == Some(address))
        .map(KernelMount)
}

impl KernelMount {
    /// Gives the ID that mountinfo shows.
    pub fn id(self, memory: &Memory) -> Option<u32> {
        memory.read(self.0, AgentField::MountId)
    }

    /// Returns `None` if the mount is detached, or internal to the kernel.
    pub(super) fn namespace(self, memory: &Memory) -> Option<u32> {
        memory
            .read(memory.pointer(self.0, AgentField::MountNamespace)?, ProbeField::MountNamespaceInode)
            .filter(|inode| *inode != 0)
    }

    /// Gives the mount point, as a filesystem and a path within that filesystem.
    pub(super) fn directory(self, memory: &Memory) -> Option<(Device, Text)> {
        let parent = |dentry: &u64| {
            memory.pointer(*dentry, ProbeField::DentryParent).filter(|parent| parent != dentry)
        };
        let dentries =
            std::iter::successors(memory.pointer(self.0, ProbeField::MountPoint), parent).take(MAX_DEPTH);
        let names: Vec<_> =
            dentries.filter_map(|dentry| memory.string::<256>(dentry, ProbeField::DentryName)).collect();
        let superblock =
            memory.pointer(memory.pointer(self.0, ProbeField::MountPoint)?, ProbeField::DentrySuper)?;
        Some((
            Device(memory.read(superblock, ProbeField::SuperDevice)?),
            Text::path(names.iter().rev().map(Text::as_bytes)),
        ))
    }

    /// Says whether an unmount of `other` propagates to this mount. Both must be on the same directory, and this mount's
    /// parent must be a peer or a slave of `other`'s parent.
    pub(super) fn goes_with(self, other: Self, memory: &Memory) -> bool {
        let group = |mount| memory.read::<u32>(mount, AgentField::MountGroup).filter(|group| *group != 0);
        let Some(sender) = memory.pointer(other.0, ProbeField::MountParent).and_then(group) else {
            return false;
        };
        let masters = std::iter::successors(memory.pointer(self.0, ProbeField::MountParent), |mount| {
            memory.pointer(*mount, AgentField::MountMaster)
        });
        memory.pointer(self.0, ProbeField::MountPoint) == memory.pointer(other.0, ProbeField::MountPoint)
            && masters.take(MAX_DEPTH).any(|mount| group(mount) == Some(sender))
    }

    /// Gives the address and the number of the mount's root inode.
    pub fn root_inode(self, memory: &Memory) -> Option<[u64; 2]> {
        let inode =
            memory.pointer(memory.pointer(self.0, ProbeField::MountRoot)?, AgentField::DentryInode)?;
        Some([inode, memory.read(inode, ProbeField::InodeNumber)?])
    }
}
