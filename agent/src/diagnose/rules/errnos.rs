//! Says what an errno means for a mount-family call, which often differs from its usual text.

use crate::model::{Errno, Operation, Syscall};

const ERESTARTSYS: i32 = 512;

pub fn meaning(call: &Operation, errno: Errno) -> String {
    let is_unmount = call.syscall == Syscall::Umount2;
    let known = match errno.0 {
        libc::EINVAL if is_unmount => {
            "a flag is invalid, or the mount is locked or belongs to another namespace"
        }
        libc::EINVAL if call.is_bind() => {
            "the source is unbindable or in another namespace, or has locked mounts below it"
        }
        libc::EINVAL if !call.attaches() && !call.is_step() => {
            "the target is no mount point, or the flags conflict"
        }
        libc::EINVAL => "an option is invalid, or the source holds no filesystem of that type",
        libc::EBUSY if call.attaches() || call.is_step() => {
            "the source is already mounted there, or is in use with other flags"
        }
        libc::EBUSY => "files are still open for writing, or the mount is in use",
        libc::ENODEV => "the kernel has no such filesystem type, and no module for it could be loaded",
        libc::ENOENT => "a path, or the export on the server, does not exist",
        libc::ENOTDIR => {
            "a file is being mounted on a directory or the other way round, or a path leads through a file"
        }
        libc::ENOTBLK => "this type needs a block device, and the source is none",
        libc::ENXIO => "the device's node exists, and the device behind it does not",
        libc::ENOSPC => "a mount namespace that would get the mount has reached fs.mount-max",
        libc::EMFILE => {
            "the kernel has run out of device numbers for filesystems, or the caller of descriptors"
        }
        libc::EROFS => "the device is read-only, and the mount is not",
        libc::ELOOP => "a path has too many links, or a mount is being moved below itself",
        libc::ENOTCONN => "a path leads through a FUSE mount whose daemon is gone",
        libc::ESTALE => "a path leads through a directory that its server no longer knows",
        libc::EUCLEAN | libc::EBADMSG => "the filesystem is damaged",
        libc::ETIMEDOUT | libc::ECONNREFUSED | libc::EHOSTUNREACH | libc::ENETUNREACH | libc::EHOSTDOWN => {
            "the server could not be reached"
        }
        libc::EPROTONOSUPPORT | libc::EOPNOTSUPP => {
            "the server or the filesystem does not support the version or feature asked for"
        }
        libc::EINTR | ERESTARTSYS => "the caller was interrupted or killed while it waited",
        other => {
            return format!(
                "the kernel reports: {}",
                syscalls::Errno::new(other).description().unwrap_or("an unknown error")
            );
        }
    };
    known.to_owned()
}
