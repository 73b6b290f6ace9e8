//! Questions about NFS: its servers, and the mounts that they no longer know.

use super::Inspector;
use crate::{
    kernel::{
        Superblock, Thread,
        rpc::{self, Transport},
    },
    model::{Endpoint, Moment, Text, snapshot::RpcKind},
};
use std::hash::BuildHasher;

/// One transport to an NFS server.
pub struct ServerState {
    pub transport: u64,
    pub endpoint: Endpoint,
    pub protocol: Option<Text>,
    pub connected: bool,
    pub replies: u64,
}

impl Inspector {
    /// The IDs of an NFS filesystem's stale mounts, and since when each is.
    pub fn stale_mounts(&self, superblock: &Superblock) -> Vec<(u32, Moment)> {
        self.stale_roots.of_filesystem(&self.memory, superblock)
    }

    pub fn server_of_filesystem(&self, superblock: &Superblock) -> Option<ServerState> {
        self.server(Transport::of_client(&self.memory, rpc::client(&self.memory, superblock)?)?)
    }

    /// How many calls of an NFS filesystem have succeeded.
    pub fn rpc_successes(&self, superblock: &Superblock, kind: RpcKind) -> Option<u64> {
        rpc::successes(&self.memory, rpc::client(&self.memory, superblock)?, kind)
    }

    /// The server of the call that a thread waits for.
    pub fn server_of_thread(&self, thread: &Thread) -> Option<ServerState> {
        self.server(self.sleepers.get(thread.tid())?.transport?)
    }

    fn server(&self, transport: Transport) -> Option<ServerState> {
        let (connected, replies) = transport.state(&self.memory)?;
        Some(ServerState {
            transport: self.disguise.hash_one(transport.0),
            endpoint: transport.endpoint(&self.memory)?,
            protocol: transport.protocol(&self.memory),
            connected,
            replies,
        })
    }
}
