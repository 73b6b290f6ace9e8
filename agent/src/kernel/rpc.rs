//! The RPC transports behind NFS mounts and calls.

use super::{members::Deep, memory::Memory, superblocks::Superblock};
use crate::model::Endpoint;
use mountwatch_ebpf::layout::Core;

const XPRT_CONNECTED: u64 = 1 << 1;

/// A `struct rpc_xprt`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transport(pub u64);

/// The `struct rpc_clnt` of an NFS filesystem.
pub fn client(memory: &Memory, superblock: &Superblock) -> Option<u64> {
    memory.pointer(
        memory.pointer(superblock.address, Deep::SuperPrivate).filter(|_| superblock.is_nfs())?,
        Deep::NfsServerClient,
    )
}

impl Transport {
    pub fn of_client(memory: &Memory, client: u64) -> Option<Self> {
        memory.pointer(client, Deep::ClientTransport).map(Self)
    }

    pub fn endpoint(self, memory: &Memory) -> Option<Endpoint> {
        Some(Endpoint {
            address: memory.string::<64>(self.0, Deep::TransportAddress)?,
            // The next of its display strings.
            port: memory.string::<8>(self.0 + 8, Deep::TransportAddress).unwrap_or_default(),
            net_ns: memory.read(memory.pointer(self.0, Deep::TransportNet)?, Core::NetNamespaceInode)?,
        })
    }

    /// Whether it is connected, and how many replies it has had.
    pub fn state(self, memory: &Memory) -> Option<(bool, u64)> {
        Some((
            memory.read::<u64>(self.0, Deep::TransportState)? & XPRT_CONNECTED != 0,
            memory.read(self.0, Deep::TransportReplies)?,
        ))
    }
}
