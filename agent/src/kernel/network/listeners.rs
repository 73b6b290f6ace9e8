//! Lists who listens on TCP ports, to find the process behind an address on loopback.

use crate::kernel::{csi::Listeners, members::AgentField, process};
use anyhow::Result;
use mountwatch_ebpf::{layout::ProbeField, records};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

#[derive(Clone, Copy)]
pub struct PortListener {
    pub pid: u32,
    net_ns: u32,
    port: u16,
    /// This is unspecified for a socket that listens on every address.
    address: Ipv4Addr,
}

impl PortListener {
    pub fn serves(&self, net_ns: u32, peer: SocketAddr) -> bool {
        (self.net_ns, self.port) == (net_ns, peer.port())
            && (self.address.is_unspecified() || peer.is_ipv6() || peer.ip() == IpAddr::V4(self.address))
    }
}

impl Listeners {
    /// This can block.
    pub fn of_ports(&self) -> Result<Vec<PortListener>> {
        let memory = &self.memory;
        let describe = |records::Listener { socket, pid, .. }| {
            let network = memory.pointer(socket, AgentField::SocketNetwork)?;
            process::is_tcp(memory, socket).then_some(PortListener {
                pid,
                net_ns: memory.read(network, ProbeField::NetNamespaceInode)?,
                port: memory.read(socket, AgentField::SocketLocalPort)?,
                address: memory.read::<[u8; 4]>(socket, AgentField::SocketLocalAddress)?.into(),
            })
        };
        Ok(self.of_families(|family| family != libc::AF_UNIX as u32)?.filter_map(describe).collect())
    }
}
