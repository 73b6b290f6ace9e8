//! The kernel's list of filesystems, and the state of each. None of it asks a filesystem anything.

use super::{decode::with_subtype, members::AgentField, memory::Memory};
use crate::model::{Device, Moment, Text, snapshot::Freeze};
use mountwatch_ebpf::layout::ProbeField;
use std::collections::{BTreeMap, HashMap};

const MAX_SUPERBLOCKS: usize = 200_000;
const MAX_BLOCK_DEVICES: usize = 20_000;
const SB_FREEZE_COMPLETE: u16 = 4;
const EXT4_SHUTDOWN: u64 = 1 << 1;
const XFS_SHUTDOWN: u64 = 1 << 2;

#[derive(Clone, Debug)]
pub struct Superblock {
    pub(super) address: u64,
    pub device: Device,
    pub fstype: Text,
}

#[derive(Default)]
pub struct Superblocks {
    by_address: BTreeMap<u64, Superblock>,
    by_device: HashMap<Device, u64>,
    pub listed: Moment,
}

impl Superblock {
    pub fn is_fuse(&self) -> bool {
        matches!(
            self.fstype.as_bytes().split(|byte| *byte == b'.').next(),
            Some(b"fuse" | b"fuseblk" | b"virtiofs")
        )
    }

    pub fn is_nfs(&self) -> bool {
        matches!(self.fstype.as_str(), "nfs" | "nfs4")
    }

    /// Whether keeping it alive keeps a device, a server or a daemon in use.
    pub fn holds_storage(&self) -> bool {
        self.device.is_block()
            || self.is_fuse()
            || self.is_nfs()
            || matches!(self.fstype.as_str(), "cifs" | "smb3" | "ceph" | "lustre" | "btrfs" | "zfs")
    }

    /// Whether it is still in the kernel's list, under the same number.
    pub(super) fn exists(&self, memory: &Memory) -> bool {
        let link = memory.field(self.address, AgentField::SuperList);
        let back = link.and_then(|link| memory.pointer_at(memory.pointer_at(link)? + 8));
        back == link && memory.read(self.address, ProbeField::SuperDevice) == Some(self.device.0)
    }

    pub(super) fn freeze(&self, memory: &Memory) -> Option<Freeze> {
        // An `int` or a `short`. Both architectures put the low half first.
        match memory.read::<u16>(self.address, AgentField::SuperFrozen)? {
            0 => None,
            SB_FREEZE_COMPLETE => Some(Freeze::Complete),
            _ => Some(Freeze::Starting),
        }
    }

    /// Whether it has given up after an error, so that calls on it fail at once.
    pub(super) fn is_shut_down(&self, memory: &Memory) -> bool {
        let (state, flag) = match self.fstype.as_str() {
            "ext4" | "ext3" => (AgentField::Ext4Flags, EXT4_SHUTDOWN),
            "xfs" => (AgentField::XfsState, XFS_SHUTDOWN),
            _ => return false,
        };
        let flags = memory
            .pointer(self.address, AgentField::SuperPrivate)
            .and_then(|private| memory.read::<u64>(private, state));
        // It has no root while it is being set up or torn down.
        flags.is_some_and(|flags| flags & flag != 0)
            && memory.pointer(self.address, AgentField::SuperRoot).is_some()
    }
}

impl Superblocks {
    /// Walks the whole list, from the agent's own root.
    pub fn list(memory: &Memory, now: Moment) -> Self {
        // An unmount during the walk can cut it short.
        let complete = (0..3).find_map(|_| Self::walk(memory));
        Self { listed: now, ..complete.unwrap_or_default() }
    }

    fn walk(memory: &Memory) -> Option<Self> {
        let root =
            memory.field(memory.pointer(memory.current_task()?, ProbeField::TaskFs)?, ProbeField::FsRoot)?;
        let first = memory.field(
            memory.pointer(memory.pointer(root, ProbeField::PathDentry)?, ProbeField::DentrySuper)?,
            AgentField::SuperList,
        )?;
        let (mut found, mut type_names, mut last) = (Self::default(), HashMap::new(), first);
        for link in std::iter::once(first).chain(memory.list(first, MAX_SUPERBLOCKS)) {
            last = link;
            let address = memory.container(link, AgentField::SuperList)?;
            // The list's head is in it too, and is no superblock.
            let Some(kind) = memory.pointer(address, ProbeField::SuperType) else { continue };
            let name = type_names
                .entry(kind)
                .or_insert_with(|| memory.string::<32>(kind, ProbeField::TypeName).filter(is_type_name));
            let (Some(name), Some(device)) =
                (name, memory.read(address, ProbeField::SuperDevice).map(Device))
            else {
                continue;
            };
            let subtype = name
                .as_bytes()
                .starts_with(b"fuse")
                .then(|| memory.string::<64>(address, ProbeField::SuperSubtype))
                .flatten();
            let fstype = if subtype.is_some() {
                with_subtype(name.as_bytes(), subtype.as_ref().map(Text::as_bytes))
            } else {
                name.clone()
            };
            found.by_address.insert(address, Superblock { address, device, fstype });
            found.by_device.insert(device, address);
        }
        (memory.pointer_at(last) == Some(first)).then_some(found)
    }

    pub fn all(&self) -> impl Iterator<Item = &Superblock> {
        self.by_address.values()
    }

    pub fn at(&self, address: u64) -> Option<&Superblock> {
        self.by_address.get(&address)
    }

    /// The superblock that `address` points into, such as at one of its locks.
    pub fn around(&self, memory: &Memory, address: u64) -> Option<&Superblock> {
        let (start, superblock) = self.by_address.range(..=address).next_back()?;
        (address - start < memory.offset(AgentField::SuperSize)?).then_some(superblock)
    }

    pub fn get(&self, device: Device) -> Option<&Superblock> {
        self.at(*self.by_device.get(&device)?)
    }

    /// Each block device, and its inode in the kernel's own filesystem of them.
    pub fn block_devices<'a>(&self, memory: &'a Memory) -> impl Iterator<Item = (Device, u64)> + use<'a> {
        let head = self
            .all()
            .find(|superblock| superblock.fstype == *"bdev")
            .and_then(|found| memory.field(found.address, AgentField::SuperInodes));
        let inodes = head
            .into_iter()
            .flat_map(|head| memory.list(head, MAX_BLOCK_DEVICES))
            .filter_map(|link| memory.container(link, AgentField::InodeSibling));
        inodes.filter_map(|inode| Some((Device(memory.read(inode, ProbeField::InodeDevice)?), inode)))
    }

    /// The number of the loop device with this inode, and the open file behind it.
    pub fn loop_file(memory: &Memory, inode: u64) -> Option<(u32, u64)> {
        let disk =
            memory.pointer(memory.container(inode, AgentField::BlockInode)?, AgentField::BlockInodeDisk)?;
        let device = memory.pointer(disk, AgentField::DiskPrivate)?;
        Some((memory.read(device, AgentField::LoopNumber)?, memory.pointer(device, AgentField::LoopFile)?))
    }
}

fn is_type_name(name: &Text) -> bool {
    !name.as_bytes().is_empty()
        && name.as_bytes().iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(byte))
}
