//! Lists who listens on the node's unix sockets, with the names of each socket's file and directories.

use crate::{
    kernel::{descriptors::each, loaded::Loaded, members::AgentField, memory::Memory, process},
    model::Text,
};
use anyhow::Result;
use mountwatch_ebpf::{
    layout::{ProbeField, SocketField},
    records,
};
use std::{collections::BTreeMap, sync::Arc};

const MAX_LISTENERS: usize = 8192;

#[derive(Clone, Debug)]
pub struct Listener {
    pub pid: u32,
    pub cgroup: Text,
    /// These are the names of the file, its directory and that one's parent. They are the same in every mount
    /// namespace, unlike the path that was bound.
    pub names: [Text; 3],
    socket: u64,
}

#[derive(Clone)]
pub struct Listeners {
    pub(in crate::kernel) loaded: Arc<Loaded>,
    pub(in crate::kernel) memory: Arc<Memory>,
}

impl Listeners {
    /// Lists each listening socket of the wanted families once. This can block.
    pub(in crate::kernel) fn of_families(
        &self,
        is_wanted: impl Fn(u32) -> bool,
    ) -> Result<impl Iterator<Item = records::Listener>> {
        // Children can inherit a listener. The iterator goes by PID, so the first holder is most likely its owner.
        let mut found = BTreeMap::new();
        each(&self.loaded, "listeners", |listener: records::Listener| {
            if listener.pid != 0 && is_wanted(listener.family) && found.len() < MAX_LISTENERS {
                found.entry(listener.socket).or_insert(listener);
            }
        })?;
        Ok(found.into_values())
    }

    /// Lists the sockets whose file belongs to root and whose names are wanted. This can block.
    pub fn list(&self, is_wanted: impl Fn(&[Text; 3]) -> bool) -> Result<Vec<Listener>> {
        let describe = |found: records::Listener| {
            let names = self.names(found.socket).filter(&is_wanted)?;
            let cgroup = process::cgroup_path(&self.memory, found.cgroup);
            Some(Listener { pid: found.pid, cgroup, names, socket: found.socket })
        };
        Ok(self.of_families(|family| family == libc::AF_UNIX as u32)?.filter_map(describe).collect())
    }

    fn names(&self, socket: u64) -> Option<[Text; 3]> {
        let memory = &self.memory;
        let file = memory.pointer(memory.field(socket, AgentField::UnixPath)?, ProbeField::PathDentry)?;
        let owner =
            memory.read::<u32>(memory.pointer(file, AgentField::DentryInode)?, AgentField::InodeOwner);
        let directory = memory.pointer(file, ProbeField::DentryParent).filter(|_| owner == Some(0))?;
        let name = |dentry| memory.string::<256>(dentry, ProbeField::DentryName);
        Some([name(file)?, name(directory)?, name(memory.pointer(directory, ProbeField::DentryParent)?)?])
    }

    /// Counts the connections that have not been accepted. Returns `None` if the socket has been closed.
    pub fn backlog(&self, listener: &Listener) -> Option<u32> {
        const LISTENING: u8 = 10;
        let is_the_same = self.memory.read(listener.socket, SocketField::State) == Some(LISTENING)
            && self.names(listener.socket).as_ref() == Some(&listener.names);
        self.memory.read(listener.socket, AgentField::SocketQueueLength).filter(|_| is_the_same)
    }
}
