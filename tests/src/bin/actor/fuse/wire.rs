//! Lays out FUSE messages as in the kernel's `include/uapi/linux/fuse.h`, at version 7.31.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;

pub const ROOT: u64 = 1;
pub const MAX_REQUEST_BYTES: usize = MAX_WRITE_BYTES as usize + 4096;
const MAX_WRITE_BYTES: u32 = 128 << 10;
const REQUEST_HEADER_BYTES: usize = 40;
const REPLY_HEADER_BYTES: usize = 16;

pub const LOOKUP: u32 = 1;
const FORGET: u32 = 2;
pub const GETATTR: u32 = 3;
pub const SETATTR: u32 = 4;
pub const OPEN: u32 = 14;
pub const READ: u32 = 15;
pub const WRITE: u32 = 16;
pub const STATFS: u32 = 17;
pub const RELEASE: u32 = 18;
pub const FSYNC: u32 = 20;
pub const FLUSH: u32 = 25;
pub const INIT: u32 = 26;
pub const OPENDIR: u32 = 27;
pub const READDIR: u32 = 28;
pub const RELEASEDIR: u32 = 29;
pub const SETLK: u32 = 32;
pub const SETLKW: u32 = 33;
const INTERRUPT: u32 = 36;
const BATCH_FORGET: u32 = 42;

/// Lays the fields out one after another, each at the width of its type.
macro_rules! pack {
    ($($field:expr),*) => { [$(&$field.to_ne_bytes()[..]),*].concat() };
}

pub struct Request {
    pub opcode: u32,
    pub node: u64,
    pub body: Vec<u8>,
    unique: u64,
}

impl Request {
    pub fn parse(bytes: &[u8]) -> io::Result<Request> {
        Ok(Request {
            opcode: u32::from_ne_bytes(field(bytes, 4)?),
            unique: u64::from_ne_bytes(field(bytes, 8)?),
            node: u64::from_ne_bytes(field(bytes, 16)?),
            body: bytes.get(REQUEST_HEADER_BYTES..).unwrap_or_default().to_vec(),
        })
    }

    pub fn wants_reply(&self) -> bool {
        !matches!(self.opcode, FORGET | BATCH_FORGET | INTERRUPT)
    }

    /// Returns the offset and length of a READ or WRITE.
    pub fn extent(&self) -> io::Result<(u64, usize)> {
        Ok((u64::from_ne_bytes(field(&self.body, 8)?), u32::from_ne_bytes(field(&self.body, 16)?) as usize))
    }

    pub fn reply(&self, answer: io::Result<Vec<u8>>) -> Vec<u8> {
        let errno = answer.as_ref().map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO), |_| 0);
        let body = answer.unwrap_or_default();
        [pack!((REPLY_HEADER_BYTES + body.len()) as u32, -errno, self.unique), body].concat()
    }
}

fn field<const WIDTH: usize>(bytes: &[u8], offset: usize) -> io::Result<[u8; WIDTH]> {
    let field = bytes.get(offset..).and_then(<[u8]>::first_chunk);
    field.copied().ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
}

/// Leaves PARALLEL_DIROPS off, so that lookups in one directory queue behind each other.
pub fn init_out() -> Vec<u8> {
    let (posix_locks, big_writes, flock_locks) = (1u32 << 1, 1 << 5, 1 << 10);
    let (major, minor, readahead, kernel_default) = (7u32, 31u32, 0u32, 0u16);
    let flags = posix_locks | big_writes | flock_locks;
    padded(pack!(major, minor, readahead, flags, kernel_default, kernel_default, MAX_WRITE_BYTES), 64)
}

pub fn entry_out(node: u64, metadata: &Metadata) -> Vec<u8> {
    [padded(pack!(node), 40), attributes(node, metadata)].concat()
}

pub fn attr_out(node: u64, metadata: &Metadata) -> Vec<u8> {
    [vec![0; 16], attributes(node, metadata)].concat()
}

pub fn open_out() -> Vec<u8> {
    vec![0; 16]
}

pub fn write_out(length: usize) -> Vec<u8> {
    padded(pack!(length as u32), 8)
}

pub fn statfs_out() -> Vec<u8> {
    let (count, block_bytes, name_bytes) = (1u64 << 20, 4096u32, 255u32);
    padded(pack!(count, count, count, count, count, block_bytes, name_bytes, block_bytes), 80)
}

fn attributes(node: u64, metadata: &Metadata) -> Vec<u8> {
    let up_to_times = padded(pack!(node, metadata.size(), metadata.blocks()), 60);
    padded([up_to_times, pack!(metadata.mode(), metadata.nlink() as u32)].concat(), 88)
}

fn padded(mut bytes: Vec<u8>, length: usize) -> Vec<u8> {
    bytes.resize(length, 0);
    bytes
}
