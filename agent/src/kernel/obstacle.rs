//! Finds what one sleeping thread waits for, from its kernel stack and the structures that this points to.
//!
//! Exact sources come first: the wait entry, the path lookup, the descriptor. Only then is the stack scanned,
//! and since stacks hold stale pointers, an answer must fit the filesystem that the frames name.

use super::{
    frames::{Primitive, Reading},
    fuse_state,
    members::AgentField,
    memory::{Memory, is_pointer},
    paths::Location,
    process,
    rpc::{self, Transport},
    superblocks::{Superblock, Superblocks},
    threads::Thread,
};
use crate::model::{Device, Moment, Resource, fuse::Opcode};
use mountwatch_ebpf::layout::ProbeField;

/// Enough for the deepest filesystem call.
const STACK_WORDS: u64 = 512;
/// A wait entry or a lock is in the innermost frames.
const NEAR_WORDS: usize = 96;
const MAX_STACK_BYTES: u64 = 64 << 10;
/// A lock with this many waiters is taken on trust, or thousands of them would each walk past all the others.
const LONG_QUEUE: usize = 8;

/// Syscalls whose first argument is the descriptor that they work on.
const ON_DESCRIPTOR: &str = "read write pread64 pwrite64 readv writev preadv pwritev preadv2 pwritev2 fsync fdatasync syncfs \
    sync_file_range fstat fstatfs ftruncate fallocate getdents getdents64 lseek ioctl fchmod fchown fgetxattr fsetxattr \
    flistxattr fremovexattr fadvise64 readahead sendfile splice copy_file_range";

pub struct FuseWait {
    pub request: u64,
    pub unique: u64,
    pub connection: Device,
    pub opcode: Opcode,
}

pub struct RpcWait {
    pub started: Moment,
    pub client: u64,
    pub transport: Transport,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LockAddress {
    pub address: u64,
    pub is_mutex: bool,
}

/// The live part of a sleeping thread's kernel stack.
pub struct Sleeping<'a> {
    memory: &'a Memory,
    thread: &'a Thread,
    words: Vec<u64>,
}

impl<'a> Sleeping<'a> {
    /// `registers` is the offset at which the stack ends, or 0 if unknown.
    pub fn read(memory: &'a Memory, thread: &'a Thread, registers: u32) -> Option<Self> {
        let end = thread.raw.stack.checked_add(if registers == 0 { 16 << 10 } else { registers.into() })?;
        let count = (end.checked_sub(thread.raw.stack_pointer)? / 8).min(STACK_WORDS);
        Some(Self { memory, thread, words: memory.words(thread.raw.stack_pointer, count as usize)? })
    }

    fn word(&self, address: u64) -> Option<u64> {
        self.words.get((address.checked_sub(self.thread.raw.stack_pointer)? / 8) as usize).copied()
    }

    /// Kernel pointers on the stack that lead out of it, innermost first.
    fn pointers(&self) -> impl Iterator<Item = u64> {
        self.words
            .iter()
            .copied()
            .filter(|word| is_pointer(*word) && word.wrapping_sub(self.thread.raw.stack) >= MAX_STACK_BYTES)
    }

    /// The places near the top of the stack that point to the thread itself, as its entry in any queue does.
    fn own_slots(&self) -> impl Iterator<Item = u64> {
        let slots = self.words.iter().take(NEAR_WORDS).zip((self.thread.raw.stack_pointer..).step_by(8));
        slots.filter(|(word, _)| **word == self.thread.raw.task).map(|(_, slot)| slot)
    }

    /// The `struct wait_queue_entry`s on the stack that are this thread's and are in a queue.
    fn wait_entries(&self) -> impl Iterator<Item = u64> {
        self.own_slots().filter_map(|slot| self.memory.container(slot, AgentField::WaiterTask)).filter(
            |entry| {
                let link = self.memory.field(*entry, AgentField::WaiterLink);
                let next = link
                    .and_then(|link| self.word(link))
                    .filter(|next| is_pointer(*next) && Some(*next) != link);
                next.is_some_and(|next| self.memory.at(next + 8) == link)
            },
        )
    }

    pub fn fuse_request(&self) -> Option<FuseWait> {
        let memory = self.memory;
        self.wait_entries().find_map(|entry| {
            // A request has one waiter, whose neighbour is therefore the queue's head.
            let request = memory.container(
                self.word(memory.field(entry, AgentField::WaiterLink)?)?,
                AgentField::RequestWaiters,
            )?;
            let connection = self.connection_of_request(request)?;
            Some(FuseWait {
                request,
                unique: memory.read(request, AgentField::RequestUnique)?,
                connection: Device(memory.read(connection, AgentField::ConnectionDevice)?),
                opcode: Opcode(memory.read(request, AgentField::RequestOpcode)?),
            })
        })
    }

