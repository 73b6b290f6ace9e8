//! Reads a FUSE connection and its requests from the kernel's structures. This needs no data from the probes.

use super::members::{FuseField, NAME};
use crate::{
    kernel::{AgentField, Memory, Sleeping, Superblock},
    model::{Device, fuse::Opcode},
};

/// These limits are far above what any queue or daemon has.
pub const MAX_QUEUE: usize = 100_000;
const MAX_CLONES: usize = 1024;
const PROCESSING_BUCKETS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct ChannelState {
    pub connected: bool,
    pub initialized: bool,
    /// A thread is waiting for requests, in `read` or `poll`.
    pub has_reader: bool,
}

fn channel(memory: &Memory, superblock: &Superblock) -> Option<u64> {
    let mount = superblock.is_of(NAME).then(|| superblock.private(memory))??;
    let connection = memory.pointer(mount, FuseField::FuseMountConnection)?;
    // A submount shares the connection of another filesystem, and only that filesystem reports it.
    if memory.read(connection, FuseField::ConnectionDevice) != Some(superblock.device.0) {
        return None;
    }
    match memory.offset(FuseField::ConnectionChannel) {
        Some(_) => memory.pointer(connection, FuseField::ConnectionChannel),
        None => Some(connection),
    }
}

pub fn state(memory: &Memory, superblock: &Superblock) -> Option<ChannelState> {
    let channel = channel(memory, superblock)?;
    Some(ChannelState {
        connected: memory.read::<u32>(channel, FuseField::ChannelConnected)? != 0,
        initialized: memory.read::<u32>(channel, FuseField::ChannelInitialized)? != 0,
        has_reader: memory.list(memory.field(channel, FuseField::ChannelReaders)?, 1).next().is_some(),
    })
}

/// Counts the unread requests, and those that are read but unanswered. Lock waits do not count.
pub fn queues(memory: &Memory, superblock: &Superblock) -> Option<(u32, u32)> {
    let channel = channel(memory, superblock)?;
    // A request starts with its link.
    let is_work = |request: &u64| {
        memory.read(*request, FuseField::RequestOpcode).is_some_and(|code| Opcode(code) != Opcode::SETLKW)
    };
    let count = |head| memory.list(head, MAX_QUEUE).filter(is_work).count() as u32;
    let mut unanswered = 0;
    for link in memory.list(memory.field(channel, FuseField::ChannelDevices)?, MAX_CLONES) {
        let buckets = memory
            .pointer(memory.container(link, FuseField::FuseDeviceLink)?, FuseField::FuseDeviceProcessing)?;
        let heads = memory.words(buckets, 2 * PROCESSING_BUCKETS)?;
        let heads = heads.chunks(2).zip((buckets..).step_by(16)).filter(|(links, head)| links[0] != *head);
        unanswered += heads.map(|(_, head)| count(head)).sum::<u32>();
    }
    Some((count(memory.field(channel, FuseField::ChannelUnread)?), unanswered))
}

/// Gives the connection of a `struct fuse_dev`.
pub fn connection_of_device(memory: &Memory, device: u64) -> Option<Device> {
    let channel = memory.pointer(device, FuseField::FuseDeviceChannel)?;
    let connection = match memory.offset(FuseField::ChannelConnection) {
        Some(_) => memory.pointer(channel, FuseField::ChannelConnection)?,
        None => channel,
    };
    memory.read(connection, FuseField::ConnectionDevice).map(Device)
}

/// A thread waits for the answer to this request.
pub struct Awaited {
    pub request: u64,
    pub unique: u64,
    pub connection: Device,
    pub opcode: Opcode,
}

pub fn awaited_request(sleeping: &Sleeping) -> Option<Awaited> {
    let memory = sleeping.memory;
    sleeping.wait_entries().find_map(|entry| {
        // A request has one waiter, whose neighbour is therefore the queue's head.
        let request = memory.container(
            sleeping.word(memory.field(entry, AgentField::WaiterLink)?)?,
            FuseField::RequestWaiters,
        )?;
        let connection = connection_of_request(memory, request)?;
        Some(Awaited {
            request,
            unique: memory.read(request, FuseField::RequestUnique)?,
            connection: Device(memory.read(connection, FuseField::ConnectionDevice)?),
            opcode: Opcode(memory.read(request, FuseField::RequestOpcode)?),
        })
    })
}

/// The same frames can show a wait for INIT or for room in the queue, where there is no request yet.
/// So this checks that the request's owner, a channel or a mount, has a pointer back to it.
fn connection_of_request(memory: &Memory, request: u64) -> Option<u64> {
    let owner = memory.pointer(request, FuseField::RequestOwner)?;
    let connection = memory.pointer(owner, FuseField::OwnerConnection)?;
    let mount =
        || memory.pointer(memory.pointer(owner, FuseField::FuseMountSuper)?, AgentField::SuperPrivate);
    (memory.pointer(connection, FuseField::ConnectionChannel).or_else(mount)? == owner).then_some(connection)
}
