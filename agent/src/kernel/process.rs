//! Reads facts about a process from its `task_struct`, because its files in `/proc` can hang during an exec.

use super::{members::AgentField, memory::Memory, threads::Thread};
use crate::model::Text;
use mountwatch_ebpf::layout::ProbeField;

const MAX_DEPTH: usize = 32;
/// The search for a daemon's sockets covers this many descriptors.
const MAX_DESCRIPTORS: u32 = 4096;
const MAX_PIDS: u64 = 4 << 20;

pub fn cgroup(memory: &Memory, thread: &Thread) -> Text {
    cgroup_path(memory, thread.raw.cgroup)
}

/// Gives the path of a `struct cgroup`.
pub fn cgroup_path(memory: &Memory, cgroup: u64) -> Text {
    let nodes = std::iter::successors(memory.pointer(cgroup, ProbeField::CgroupNode), |node| {
        memory.pointer(*node, ProbeField::NodeParent)
    });
    let names: Vec<_> =
        nodes.take(MAX_DEPTH).filter_map(|node| memory.string::<256>(node, ProbeField::NodeName)).collect();
    Text::path(names.iter().rev().map(Text::as_bytes))
}

/// Gives the open file behind a descriptor.
pub fn file(memory: &Memory, task: u64, fd: u32) -> Option<u64> {
    let (files, size) = descriptor_table(memory, task)?;
    memory.pointer_at(files + 8 * u64::from(fd)).filter(|_| fd < size)
}

fn descriptor_table(memory: &Memory, task: u64) -> Option<(u64, u32)> {
    let table = memory.pointer(memory.pointer(task, ProbeField::TaskFiles)?, ProbeField::FilesTable)?;
    Some((memory.pointer(table, ProbeField::TableFiles)?, memory.read(table, ProbeField::TableSize)?))
}

/// These counters cover all threads of a process.
#[derive(Clone, Default)]
pub struct Activity {
    /// `read` and `written` count the bytes of reads and writes on any descriptor, but not of `recv` and `send`.
    pub read: u64,
    pub written: u64,
    pub cpu_ns: u64,
    pub sockets: Vec<Socket>,
}

/// These are the byte counters of one TCP connection.
#[derive(Clone, Copy)]
pub struct Socket {
    pub inode: u64,
    pub acknowledged: u64,
    pub received: u64,
}

pub fn activity(memory: &Memory, threads: &[&Thread]) -> Activity {
    let total = |of_thread: AgentField, of_exited: AgentField| {
        let signal =
            threads.first().and_then(|thread| memory.pointer(thread.raw.task, ProbeField::TaskSignal));
        let exited = signal.and_then(|signal| memory.read(signal, of_exited)).unwrap_or(0);
        threads
            .iter()
            .filter_map(|thread| memory.read(thread.raw.task, of_thread))
            .fold(exited, u64::wrapping_add)
    };
    Activity {
        read: total(AgentField::TaskBytesRead, AgentField::SignalBytesRead),
        written: total(AgentField::TaskBytesWritten, AgentField::SignalBytesWritten),
        cpu_ns: total(AgentField::TaskRuntime, AgentField::SignalRuntime),
        sockets: threads.iter().find_map(|thread| tcp_sockets(memory, thread.raw.task)).unwrap_or_default(),
    }
}

/// Lists the `struct sock` and the inode number of each socket that a task has open.
pub fn sockets(memory: &Memory, task: u64) -> Option<Vec<(u64, u64)>> {
    let (files, size) = descriptor_table(memory, task)?;
    let of_file = |file: u64| {
        let socket = socket(memory, file)?;
        Some((socket, memory.read(memory.pointer(file, ProbeField::FileInode)?, ProbeField::InodeNumber)?))
    };
    let files = memory.words(files, size.min(MAX_DESCRIPTORS) as usize)?;
    Some(files.into_iter().filter(|file| *file != 0).filter_map(of_file).collect())
}

/// Gives the `struct sock` of an open file, if the file is a socket.
pub fn socket(memory: &Memory, file: u64) -> Option<u64> {
    let socket = memory.pointer(file, ProbeField::FilePrivate)?;
    (memory.pointer(socket, AgentField::SocketFile)? == file).then_some(())?;
    memory.pointer(socket, AgentField::SocketState)
}

pub fn is_tcp(memory: &Memory, socket: u64) -> bool {
    memory.read(socket, AgentField::SocketProtocol) == Some(libc::IPPROTO_TCP as u16)
        && memory.read(socket, AgentField::SocketType) == Some(libc::SOCK_STREAM as u16)
}

fn tcp_sockets(memory: &Memory, task: u64) -> Option<Vec<Socket>> {
    let counters = |(socket, inode)| {
        let acknowledged = memory.read(socket, AgentField::TcpBytesAcked)?;
        Some(Socket { inode, acknowledged, received: memory.read(socket, AgentField::TcpBytesReceived)? })
    };
    let all = sockets(memory, task)?.into_iter();
    Some(all.filter(|(socket, _)| is_tcp(memory, *socket)).filter_map(counters).collect())
}

/// Gives the task that traces this thread.
pub fn tracer(memory: &Memory, thread: &Thread) -> Option<u64> {
    memory.pointer(thread.raw.task, AgentField::TaskTracer).filter(|_| {
        memory.read::<u32>(thread.raw.task, AgentField::TaskTraced).is_some_and(|flags| flags != 0)
    })
}

/// Gives the count and limit of the enclosing cgroup that has the least room under its `pids.max`.
pub fn pids(memory: &Memory, thread: &Thread) -> Option<(u64, u64)> {
    let controllers = memory
        .field(memory.pointer(thread.raw.task, ProbeField::TaskCgroups)?, ProbeField::CgroupsControllers)?;
    let own = memory.pointer_at(controllers + 8 * memory.offset(AgentField::PidsController)?);
    std::iter::successors(own, |state| memory.pointer(*state, AgentField::ControllerParent))
        .take(MAX_DEPTH)
        .filter_map(|state| {
            Some((
                memory.read::<u64>(state, AgentField::PidsCount)?,
                memory.read::<u64>(state, AgentField::PidsLimit)?,
            ))
        })
        .filter(|(_, limit)| (1..=MAX_PIDS).contains(limit))
        .min_by_key(|(count, limit)| limit.saturating_sub(*count))
}

/// Gives a task's thread ID in the PID namespace at `level`, if the task is alive and in that namespace.
pub fn tid(memory: &Memory, task: u64, namespace: u64, level: u32) -> Option<u32> {
    let pid = memory.pointer(task, ProbeField::TaskPid)?;
    let number = memory.field(pid, ProbeField::PidNumbers)?
        + u64::from(level) * memory.offset(ProbeField::PidNumberSize)?;
    let is_alive = memory.pointer(pid, ProbeField::PidTasks) == memory.field(task, ProbeField::TaskPidLinks);
    let inside = memory.read::<u32>(pid, ProbeField::PidLevel)? >= level
        && memory.pointer(number, ProbeField::PidNumberNamespace) == Some(namespace);
    memory.at(number).filter(|_| is_alive && inside)
}
