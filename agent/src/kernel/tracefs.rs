//! Attaches programs to syscall tracepoints, whether or not tracefs is mounted anywhere.
//!
//! Aya wants tracefs at a fixed path. A detached mount changes nothing on the node and, unlike a private
//! mount namespace, copies no volume.

use anyhow::{Context, Result};
use rustix::{
    fs::{Mode, OFlags, open, openat},
    mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen},
};
use std::{
    fs::File,
    io,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    path::Path,
};

const MOUNT_POINT: &str = "/sys/kernel/tracing";
const PERF_TYPE_TRACEPOINT: u32 = 2;
const PERF_FLAG_FD_CLOEXEC: libc::c_ulong = 8;
const PERF_EVENT_IOC_SET_BPF: u32 = 0x4004_2408;

/// This is the first published version of `struct perf_event_attr`.
#[repr(C)]
struct PerfAttributes {
    kind: u32,
    size: u32,
    config: u64,
    unused: [u64; 6],
}

pub struct Tracefs(OwnedFd);

impl Tracefs {
    pub fn open() -> Result<Self> {
        if Path::new(MOUNT_POINT).join("events").exists() {
            return Ok(Self(open(MOUNT_POINT, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?));
        }
        let mount = || {
            let context = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
            fsconfig_create(&context)?;
            fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)
        };
        Ok(Self(mount().with_context(|| {
            format!("cannot mount tracefs: mount it on {MOUNT_POINT}, or grant CAP_SYS_ADMIN")
        })?))
    }

    /// Returns `None` if the kernel has no such tracepoint.
    pub fn syscall_event(&self, name: &str) -> Option<u64> {
        let file =
            openat(&self.0, format!("events/syscalls/{name}/id"), OFlags::CLOEXEC, Mode::empty()).ok()?;
        io::read_to_string(File::from(file)).ok()?.trim().parse().ok()
    }
}

/// The program runs on every CPU until the returned descriptor is closed.
pub fn attach(event: u64, program: BorrowedFd) -> io::Result<OwnedFd> {
    let size = size_of::<PerfAttributes>() as u32;
    let attributes = PerfAttributes { kind: PERF_TYPE_TRACEPOINT, size, config: event, unused: [0; 6] };
    // SAFETY: the attributes outlive the call, and state their own size.
    let fd = unsafe {
        libc::syscall(libc::SYS_perf_event_open, &raw const attributes, -1, 0, -1, PERF_FLAG_FD_CLOEXEC)
    };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    let event = unsafe { OwnedFd::from_raw_fd(fd as i32) };
    // SAFETY: this request takes a descriptor by value.
    match unsafe { libc::ioctl(event.as_raw_fd(), PERF_EVENT_IOC_SET_BPF as _, program.as_raw_fd()) } {
        0 => Ok(event),
        _ => Err(io::Error::last_os_error()),
    }
}
