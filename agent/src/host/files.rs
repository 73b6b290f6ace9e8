//! Opens the node's files without ever entering a volume. Everything here can block, so it runs on a worker.

use super::{MountTable, mountinfo};
use crate::{
    model::{Device, Text},
    util::{Unavailable, on_worker},
};
use rustix::fs::{
    FileType, Mode, OFlags, ResolveFlags, fstat, major, minor, open, openat, openat2, readlinkat,
};
use std::{
    fs::File,
    io::{self, BufRead},
    os::fd::OwnedFd,
    path::Path,
    sync::Arc,
};

/// The kernel has the same limit.
const MAX_LINKS: usize = 40;
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

pub fn open_root(pid: u32) -> io::Result<OwnedFd> {
    let root = open(format!("/proc/{pid}/root"), HANDLE, Mode::empty()).or_else(|error| {
        // Some init processes cannot be inspected. Mount IDs are unique, so the same first mount means the
        // same view.
        let first_mount = |pid| mountinfo::open(pid).ok()?.split(b'\n').next()?.ok();
        let is_own_view = first_mount(std::process::id()).is_some_and(|own| Some(own) == first_mount(pid));
        if is_own_view { open("/", HANDLE, Mode::empty()) } else { Err(error) }
    });
    Ok(root?)
}

/// Opens a path as process `pid` sees it, one component at a time, and refuses to enter a volume or a remote
/// mount. Any process can make up a path that looks like kubelet's but leads into a volume through a link.
pub fn open_outside_volumes(pid: u32, path: &Text, mounts: &MountTable) -> io::Result<OwnedFd> {
    let mut path = path.clone();
    'from_root: for _ in 0..MAX_LINKS {
        let whole = path.clone();
        let names: Vec<_> =
            whole.as_bytes().split(|byte| *byte == b'/').filter(|name| !name.is_empty()).collect();
        let mut here = open_root(pid)?;
        for (depth, name) in names.iter().enumerate() {
            if mounts
                .at(&Text::path(names[..=depth].iter().copied()))
                .is_some_and(|mount| mount.is_off_limits())
            {
                return Err(io::ErrorKind::CrossesDevices.into());
            }
            let next = openat(&here, *name, HANDLE | OFlags::NOFOLLOW, Mode::empty())?;
            if FileType::from_raw_mode(fstat(&next)?.st_mode) == FileType::Symlink {
                let link = readlinkat(&next, "", Vec::new())?;
                let before = if link.as_bytes().starts_with(b"/") { &[] } else { &names[..depth] };
                path = Text::path(
                    before.iter().copied().chain([link.as_bytes()]).chain(names[depth + 1..].iter().copied()),
                );
                continue 'from_root;
            }
            here = next;
        }
        return Ok(here);
    }
    Err(rustix::io::Errno::LOOP.into())
}

/// Opens something below `directory`. The kernel refuses to step into any mount, and so into any volume.
pub fn open_beneath(directory: &OwnedFd, path: &[u8]) -> io::Result<File> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_XDEV | ResolveFlags::NO_SYMLINKS;
    Ok(openat2(directory, path, OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty(), resolve)?
        .into())
}

#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    Missing,
    Present,
    Block(Device),
    /// The path is inside a volume, or the lookup failed.
    Unknown,
}

/// Says whether a path exists for process `pid`.
pub fn presence(pid: u32, path: &Text, mounts: &Arc<MountTable>) -> Presence {
    if mounts.at(path).is_some_and(|mount| mount.is_off_limits()) {
        return Presence::Present;
    }
    let (own_path, mounts) = (path.clone(), Arc::clone(mounts));
    match on_worker("presence", path.as_bytes(), move || {
        Ok(fstat(open_outside_volumes(pid, &own_path, &mounts)?)?)
    }) {
        Ok(found) if FileType::from_raw_mode(found.st_mode) == FileType::BlockDevice => {
            Presence::Block(Device(major(found.st_rdev) << 20 | minor(found.st_rdev)))
        }
        Ok(_) => Presence::Present,
        Err(Unavailable::Missing) if Path::new(&format!("/proc/{pid}")).exists() => Presence::Missing,
        Err(_) => Presence::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Looks for a name in a real directory, which the mount table lists as a filesystem of this type.
    fn look_up(fstype: &str, name: &str) -> Presence {
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path().canonicalize().unwrap();
        std::fs::create_dir_all(top.join("mount/there")).unwrap();
        std::fs::create_dir(top.join("beside")).unwrap();
        std::os::unix::fs::symlink("../mount", top.join("beside/link")).unwrap();
        let top = top.display();
        let table =
            format!("1 1 8:1 / / rw - ext4 root rw\n2 1 0:40 / {top}/mount rw - {fstype} source rw\n");
        let mounts = Arc::new(MountTable::read(table.as_bytes(), crate::backend::catalog()).unwrap());
        presence(std::process::id(), &format!("{top}/{name}").as_str().into(), &mounts)
    }

    #[test]
    fn only_known_local_filesystems_are_entered() {
        for fstype in ["ext4", "xfs", "btrfs", "zfs", "overlay", "tmpfs", "devtmpfs", "erofs", "proc"] {
            assert!(look_up(fstype, "mount/there") == Presence::Present, "{fstype}");
            assert!(look_up(fstype, "beside/link/absent") == Presence::Missing, "{fstype}");
        }
        for fstype in
            ["nfs4", "fuse.ext4", "autofs", "gpfs", "beegfs", "gfs2", "ocfs2", "wekafs", "ext4-remote"]
        {
            assert!(look_up(fstype, "mount") == Presence::Present, "{fstype}");
            for name in ["mount/there", "mount/absent", "beside/link/absent", "beside/../mount/absent"] {
                assert!(look_up(fstype, name) == Presence::Unknown, "{name} on {fstype}");
            }
        }
    }
}
