//! Answers requests as a healthy daemon would, from the files of a backing directory.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::wire::{self, Request};

pub struct Files {
    root: PathBuf,
    paths: Mutex<HashMap<u64, PathBuf>>,
}

impl Files {
    pub fn new(root: &Path) -> Files {
        Files { root: root.to_owned(), paths: Mutex::new([(wire::ROOT, root.to_owned())].into()) }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn answer(&self, request: &Request) -> io::Result<Vec<u8>> {
        match request.opcode {
            wire::INIT => Ok(wire::init_out()),
            wire::LOOKUP => self.look_up(request),
            wire::GETATTR | wire::SETATTR => {
                Ok(wire::attr_out(request.node, &fs::metadata(self.path(request)?)?))
            }
            wire::OPEN | wire::OPENDIR => Ok(wire::open_out()),
            wire::READ => self.read(request),
            wire::WRITE => self.write(request),
            wire::STATFS => Ok(wire::statfs_out()),
            wire::FLUSH | wire::FSYNC | wire::RELEASE | wire::READDIR | wire::RELEASEDIR => Ok(Vec::new()),
            wire::SETLK | wire::SETLKW => Ok(Vec::new()),
            _ => Err(io::Error::from_raw_os_error(libc::ENOSYS)),
        }
    }

    fn look_up(&self, request: &Request) -> io::Result<Vec<u8>> {
        let name = request.body.strip_suffix(b"\0").unwrap_or(&request.body);
        let path = self.path(request)?.join(OsStr::from_bytes(name));
        let metadata = fs::metadata(&path)?;
        // The node ID is derived from the inode, so that a successor daemon uses the same ID.
        let node = wire::ROOT + metadata.ino();
        self.paths().insert(node, path);
        Ok(wire::entry_out(node, &metadata))
    }

    fn read(&self, request: &Request) -> io::Result<Vec<u8>> {
        let (offset, length) = request.extent()?;
        let mut data = vec![0; length];
        let length = File::open(self.path(request)?)?.read_at(&mut data, offset)?;
        data.truncate(length);
        Ok(data)
    }

    fn write(&self, request: &Request) -> io::Result<Vec<u8>> {
        let (offset, length) = request.extent()?;
        let data = &request.body[request.body.len().saturating_sub(length)..];
        File::options().write(true).open(self.path(request)?)?.write_all_at(data, offset)?;
        Ok(wire::write_out(length))
    }

    fn path(&self, request: &Request) -> io::Result<PathBuf> {
        self.paths().get(&request.node).cloned().ok_or_else(|| io::Error::from_raw_os_error(libc::ESTALE))
    }

    fn paths(&self) -> MutexGuard<'_, HashMap<u64, PathBuf>> {
        self.paths.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
