//! Checks whether a connection to a driver is still open. A close sends no bytes, so the probes do not see it.

use crate::kernel::{loaded::take_map, members::AgentField, memory::Memory};
use anyhow::Result;
use aya::{
    Ebpf,
    maps::{Array, HashMap, MapData},
};
use mountwatch_ebpf::{
    layout::ProbeField,
    records::Dial,
    tables::{CsiEnd, CsiSettings},
};

/// This identifies the sockets of a connection.
#[derive(Clone, Copy, Default)]
pub struct Ticket {
    caller: u64,
    driver: u64,
    inode: u64,
}

impl From<&Dial> for Ticket {
    fn from(dial: &Dial) -> Self {
        Self { caller: dial.caller_socket, driver: dial.driver_socket, inode: dial.inode }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum SocketState {
    /// `has_unread` says whether bytes wait for the caller to read them.
    Open {
        has_unread: bool,
    },
    Closed,
    /// The probes have dropped a record of the connection, and have counted that.
    Lost,
    /// The probes' table had no room for the connection.
    Evicted,
}

pub struct Sockets {
    memory: Memory,
    ends: HashMap<MapData, u64, CsiEnd>,
    lost: HashMap<MapData, u64, u8>,
    settings: (Array<MapData, CsiSettings>, CsiSettings),
}

impl Sockets {
    pub fn new(ebpf: &mut Ebpf, memory: Memory, settings: CsiSettings) -> Result<Self> {
        let settings = (take_map(ebpf, "CSI_SETTINGS")?, settings);
        Ok(Self { memory, ends: take_map(ebpf, "CSI_ENDS")?, lost: take_map(ebpf, "CSI_LOST")?, settings })
    }

    pub fn set_kubelet(&mut self, pid: u32) {
        let (map, settings) = &mut self.settings;
        if std::mem::replace(&mut settings.kubelet, pid.into()) != u64::from(pid)
            && let Err(error) = map.set(0, *settings, 0)
        {
            log::warn!("cannot tell the probes which process is kubelet: {error}");
        }
    }

    pub fn state(&self, connection: u64, ticket: &Ticket) -> SocketState {
        let memory = &self.memory;
        // A freed socket's memory may hold another socket, which has another inode.
        let inode = || {
            let file = memory
                .pointer(memory.pointer(ticket.caller, AgentField::SockOwner)?, AgentField::SocketFile)?;
            memory.read(memory.pointer(file, ProbeField::FileInode)?, ProbeField::InodeNumber)
        };
        let is_open = || inode() == Some(ticket.inode);
        let is_marked = |sender| self.ends.get(&sender, 0).is_ok_and(|end| end.connection == connection);
        match () {
            // A record can be dropped until the socket has closed, so this is checked in that order.
            () if !is_open() => {
                self.lost.get(&connection, 0).map_or(SocketState::Closed, |_| SocketState::Lost)
            }
            () if self.lost.get(&connection, 0).is_ok() => SocketState::Lost,
            () if !(is_marked(ticket.caller) && is_marked(ticket.driver)) && is_open() => {
                SocketState::Evicted
            }
            () => SocketState::Open {
                has_unread: memory
                    .read::<u32>(ticket.caller, AgentField::SocketQueueLength)
                    .is_some_and(|count| count > 0),
            },
        }
    }
}
