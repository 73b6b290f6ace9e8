//! Names a file from its dentries and mounts, as a thread sees it.

use super::memory::Memory;
use crate::model::Text;
use mountwatch_ebpf::layout::ProbeField;

const MAX_STEPS: usize = 256;

/// This is a copy of a `struct path`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Location {
    /// This points to the whole `struct mount`, and not to its `struct vfsmount`.
    pub mount: u64,
    pub dentry: u64,
}

impl Location {
    pub fn new(memory: &Memory, public_mount: u64, dentry: u64) -> Option<Self> {
        Some(Self { mount: memory.container(public_mount, ProbeField::MountPublic)?, dentry })
    }

    pub fn at(memory: &Memory, path: u64) -> Option<Self> {
        Self::new(
            memory,
            memory.pointer(path, ProbeField::PathMount)?,
            memory.pointer(path, ProbeField::PathDentry)?,
        )
    }

    pub fn of_file(memory: &Memory, file: u64) -> Option<Self> {
        Self::at(memory, memory.field(file, ProbeField::FilePath)?)
    }

    /// Gives the superblock if the mount and the dentry agree on it. This rejects words that only resemble a path.
    pub fn superblock(self, memory: &Memory) -> Option<u64> {
        let superblock = memory.pointer(self.mount, ProbeField::MountSuper)?;
        let agrees = |dentry| memory.pointer(dentry, ProbeField::DentrySuper) == Some(superblock);
        (agrees(self.dentry) && agrees(memory.pointer(self.mount, ProbeField::MountRoot)?))
            .then_some(superblock)
    }

    /// Gives the path from `task`'s root to the mount, and the path from the mount to the file.
    pub fn name(self, memory: &Memory, task: u64) -> Option<(Text, Text)> {
        let root = memory
            .pointer(task, ProbeField::TaskFs)
            .and_then(|fs| Self::at(memory, memory.field(fs, ProbeField::FsRoot)?));
        let (mut here, mut names, mut inside) = (self, Vec::new(), None);
        for _ in 0..MAX_STEPS {
            let at_mount_root = Some(here.dentry) == memory.pointer(here.mount, ProbeField::MountRoot);
            let parent =
                if at_mount_root { memory.pointer(here.mount, ProbeField::MountParent)? } else { 0 };
            if Some(here) == root || (parent == here.mount && inside.is_some()) {
                let join = |names: &[Text]| Text::path(names.iter().rev().map(Text::as_bytes));
                let (inside, outside) = names.split_at(inside.unwrap_or(names.len()));
                return Some((join(outside), join(inside)));
            }
            if parent == here.mount {
                // The mount has been detached.
                return None;
            } else if at_mount_root {
                inside.get_or_insert(names.len());
                here = Self { mount: parent, dentry: memory.pointer(here.mount, ProbeField::MountPoint)? };
            } else {
                names.push(memory.string::<256>(here.dentry, ProbeField::DentryName)?);
                here.dentry = memory
                    .pointer(here.dentry, ProbeField::DentryParent)
                    .filter(|parent| *parent != here.dentry)?;
            }
        }
        None
    }
}
