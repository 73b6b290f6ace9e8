//! Finds everything that holds a mount or claims a block device, from the kernel's structures.

use super::{
    descriptors::References,
    members::AgentField,
    memory::Memory,
    mounts::{self, KernelMount},
    paths::Location,
    sleeping::Sleeping,
    superblocks::{Superblock, Superblocks},
    threads::Thread,
};
use crate::model::{
    Device,
    faults::{Hold, How},
};
use mountwatch_ebpf::{layout::ProbeField, records::Descriptor};
use std::collections::{BTreeSet, HashMap};

const MAX_QUEUED_MESSAGES: usize = 1024;
const MAX_REGISTERED_FILES: u32 = 1 << 15;

pub struct Search<'a> {
    pub memory: &'a Memory,
    pub superblocks: &'a Superblocks,
    pub references: &'a References,
    pub registers: u32,
}

impl Search<'_> {
    /// Finds what holds this mount, or a copy that its unmount would propagate to. Other bind mounts do not count.
    pub fn holds_of_mount(
        &self,
        superblock: &Superblock,
        id: u32,
        threads: &[Thread],
        backing_files: &[(How, u64)],
    ) -> BTreeSet<Hold> {
        let memory = self.memory;
        let all: Vec<_> = mounts::of_filesystem(memory, superblock).collect();
        let Some(own) = all.iter().copied().find(|mount| mount.id(memory) == Some(id)) else {
            return BTreeSet::new();
        };
        let wanted: HashMap<_, _> = all
            .into_iter()
            .filter(|mount| *mount == own || mount.goes_with(own, memory))
            .map(|mount| (mount, mount != own))
            .collect();
        let mut holds = BTreeSet::new();
        let mut check = |location: Option<Location>, how: How, pid| {
            if let Some(on_copy) = location.and_then(|location| wanted.get(&KernelMount(location.mount))) {
                holds.insert(Hold { how, pid, on_copy: *on_copy });
            }
        };
        let of_file = |file| Location::of_file(memory, file);
        for descriptor in &self.references.descriptors {
            let pid = Some(descriptor.pid);
            check(Location::new(memory, descriptor.mount, 0), How::OpenFile, pid);
            if let Some(socket) = self.unix_socket(descriptor) {
                check(
                    memory.field(socket, AgentField::UnixPath).and_then(|path| Location::at(memory, path)),
                    How::BoundSocket,
                    pid,
                );
                self.files_in_flight(socket)
                    .into_iter()
                    .for_each(|file| check(of_file(file), How::DescriptorInSocket, pid));
            }
            self.registered_files(descriptor)
                .into_iter()
                .flatten()
                .for_each(|file| check(of_file(file), How::RegisteredFile, pid));
        }
        for (pid, mount) in &self.references.mappings {
            check(Location::new(memory, *mount, 0), How::Mapping, Some(*pid));
        }
        let mut seen = BTreeSet::new();
        for thread in threads {
            let (task, pid) = (thread.raw.task, Some(thread.pid()));
            // The threads of a process share these directories, unless one has called `unshare`.
            if let Some(fs) =
                memory.pointer(task, ProbeField::TaskFs).filter(|fs| seen.insert((thread.pid(), *fs)))
            {
                let at = |member| Location::at(memory, memory.field(fs, member)?);
                check(at(ProbeField::FsCwd), How::WorkingDirectory, pid);
                check(at(ProbeField::FsRoot), How::RootDirectory, pid);
                let program = memory
                    .pointer(task, ProbeField::TaskMm)
                    .and_then(|mm| memory.pointer(mm, AgentField::MmProgram));
                check(program.and_then(of_file), How::Executable, pid);
            }
            if let Some(sleeping) =
                thread.is_in_filesystem().then(|| Sleeping::read(memory, thread, self.registers)).flatten()
            {
                check(
                    sleeping
                        .locations()
                        .find(|location| location.superblock(memory) == Some(superblock.address)),
                    How::CallInProgress,
                    pid,
                );
            }
        }
        backing_files.iter().for_each(|(how, file)| check(of_file(*file), how.clone(), None));
        holds
    }

    /// Lists the processes that have opened one of these devices exclusively.
    pub fn claimants(&self, devices: &[Device]) -> BTreeSet<u32> {
        let memory = self.memory;
        let inodes = self.superblocks.block_devices(memory).filter(|(device, _)| devices.contains(device));
        // An exclusive open names the open file as the device's holder.
        let holders: Vec<_> = inodes
            .filter_map(|(_, inode)| {
                memory.pointer(memory.container(inode, AgentField::BlockInode)?, AgentField::BlockInodeHolder)
            })
            .collect();
        self.references
            .descriptors
            .iter()
            .filter(|each| holders.contains(&each.file))
            .map(|each| each.pid)
            .collect()
    }

    /// Lists the processes that have one of these mount namespaces open, as through `/proc/PID/ns/mnt`.
    pub fn namespace_holders(&self, namespaces: &[u32]) -> BTreeSet<u32> {
        let memory = self.memory;
        let is_one = |descriptor: &&Descriptor| {
            let namespace = || {
                let inode = memory.pointer(descriptor.file, ProbeField::FileInode)?;
                let superblock = self.superblocks.at(memory.pointer(inode, AgentField::InodeSuper)?)?;
                memory.read::<u32>(inode, ProbeField::InodeNumber).filter(|_| superblock.fstype == *"nsfs")
            };
            descriptor.mode & libc::S_IFMT == libc::S_IFREG
                && namespace().is_some_and(|found| namespaces.contains(&found))
        };
        self.references.descriptors.iter().filter(is_one).map(|descriptor| descriptor.pid).collect()
    }

    fn unix_socket(&self, descriptor: &Descriptor) -> Option<u64> {
        let socket = (descriptor.mode & libc::S_IFMT == libc::S_IFSOCK && descriptor.private != 0)
            .then(|| self.memory.pointer(descriptor.private, AgentField::SocketState))??;
        (self.memory.read(socket, AgentField::SocketFamily) == Some(libc::AF_UNIX as u16)).then_some(socket)
    }

    /// Lists the files that were sent to a socket and not yet received.
    fn files_in_flight(&self, socket: u64) -> Vec<u64> {
        let memory = self.memory;
        let of_message = |message| {
            let list = memory
                .pointer(memory.field(message, AgentField::MessageControl)?, AgentField::UnixMessageFiles)?;
            memory.words(
                memory.field(list, AgentField::FileListFiles)?,
                memory.read::<u16>(list, AgentField::FileListCount)?.min(253).into(),
            )
        };
        let messages = memory
            .field(socket, AgentField::SocketQueue)
            .into_iter()
            .flat_map(|queue| memory.list(queue, MAX_QUEUED_MESSAGES));
        messages.filter_map(of_message).flatten().collect()
    }

    /// Lists the files that are registered with an io_uring.
    fn registered_files(&self, descriptor: &Descriptor) -> Option<Vec<u64>> {
        let memory = self.memory;
        let is_anonymous = descriptor.private != 0
            && matches!(descriptor.mode & libc::S_IFMT, 0 | libc::S_IFREG)
            && descriptor.is_unlinked != 0;
        let dentry = is_anonymous.then(|| Location::of_file(memory, descriptor.file))??.dentry;
        memory.string::<16>(dentry, ProbeField::DentryName).filter(|name| name == "[io_uring]")?;
        let count =
            memory.read::<u32>(descriptor.private, AgentField::RingFileCount)?.min(MAX_REGISTERED_FILES);
        let slots = memory
            .words(memory.pointer(descriptor.private, AgentField::RingFiles)?, count as usize)?
            .into_iter()
            .filter(|slot| *slot != 0);
        // Since Linux 6.13 a slot points to a node. The low bits of a file's address are flags.
        let file = |slot| {
            if memory.offset(AgentField::RingNodeFile).is_some() {
                memory.read(slot, AgentField::RingNodeFile)
            } else {
                Some(slot)
            }
        };
        Some(slots.filter_map(file).map(|file: u64| file & !7).collect())
    }
}
