//! Defines FUSE opcodes, and the statistics that the probes keep for each connection.

use super::{Device, Moment};
use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Opcode(pub u32);

const NAMES: &str = "- LOOKUP FORGET GETATTR SETATTR READLINK SYMLINK - MKNOD MKDIR UNLINK RMDIR RENAME LINK OPEN READ \
    WRITE STATFS RELEASE - FSYNC SETXATTR GETXATTR LISTXATTR REMOVEXATTR FLUSH INIT OPENDIR READDIR RELEASEDIR FSYNCDIR \
    GETLK SETLK SETLKW ACCESS CREATE INTERRUPT BMAP DESTROY IOCTL POLL NOTIFY_REPLY BATCH_FORGET FALLOCATE READDIRPLUS \
    RENAME2 LSEEK COPY_FILE_RANGE SETUPMAPPING REMOVEMAPPING SYNCFS TMPFILE STATX COPY_FILE_RANGE_64";

impl Opcode {
    pub const INIT: Self = Self(26);
    /// This request waits for a file lock, which can be held for any length of time.
    pub const SETLKW: Self = Self(33);

    /// WRITE, RELEASE, FSYNC, FLUSH and SYNCFS can wait for an upload.
    pub fn writes_data(self) -> bool {
        self.moves_data() && self.0 != 15
    }

    /// The kernel sends RELEASE, INIT, RELEASEDIR and DESTROY by itself, and no caller sees the result.
    pub fn is_housekeeping(self) -> bool {
        matches!(self.0, 18 | 26 | 29 | 38)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (1..NAMES.split(' ').count() as u32).map(Self)
    }

    /// READ, WRITE, RELEASE, FSYNC, FLUSH and SYNCFS take longer the more data there is.
    pub fn moves_data(self) -> bool {
        matches!(self.0, 15 | 16 | 18 | 20 | 25 | 50)
    }
}

impl fmt::Display for Opcode {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match NAMES.split(' ').nth(self.0 as usize).filter(|name| *name != "-") {
            Some(name) => out.write_str(name),
            None => write!(out, "OPCODE_{}", self.0),
        }
    }
}

/// A request that was sent and has not ended.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub connection: Device,
    pub opcode: Opcode,
    pub sent: Moment,
}

/// A request that kept a call or a helper waiting for a millisecond or more.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    pub connection: Device,
    pub opcode: Opcode,
    pub sent: Moment,
    pub ended: Moment,
    pub errno: Option<super::Errno>,
}

impl Reply {
    const MAX_KEPT: usize = 16;

    /// Adds this reply to a list that keeps only the slowest replies.
    pub fn keep_in(self, replies: &mut Vec<Self>) {
        replies.push(self);
        if replies.len() > Self::MAX_KEPT {
            replies.sort_by_key(|each| std::cmp::Reverse(each.ended - each.sent));
            replies.pop();
        }
    }
}

/// The traffic of one connection since the probes were attached.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Traffic {
    /// The connection's name in fusectl.
    pub connection: u32,
    pub in_flight: Vec<InFlight>,
    pub latency: Vec<Latency>,
    #[serde(default)]
    pub errors: Vec<Errors>,
}

/// Counts the replies to one kind of request that had one errno.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Errors {
    pub opcode: String,
    pub errno: String,
    pub count: u64,
}

/// Counts the replies to one kind of request that show a broken volume, with no success between them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Streak {
    pub opcode: Opcode,
    /// This is the errno of the latest reply.
    pub errno: super::Errno,
    pub count: u32,
    pub since: Moment,
    pub last: Moment,
    /// There are enough failures to rule out chance.
    pub is_long: bool,
}

impl Errors {
    /// Says whether a healthy volume gives this error all the time.
    pub fn is_everyday(&self) -> bool {
        "EACCES EAGAIN EEXIST EINTR EINVAL EISDIR ENODATA ENOENT ENOSYS ENOTDIR ENOTEMPTY ENOTSUP ENOTTY EOPNOTSUPP EPERM ERANGE"
            .split(' ')
            .any(|name| name == self.errno)
    }
}

impl fmt::Display for Errors {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} {} x{}", self.opcode, self.errno, self.count)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InFlight {
    pub opcode: String,
    pub count: u32,
    pub oldest_ms: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Latency {
    pub opcode: String,
    pub count: u64,
    pub sum_us: u64,
    /// Each bucket that is not empty, as its upper bound in microseconds (if any) and its count.
    pub buckets: Vec<(Option<u64>, u64)>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_line_up_with_the_protocol() {
        let names = [1, 17, 25, 26, 33, 44, 52, 19].map(|number| Opcode(number).to_string());
        assert_eq!(
            names,
            ["LOOKUP", "STATFS", "FLUSH", "INIT", "SETLKW", "READDIRPLUS", "STATX", "OPCODE_19"]
        );
    }
}
