//! Reads a task's IDs on the node, its descriptors, its namespaces and its cgroup.

use crate::{
    kernel::{int, offset, read, word},
    maps::settings,
};
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, generated};
use mountwatch_ebpf::layout::{MISSING, ProbeField};

pub const KERNEL_THREAD: u32 = 0x0020_0000;

#[inline(always)]
pub fn current() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { generated::bpf_get_current_task() }
}

/// Returns the task's thread ID in the node's PID namespace, or 0 if the task is outside that namespace.
#[inline(always)]
pub fn tid(task: u64) -> u32 {
    number(word(task, ProbeField::TaskPid))
}

/// Works like [`tid`] for a `struct pid`.
#[inline(always)]
pub fn number(pid: u64) -> u32 {
    let Some(settings) = settings() else { return 0 };
    let number = pid
        + offset(ProbeField::PidNumbers)
        + u64::from(settings.pid_level) * offset(ProbeField::PidNumberSize);
    let inside = int(pid, ProbeField::PidLevel) >= settings.pid_level
        && word(number, ProbeField::PidNumberNamespace) == settings.pid_namespace;
    if inside { read(number) } else { 0 }
}

#[inline(always)]
pub fn pid(task: u64) -> u32 {
    tid(word(task, ProbeField::TaskLeader))
}

#[inline(always)]
pub fn current_tid() -> u32 {
    if in_first_namespace() { bpf_get_current_pid_tgid() as u32 } else { tid(current()) }
}

#[inline(always)]
pub fn current_pid() -> u32 {
    if in_first_namespace() { (bpf_get_current_pid_tgid() >> 32) as u32 } else { pid(current()) }
}

#[inline(always)]
fn in_first_namespace() -> bool {
    settings().is_some_and(|settings| settings.pid_level == 0)
}

/// Returns the task that has the ID `number` in the PID namespace of `viewer`, or 0.
#[inline(always)]
pub fn find(viewer: u64, number: u64) -> u64 {
    let own = word(viewer, ProbeField::TaskPid);
    let innermost = own
        + offset(ProbeField::PidNumbers)
        + u64::from(int(own, ProbeField::PidLevel)) * offset(ProbeField::PidNumberSize);
    let mut entry = word(word(innermost, ProbeField::PidNumberNamespace), ProbeField::PidNamespaceTree);
    // The IDs are a radix tree with six bits a level, whose inner nodes are tagged with 2.
    for depth in 0..4 {
        if entry & 3 != 2 {
            break;
        }
        let node = entry - 2;
        let index = number >> (read::<u8>(node + offset(ProbeField::TreeNodeShift)) & 63);
        if depth == 0 && index > 63 {
            return 0;
        }
        entry = read(node + offset(ProbeField::TreeNodeSlots) + 8 * (index & 63));
    }
    word(entry, ProbeField::PidTasks).saturating_sub(offset(ProbeField::TaskPidLinks))
}

/// Returns the open file behind a descriptor, or 0.
#[inline(always)]
pub fn file(task: u64, fd: u32) -> u64 {
    let table = word(word(task, ProbeField::TaskFiles), ProbeField::FilesTable);
    if fd < int(table, ProbeField::TableSize) {
        read(word(table, ProbeField::TableFiles) + 8 * u64::from(fd))
    } else {
        0
    }
}

#[inline(always)]
pub fn mount_namespace(task: u64) -> u32 {
    int(
        word(word(task, ProbeField::TaskNamespaces), ProbeField::NamespacesMount),
        ProbeField::MountNamespaceInode,
    )
}

#[inline(always)]
pub fn net_namespace(task: u64) -> u32 {
    int(
        word(word(task, ProbeField::TaskNamespaces), ProbeField::NamespacesNet),
        ProbeField::NetNamespaceInode,
    )
}

/// Returns the task's effective capabilities and two depths: that of its user namespace, and that of the user
/// namespace which owns its mount namespace.
#[inline(always)]
pub fn credentials(task: u64) -> (u64, [u32; 2]) {
    let credentials = word(task, ProbeField::TaskCredentials);
    let owner = word(
        word(word(task, ProbeField::TaskNamespaces), ProbeField::NamespacesMount),
        ProbeField::MountNamespaceOwner,
    );
    let depth = |namespace| int(namespace, ProbeField::UserNamespaceDepth);
    (
        word(credentials, ProbeField::CredentialsEffective),
        [depth(word(credentials, ProbeField::CredentialsNamespace)), depth(owner)],
    )
}

/// Returns the cgroup that names the task's pod: the memory or freezer cgroup under cgroups v1, or else the
/// unified cgroup.
#[inline(always)]
pub fn cgroup(task: u64) -> u64 {
    let set = word(task, ProbeField::TaskCgroups);
    let unified = word(set, ProbeField::CgroupsUnified);
    let unified_root = word(unified, ProbeField::CgroupRoot);
    let first_version = |controller| {
        let index = Some(offset(controller)).filter(|index| *index != u64::from(MISSING))?;
        let cgroup = word(
            read(set + offset(ProbeField::CgroupsControllers) + 8 * index),
            ProbeField::ControllerCgroup,
        );
        (word(cgroup, ProbeField::CgroupRoot) != unified_root && int(cgroup, ProbeField::CgroupLevel) > 0)
            .then_some(cgroup)
    };
    first_version(ProbeField::MemoryController)
        .or_else(|| first_version(ProbeField::FreezerController))
        .unwrap_or(unified)
}