    /// The same frames can show a wait for INIT or for room in the queue, where there is no request yet.
    /// So the request's owner, a channel or a mount, must be pointed back to.
    fn connection_of_request(&self, request: u64) -> Option<u64> {
        let memory = self.memory;
        let owner = memory.pointer(request, AgentField::RequestOwner)?;
        let connection = memory.pointer(owner, AgentField::OwnerConnection)?;
        let mount =
            || memory.pointer(memory.pointer(owner, AgentField::FuseMountSuper)?, AgentField::SuperPrivate);
        (memory.pointer(connection, AgentField::ConnectionChannel).or_else(mount)? == owner)
            .then_some(connection)
    }

    pub fn rpc_task(&self) -> Option<RpcWait> {
        let memory = self.memory;
        self.wait_entries().find_map(|entry| {
            let bit = self.word(
                memory.field(memory.container(entry, AgentField::BitWaiter)?, AgentField::BitWaiterWord)?,
            )?;
            let task = memory.container(bit, AgentField::RpcRunState)?;
            let client = memory.pointer(task, AgentField::RpcClient)?;
            let transport = memory
                .pointer(task, AgentField::RpcTransport)
                .map(Transport)
                .or_else(|| Transport::of_client(memory, client))?;
            Some(RpcWait { started: Moment(memory.read(task, AgentField::RpcStarted)?), client, transport })
        })
    }

    /// The semaphore or mutex that it is queued on. Their own functions are left out of stack traces.
    pub fn lock(&self) -> Option<LockAddress> {
        let memory = self.memory;
        let is_queued = |waiter: &u64| {
            self.word(*waiter).is_some_and(|next| is_pointer(next) && memory.at(next + 8) == Some(*waiter))
        };
        // Both kinds of waiter are a link followed by the task.
        let own = self
            .own_slots()
            .filter_map(|slot| memory.container(slot, AgentField::LockWaiterTask))
            .find(is_queued)?;
        let is_waiter = |waiter: u64| {
            let stack = memory
                .pointer(waiter, AgentField::LockWaiterTask)
                .and_then(|task| memory.pointer(task, ProbeField::TaskStack));
            stack.is_some_and(|stack| waiter.wrapping_sub(stack) < MAX_STACK_BYTES)
        };
        let leads_to_own = |queue: &u64| {
            let Some(first) = memory.pointer_at(*queue).filter(|first| is_waiter(*first)) else {
                return false;
            };
            let others: Vec<_> = memory.list(first, LONG_QUEUE).collect();
            first == own || others.contains(&own) || others.len() == LONG_QUEUE
        };
        let queues = |lock| {
            [memory.field(lock, AgentField::SemaphoreWaiters), memory.field(lock, AgentField::MutexWaiters)]
        };
        let queue = self.pointers().take(NEAR_WORDS / 2).flat_map(queues).flatten().find(leads_to_own)?;
        // A semaphore starts with a small count that has the flag for waiters set.
        let is_count = |semaphore: &u64| {
            memory.at::<u64>(*semaphore).is_some_and(|count| count & 2 != 0 && count >> 32 == 0)
        };
        match memory.container(queue, AgentField::SemaphoreWaiters).filter(is_count) {
            Some(address) => Some(LockAddress { address, is_mutex: false }),
            None => Some(LockAddress {
                address: memory.container(queue, AgentField::MutexWaiters)?,
                is_mutex: true,
            }),
        }
    }

    /// Whether the kernel counts its sleep as a wait for I/O.
    pub fn is_in_io(&self) -> bool {
        let bit = self.memory.offset(AgentField::TaskInIo);
        bit.and_then(|bit| Some(self.memory.at::<u8>(self.thread.raw.task + bit / 8)? >> (bit % 8) & 1))
            == Some(1)
    }

    /// The overlay through which it reached the filesystem that it waits on.
    pub fn overlay(&self, superblocks: &Superblocks) -> Option<Device> {
        let behind =
            self.locations().filter_map(|location| superblocks.at(location.superblock(self.memory)?));
        let mut candidates =
            behind.chain(self.pointers().filter_map(|word| self.superblock_behind(word, superblocks)));
        candidates.find(|superblock| superblock.fstype == *"overlay").map(|superblock| superblock.device)
    }

    pub fn resource(&self, reading: Reading, superblocks: &Superblocks) -> Option<Resource> {
        let memory = self.memory;
        let fits = |superblock: &&Superblock| reading.allows(superblock.fstype.as_str());
        let filesystem = |superblock: &Superblock| Resource::Filesystem(superblock.device);
        let pointed_into =
            || self.pointers().filter_map(|word| superblocks.around(memory, word)).filter(fits);
        let exact = match reading.primitive {
            Primitive::Page => self.page_inode().and_then(|inode| self.resource_of_inode(inode, superblocks)),
            Primitive::FreezeGate => {
                return pointed_into().find(|superblock| superblock.freeze(memory).is_some()).map(filesystem);
            }
            _ => None,
        };
        let of_location =
            |location: Location| superblocks.at(location.superblock(memory)?).filter(fits).map(filesystem);
        let whole = || {
            pointed_into().find(|superblock| {
                superblock.device.is_block() || superblock.is_fuse() || !reading.fstypes.is_empty()
            })
        };
        exact
            .or_else(|| reading.whole_filesystem.then(whole)?.map(filesystem))
            .or_else(|| self.descriptor().and_then(|file| self.device_behind(file)))
            .or_else(|| self.locations().find_map(of_location))
            .or_else(|| {
                self.pointers()
                    .filter_map(|word| self.superblock_behind(word, superblocks))
                    .find(fits)
                    .map(filesystem)
            })
    }

