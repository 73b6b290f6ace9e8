//! Questions about FUSE connections: their requests, their queues, and who has them open.

use super::Inspector;
use crate::{
    kernel::{
        Answer, Superblock, fuse_state,
        fuse_state::{ChannelState, FuseHolder},
        fuse_tables::Replies,
    },
    model::{
        AttachMethod, Device,
        fuse::{Opcode, Request, Traffic},
    },
    util::now,
};
use mountwatch_ebpf::records::Descriptor;
use std::collections::BTreeMap;

impl Inspector {
    pub fn fuse_requests(&mut self) -> Vec<Request> {
        self.tables.in_flight(&self.memory, now())
    }

    pub fn fuse_replies(&self, connection: Device) -> Replies {
        self.tables.replies(connection)
    }

    pub fn sees_fuse_replies(&self) -> bool {
        matches!(self.status.probes.fuse, AttachMethod::Tracepoint | AttachMethod::Kprobe)
    }

    /// The latest answer to each kind of request.
    pub fn fuse_answers(&self, connection: Device) -> Vec<(Opcode, Answer)> {
        self.tables.latest_answers(connection)
    }

    /// By daemon: how many requests it has answered, and their size with the replies.
    pub fn fuse_served(&self) -> BTreeMap<u32, (u64, u64)> {
        self.tables.served()
    }

    pub fn fuse_state(&self, superblock: &Superblock) -> Option<ChannelState> {
        fuse_state::state(&self.memory, superblock).filter(|_| superblock.is_fuse())
    }

    /// Requests that are unread, and those that are read and unanswered.
    pub fn fuse_queues(&self, superblock: &Superblock) -> Option<(u32, u32)> {
        fuse_state::queues(&self.memory, superblock)
    }

    pub fn fuse_traffic(&mut self, connections: impl Iterator<Item = Device>) -> Vec<Traffic> {
        let requests = self.fuse_requests();
        self.tables.traffic(connections, &requests, now())
    }

    pub fn fuse_holders(&self, descriptors: &[Descriptor]) -> Vec<FuseHolder> {
        let holder = |descriptor: &Descriptor| {
            let connection = fuse_state::connection_of_device(&self.memory, descriptor.private)?;
            (descriptor.pid != 0).then_some(FuseHolder { connection, pid: descriptor.pid, fd: descriptor.fd })
        };
        descriptors.iter().filter_map(holder).collect()
    }

    /// Frees what the probes hold for FUSE connections that were gone at the last listing.
    pub fn forget_closed_connections(&mut self) {
        let superblocks = &self.superblocks;
        if superblocks.all().next().is_some() {
            self.tables.forget_closed(superblocks.listed, |device| {
                superblocks.get(device).is_some_and(Superblock::is_fuse)
            });
        }
    }
}
