//! Reads regular files in the root of a process that is not trusted. Everything but `Root::of` runs on a worker.

use crate::{
    host::{MountTable, files::open_outside_volumes},
    model::Text,
    util::Unavailable,
};
use rustix::fs::{FileType, fstat};
use std::{
    fs::{self, File},
    io::{self, Read},
    os::fd::{AsRawFd, OwnedFd},
    sync::Arc,
};

const OFF_LIMITS: &str = "it may be on a volume, or on a FUSE or network filesystem";

pub struct Root {
    pid: u32,
    mounts: Arc<MountTable>,
}

impl Root {
    /// A container's root can itself be FUSE. After a `chroot`, the table may not say what the root is.
    pub fn of(pid: u32, mounts: &Arc<MountTable>) -> Result<Self, Unavailable> {
        match mounts.at(&"/".into()) {
            Some(root) if !root.is_off_limits() => Ok(Self { pid, mounts: Arc::clone(mounts) }),
            _ => Err(Unavailable::Failed(OFF_LIMITS.to_owned())),
        }
    }

    fn handle(&self, path: &Text) -> io::Result<OwnedFd> {
        open_outside_volumes(self.pid, path, &self.mounts).map_err(|error| match error.kind() {
            io::ErrorKind::CrossesDevices => io::Error::other(OFF_LIMITS),
            _ => error,
        })
    }

    /// Opening a device or reading a file of the kernel can have effects. Neither takes up any block.
    pub fn file(&self, path: &Text) -> io::Result<File> {
        let handle = self.handle(path)?;
        let status = fstat(&handle)?;
        if FileType::from_raw_mode(status.st_mode) != FileType::RegularFile || status.st_blocks == 0 {
            return Err(io::Error::other("it is not an ordinary file"));
        }
        File::open(own_path(&handle))
    }

    pub fn text(&self, path: &str, most_bytes: u64) -> io::Result<String> {
        let mut bytes = Vec::new();
        self.file(&path.into())?.take(most_bytes).read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    pub fn names(&self, directory: &str, most: usize) -> io::Result<Vec<String>> {
        let handle = self.handle(&directory.into())?;
        let entries = fs::read_dir(own_path(&handle))?.take(most);
        Ok(entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect())
    }
}

/// This path leads to the very file that was checked, even if its name has changed since.
fn own_path(handle: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", handle.as_raw_fd())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn root(table: &str) -> Result<Root, Unavailable> {
        let mounts = MountTable::read(table.as_bytes(), crate::backend::catalog()).unwrap();
        Root::of(std::process::id(), &Arc::new(mounts))
    }

    #[test]
    fn only_ordinary_files_on_local_filesystems_are_read_and_only_so_far() {
        assert!(root("1 1 0:9 / / rw - fuse.overlayfs x rw\n").is_err() && root("").is_err());
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path().canonicalize().unwrap().display().to_string();
        fs::create_dir(format!("{top}/remote")).unwrap();
        ["remote/file", "file"].iter().for_each(|name| fs::write(format!("{top}/{name}"), "text").unwrap());
        std::os::unix::fs::symlink("remote/file", format!("{top}/link")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, format!("{top}/pipe"), rustix::fs::Mode::RWXU).unwrap();
        let root =
            root(&format!("1 1 8:1 / / rw - ext4 x rw\n2 1 0:9 / {top}/remote rw - nfs x rw\n")).unwrap();
        assert_eq!(root.text(&format!("{top}/file"), 2).unwrap(), "te");
        for name in ["remote/file", "link", "pipe"] {
            assert!(root.text(&format!("{top}/{name}"), 2).is_err(), "{name}");
        }
        assert!(root.text("/proc/self/status", 2).is_err());
    }
}
