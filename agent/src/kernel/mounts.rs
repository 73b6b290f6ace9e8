//! The mounts of a filesystem in every namespace, from the kernel's own list.

use super::{members::Deep, memory::Memory, superblocks::Superblock};
use mountwatch_ebpf::layout::Core;

const MAX_MOUNTS: usize = 200_000;

/// A `struct mount`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KernelMount(pub(super) u64);

pub fn of_filesystem<'a>(
    memory: &'a Memory,
    superblock: &Superblock,
) -> impl Iterator<Item = KernelMount> + use<'a> {
    // A circular list before Linux 6.18, and a chain that ends in null since.
    let (link, head) =
        (memory.offset(Deep::MountSiblingLink), memory.field(superblock.address, Deep::SuperMounts));
    let next = move |at: Option<u64>| {
        let node = memory.pointer_at(at?).filter(|node| Some(*node) != head)?;
        node.checked_sub(link.unwrap_or(0))
    };
    let after =
        move |mount: &u64| next(link.or(memory.offset(Deep::MountNextSibling)).map(|offset| mount + offset));
    let address = superblock.address;
    std::iter::successors(next(head), after)
        .take(MAX_MOUNTS)
        .take_while(move |mount| memory.pointer(*mount, Core::MountSuper) == Some(address))
        .map(KernelMount)
}

impl KernelMount {
    /// As in mountinfo.
    pub(super) fn id(self, memory: &Memory) -> Option<u32> {
        memory.read(self.0, Deep::MountId)
    }

    /// The address and number of its root inode.
    pub(super) fn root_inode(self, memory: &Memory) -> Option<[u64; 2]> {
        let inode = memory.pointer(memory.pointer(self.0, Core::MountRoot)?, Deep::DentryInode)?;
        Some([inode, memory.read(inode, Core::InodeNumber)?])
    }
}
