//! Stores one file for each batch. The name holds the label, so that even a damaged file's items can be counted.

use crate::export::otlp::{
    Kind,
    batch::{Batch, Label, MAX_REQUEST_BYTES},
};
use bytes::Bytes;
use rustix::fs::{Mode, OFlags, open};
use std::{
    fs::{self, DirBuilder, File, OpenOptions, Permissions},
    io::{self, Read, Write},
    os::{
        fd::AsRawFd,
        unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

/// The batch follows as gzip, which has a checksum and a length.
const HEADER: &[u8] = b"mountwatch-spool 1\n";
/// This is several times the number of files that an agent can leave.
const MAX_LISTED: usize = 1 << 16;

/// Every method can block.
pub struct Directory(File);

pub fn file_bytes(batch: &Batch) -> u64 {
    (HEADER.len() + batch.compressed.len()) as u64
}

fn file_name(label: Label) -> String {
    format!("{:020}-{}-{}", label.serial, label.kind.name(), label.items)
}

fn label(name: &str) -> Option<Label> {
    let [serial, kind, items] = name.split('-').collect::<Vec<_>>()[..] else { return None };
    let kind = Kind::ALL.into_iter().find(|each| each.name() == kind)?;
    let label = Label { serial: serial.parse().ok()?, kind, items: items.parse::<u32>().ok()?.into() };
    (file_name(label) == name).then_some(label)
}

impl Directory {
    pub fn open(path: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let directory =
            File::from(open(path, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?);
        let metadata = directory.metadata()?;
        if metadata.uid() != rustix::process::geteuid().as_raw() {
            return Err(io::Error::other("it belongs to another user"));
        }
        if metadata.mode() & 0o077 != 0 {
            directory.set_permissions(Permissions::from_mode(0o700))?;
        }
        // An agent that could not make its control socket does not hold the state directory's lock.
        directory.try_lock()?;
        Ok(Self(directory))
    }

    fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }

    fn path_of(&self, label: Label) -> PathBuf {
        self.path().join(file_name(label))
    }

    /// Lists the entries, oldest first. Files with other names are ignored.
    pub fn list(&self) -> io::Result<Vec<Label>> {
        let mut labels = Vec::new();
        for entry in fs::read_dir(self.path())?.take(MAX_LISTED) {
            labels.extend(entry?.file_name().to_str().and_then(label));
        }
        labels.sort();
        Ok(labels)
    }

    pub fn read(&self, label: Label) -> io::Result<Batch> {
        let mut bytes = Vec::new();
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(self.path_of(label))?;
        file.take(2 * MAX_REQUEST_BYTES as u64).read_to_end(&mut bytes)?;
        let compressed =
            bytes.strip_prefix(HEADER).ok_or_else(|| io::Error::other("it is not of version 1"))?;
        Batch::restore(label, Bytes::copy_from_slice(compressed))
    }

    pub fn write(&self, batch: &Batch) -> io::Result<()> {
        let mut file =
            OpenOptions::new().write(true).create_new(true).mode(0o600).open(self.path_of(batch.label))?;
        file.write_all(&[HEADER, &batch.compressed].concat()).inspect_err(|_| self.remove(batch.label))
    }

    /// A failure is harmless: the next agent only sends the file again.
    pub fn remove(&self, label: Label) {
        if let Err(error) = fs::remove_file(self.path_of(label)) {
            log::debug!("cannot remove {} from the spool: {error}", file_name(label));
        }
    }

    /// Makes the file survive a power failure.
    pub fn sync(&self, label: Label) -> io::Result<()> {
        File::open(self.path_of(label))?.sync_all()?;
        self.0.sync_all()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::export::otlp::batch::join;

    #[test]
    fn no_cut_or_flipped_bit_changes_what_is_delivered() {
        let path = std::env::temp_dir().join(format!("mountwatch-spool-{}", fastrand::u64(..)));
        let directory = Directory::open(&path).unwrap();
        assert!(Directory::open(&path).is_err(), "two agents share a spool");
        let (label, message) =
            (Label { serial: 7, kind: Kind::Logs, items: 2 }, b"an export request".repeat(3));
        directory.write(&Batch::new(label, true, &message).unwrap()).unwrap();
        fs::write(path.join("7-logs-2"), "not ours").unwrap();
        assert_eq!(directory.list().unwrap(), [label]);

        let whole = fs::read(directory.path_of(label)).unwrap();
        let read = |bytes: &[u8]| {
            fs::write(directory.path_of(label), bytes).unwrap();
            directory.read(label).ok().map(|batch| join(&[batch]).unwrap())
        };
        assert_eq!(read(&whole), Some(message.clone()));
        for index in 0..whole.len() {
            assert_eq!(read(&whole[..index]), None);
            let mut flipped = whole.clone();
            flipped[index] ^= 1 << (index % 8);
            assert!(read(&flipped).is_none_or(|read| read == message));
        }
        fs::remove_dir_all(path).unwrap();
    }
}
