//! Reads the kernel's RPC clients, transports and tasks, which are behind NFS mounts and calls.

use crate::{
    backend::api::ServerState,
    kernel::{AgentField, Memory, Sleeping, Superblock},
    model::{Endpoint, Moment, snapshot::RpcKind},
};
use mountwatch_ebpf::layout::ProbeField;

pub const NAME: &str = "nfs";

mountwatch_ebpf::members! {
    NfsField {
        RpcRunState = "rpc_task.tk_runstate",
        RpcStarted = "rpc_task.tk_start",
        RpcClient = "rpc_task.tk_client",
        RpcTransport = "rpc_task.tk_xprt",
        ClientTransport = "rpc_clnt.cl_xprt",
        ClientVersion = "rpc_clnt.cl_vers",
        ClientProcedures = "rpc_clnt.cl_maxproc",
        ClientStatistics = "rpc_clnt.cl_metrics",
        StatisticsSize = "#rpc_iostats",
        StatisticsCalls = "rpc_iostats.om_ops",
        StatisticsErrors = "rpc_iostats.om_error_status",
        TransportAddress = "rpc_xprt.address_strings",
        TransportState = "rpc_xprt.state",
        TransportReplies = "rpc_xprt.stat.recvs",
        TransportNet = "rpc_xprt.xprt_net",
        NfsServerClient = "nfs_server.client",
    }
}

const XPRT_CONNECTED: u64 = 1 << 1;

/// No version of NFS has this many procedures.
const MAX_PROCEDURES: u32 = 128;

/// This is the address of a `struct rpc_xprt`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transport(pub u64);

/// Gives the `struct rpc_clnt` of an NFS filesystem.
pub fn client(memory: &Memory, superblock: &Superblock) -> Option<u64> {
    memory.pointer(superblock.is_of(NAME).then(|| superblock.private(memory))??, NfsField::NfsServerClient)
}

/// A thread waits for the reply to this call.
pub struct Call {
    pub started: Moment,
    pub client: u64,
    pub transport: Transport,
}

pub fn awaited_call(sleeping: &Sleeping) -> Option<Call> {
    let memory = sleeping.memory;
    sleeping.wait_entries().find_map(|entry| {
        let bit = sleeping.word(
            memory.field(memory.container(entry, AgentField::BitWaiter)?, AgentField::BitWaiterWord)?,
        )?;
        let task = memory.container(bit, NfsField::RpcRunState)?;
        let client = memory.pointer(task, NfsField::RpcClient)?;
        let transport = memory
            .pointer(task, NfsField::RpcTransport)
            .map(Transport)
            .or_else(|| Transport::of_client(memory, client))?;
        Some(Call { started: Moment(memory.read(task, NfsField::RpcStarted)?), client, transport })
    })
}

/// Counts a client's successful calls. Each filesystem has its own client, even on a shared transport.
pub fn successes(memory: &Memory, client: u64, kind: RpcKind) -> Option<u64> {
    let count = memory.read::<u32>(client, NfsField::ClientProcedures)?.min(MAX_PROCEDURES) as usize;
    let length = |member| Some(memory.offset(member)? as usize / 8);
    let (size, calls, errors) = (
        length(NfsField::StatisticsSize)?,
        length(NfsField::StatisticsCalls)?,
        length(NfsField::StatisticsErrors)?,
    );
    let statistics = memory.words(memory.pointer(client, NfsField::ClientStatistics)?, count * size)?;
    // These are READ, and WRITE with COMMIT. Before version 4 the index is the number in the protocol.
    let (reads, writes): (_, &[usize]) = match memory.read::<u32>(client, NfsField::ClientVersion)? {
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
        memory.pointer(client, NfsField::ClientTransport).map(Self)
    }

    pub fn endpoint(self, memory: &Memory) -> Option<Endpoint> {
        Some(Endpoint {
            address: memory.string::<64>(self.0, NfsField::TransportAddress)?,
            // The port is the transport's second display string.
            port: memory.string::<8>(self.0 + 8, NfsField::TransportAddress).unwrap_or_default(),
            net_ns: memory
                .read(memory.pointer(self.0, NfsField::TransportNet)?, ProbeField::NetNamespaceInode)?,
        })
    }

    pub fn server(self, memory: &Memory) -> Option<ServerState> {
        Some(ServerState {
            protocol: NAME,
            connection: self.0,
            endpoint: self.endpoint(memory)?,
            // The protocol is the third display string.
            transport: memory.string::<8>(self.0 + 16, NfsField::TransportAddress),
            connected: memory.read::<u64>(self.0, NfsField::TransportState)? & XPRT_CONNECTED != 0,
            replies: memory.read(self.0, NfsField::TransportReplies)?,
        })
    }
}
