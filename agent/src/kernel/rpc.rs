//! The RPC transports behind NFS mounts and calls.

use super::{members::AgentField, memory::Memory, superblocks::Superblock};
use crate::model::{Endpoint, Text, snapshot::RpcKind};
use mountwatch_ebpf::layout::ProbeField;

const XPRT_CONNECTED: u64 = 1 << 1;

/// More than any version of NFS has.
const MAX_PROCEDURES: u32 = 128;

/// A `struct rpc_xprt`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transport(pub u64);

/// The `struct rpc_clnt` of an NFS filesystem.
pub fn client(memory: &Memory, superblock: &Superblock) -> Option<u64> {
    memory.pointer(
        memory.pointer(superblock.address, AgentField::SuperPrivate).filter(|_| superblock.is_nfs())?,
        AgentField::NfsServerClient,
    )
}

/// How many of a client's calls have succeeded. Each filesystem has a client of its own, even on a shared transport.
pub fn successes(memory: &Memory, client: u64, kind: RpcKind) -> Option<u64> {
    let count = memory.read::<u32>(client, AgentField::ClientProcedures)?.min(MAX_PROCEDURES) as usize;
    let length = |member| Some(memory.offset(member)? as usize / 8);
    let (size, calls, errors) = (
        length(AgentField::StatisticsSize)?,
        length(AgentField::StatisticsCalls)?,
        length(AgentField::StatisticsErrors)?,
    );
    let statistics = memory.words(memory.pointer(client, AgentField::ClientStatistics)?, count * size)?;
    // These are READ, and WRITE with COMMIT. Before version 4 the index is the number in the protocol.
    let (reads, writes): (_, &[usize]) = match memory.read::<u32>(client, AgentField::ClientVersion)? {
        2 => (6, &[8]),
        3 => (6, &[7, 21]),
        _ => (1, &[2, 3]),
    };
    let is_wanted = |index: &usize| match kind {
        RpcKind::Any => true,
        RpcKind::Read => *index == reads,
        RpcKind::Write => writes.contains(index),
    };
    let succeeded = |index: usize| {
        Some(statistics.get(index * size + calls)?.saturating_sub(*statistics.get(index * size + errors)?))
    };
    (0..count).filter(is_wanted).try_fold(0_u64, |sum, index| Some(sum.wrapping_add(succeeded(index)?)))
}

impl Transport {
    pub fn of_client(memory: &Memory, client: u64) -> Option<Self> {
        memory.pointer(client, AgentField::ClientTransport).map(Self)
    }

    pub fn endpoint(self, memory: &Memory) -> Option<Endpoint> {
        Some(Endpoint {
            address: memory.string::<64>(self.0, AgentField::TransportAddress)?,
            // The next of its display strings.
            port: memory.string::<8>(self.0 + 8, AgentField::TransportAddress).unwrap_or_default(),
            net_ns: memory
                .read(memory.pointer(self.0, AgentField::TransportNet)?, ProbeField::NetNamespaceInode)?,
        })
    }

    /// `tcp`, `udp` or `rdma`, which is the third of its display strings.
    pub fn protocol(self, memory: &Memory) -> Option<Text> {
        memory.string::<8>(self.0 + 16, AgentField::TransportAddress)
    }

    /// Whether it is connected, and how many replies it has had.
    pub fn state(self, memory: &Memory) -> Option<(bool, u64)> {
        Some((
            memory.read::<u64>(self.0, AgentField::TransportState)? & XPRT_CONNECTED != 0,
            memory.read(self.0, AgentField::TransportReplies)?,
        ))
    }
}