    /// The files that the thread may be working on, the surest first.
    pub fn locations(&self) -> impl Iterator<Item = Location> {
        let memory = self.memory;
        let lookup = self
            .lookup()
            .and_then(|lookup| Location::at(memory, memory.field(lookup, AgentField::LookupPath)?));
        let descriptor = std::iter::once_with(|| Location::of_file(memory, self.descriptor()?)).flatten();
        let pairs = self.words.windows(2).filter(|pair| is_pointer(pair[0]) && is_pointer(pair[1]));
        let files = self.pointers().filter_map(|word| {
            let location = Location::of_file(memory, word)?;
            (memory.pointer(word, ProbeField::FileInode)?
                == memory.pointer(location.dentry, AgentField::DentryInode)?)
            .then_some(location)
        });
        lookup
            .into_iter()
            .chain(descriptor)
            .chain(pairs.filter_map(|pair| Location::new(memory, pair[0], pair[1])))
            .chain(files)
    }

    /// The `struct nameidata` of a path lookup in progress.
    pub fn lookup(&self) -> Option<u64> {
        self.memory.pointer(self.thread.raw.task, AgentField::TaskLookup)
    }

    fn descriptor(&self) -> Option<u64> {
        let syscall = self.thread.syscall()?;
        ON_DESCRIPTOR.split(' ').find(|known| *known == syscall)?;
        process::file(self.memory, self.thread.raw.task, self.thread.raw.first_argument as u32)
    }

    /// A device file stands for its device, and not for the filesystem that its node is on.
    fn device_behind(&self, file: u64) -> Option<Resource> {
        let inode = self.memory.pointer(file, ProbeField::FileInode)?;
        match u32::from(self.memory.read::<u16>(inode, ProbeField::InodeMode)?) & libc::S_IFMT {
            libc::S_IFBLK => {
                self.memory.read(inode, ProbeField::InodeDevice).map(Device).map(Resource::BlockDevice)
            }
            libc::S_IFCHR if self.thread.stack.has(&["fuse_dev_"]) => fuse_state::connection_of_device(
                self.memory,
                self.memory.pointer(file, ProbeField::FilePrivate)?,
            )
            .map(Resource::Filesystem),
            _ => None,
        }
    }

    fn page_inode(&self) -> Option<u64> {
        let memory = self.memory;
        self.wait_entries().find_map(|entry| {
            let page = self.word(
                memory.field(memory.container(entry, AgentField::PageWaiter)?, AgentField::PageWaiterPage)?,
            )?;
            memory.pointer(memory.pointer(page, AgentField::PageMapping)?, AgentField::MappingInode)
        })
    }

    fn resource_of_inode(&self, inode: u64, superblocks: &Superblocks) -> Option<Resource> {
        let superblock = superblocks.at(self.memory.pointer(inode, AgentField::InodeSuper)?)?;
        if superblock.fstype != *"bdev" {
            return Some(Resource::Filesystem(superblock.device));
        }
        let device = Device(self.memory.read(inode, ProbeField::InodeDevice)?);
        Some(if superblocks.get(device).is_some() {
            Resource::Filesystem(device)
        } else {
            Resource::BlockDevice(device)
        })
    }

    /// The superblock that a word is, or whose inode or FUSE mount it is.
    fn superblock_behind<'s>(&self, word: u64, superblocks: &'s Superblocks) -> Option<&'s Superblock> {
        let memory = self.memory;
        let of_inode = || {
            let superblock = superblocks.at(memory.pointer(word, AgentField::InodeSuper)?)?;
            (memory.pointer(memory.pointer(word, AgentField::InodeMapping)?, AgentField::MappingInode)?
                == word)
                .then_some(superblock)
        };
        let of_fuse_mount = || {
            let superblock = superblocks.at(memory.pointer(word, AgentField::FuseMountSuper)?)?;
            (memory.pointer(superblock.address, AgentField::SuperPrivate)? == word).then_some(superblock)
        };
        superblocks.at(word).or_else(of_inode).or_else(of_fuse_mount)
    }
}

/// The NFS filesystem that makes its calls through `client`.
pub fn filesystem_of_client(memory: &Memory, superblocks: &Superblocks, client: u64) -> Option<Resource> {
    superblocks
        .all()
        .find(|superblock| rpc::client(memory, superblock) == Some(client))
        .map(|found| Resource::Filesystem(found.device))
}
