//! The state of a FUSE connection and who holds it, from the kernel's structures. It needs no probe's history.

use super::{members::AgentField, memory::Memory, superblocks::Superblock};
use crate::model::{Device, fuse::Opcode};

/// Far more than any queue or daemon has.
const MAX_QUEUE: usize = 100_000;
const MAX_CLONES: usize = 1024;
const PROCESSING_BUCKETS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct ChannelState {
    pub connected: bool,
    pub initialized: bool,
    /// Someone is waiting for requests, in `read` or `poll`.
    pub has_reader: bool,
}

/// A descriptor of `/dev/fuse` that belongs to a connection.
#[derive(Clone, Copy, Debug)]
pub struct FuseHolder {
    pub connection: Device,
    pub pid: u32,
    pub fd: u32,
}

fn channel(memory: &Memory, superblock: &Superblock) -> Option<u64> {
    let mount = memory.pointer(superblock.address, AgentField::SuperPrivate)?;
    let connection = memory.pointer(mount, AgentField::FuseMountConnection)?;
    // A submount shares the connection of another filesystem, which speaks for it.
    if memory.read(connection, AgentField::ConnectionDevice) != Some(superblock.device.0) {
        return None;
    }
    match memory.offset(AgentField::ConnectionChannel) {
        Some(_) => memory.pointer(connection, AgentField::ConnectionChannel),
        None => Some(connection),
    }
}

pub fn state(memory: &Memory, superblock: &Superblock) -> Option<ChannelState> {
    let channel = channel(memory, superblock)?;
    Some(ChannelState {
        connected: memory.read::<u32>(channel, AgentField::ChannelConnected)? != 0,
        initialized: memory.read::<u32>(channel, AgentField::ChannelInitialized)? != 0,
        has_reader: memory.list(memory.field(channel, AgentField::ChannelReaders)?, 1).next().is_some(),
    })
}

/// How many requests are unread, and how many are read and unanswered. Lock waits do not count.
pub fn queues(memory: &Memory, superblock: &Superblock) -> Option<(u32, u32)> {
    let channel = channel(memory, superblock)?;
    // A request starts with its link.
    let is_work = |request: &u64| {
        memory.read(*request, AgentField::RequestOpcode).is_some_and(|code| Opcode(code) != Opcode::SETLKW)
    };
    let count = |head| memory.list(head, MAX_QUEUE).filter(is_work).count() as u32;
    let mut unanswered = 0;
    for link in memory.list(memory.field(channel, AgentField::ChannelDevices)?, MAX_CLONES) {
        let buckets = memory
            .pointer(memory.container(link, AgentField::FuseDeviceLink)?, AgentField::FuseDeviceProcessing)?;
        let heads = memory.words(buckets, 2 * PROCESSING_BUCKETS)?;
        let heads = heads.chunks(2).zip((buckets..).step_by(16)).filter(|(links, head)| links[0] != *head);
        unanswered += heads.map(|(_, head)| count(head)).sum::<u32>();
    }
    Some((count(memory.field(channel, AgentField::ChannelUnread)?), unanswered))
}

/// The connection of a `struct fuse_dev`.
pub fn connection_of_device(memory: &Memory, device: u64) -> Option<Device> {
    let channel = memory.pointer(device, AgentField::FuseDeviceChannel)?;
    let connection = match memory.offset(AgentField::ChannelConnection) {
        Some(_) => memory.pointer(channel, AgentField::ChannelConnection)?,
        None => channel,
    };
    memory.read(connection, AgentField::ConnectionDevice).map(Device)
}
