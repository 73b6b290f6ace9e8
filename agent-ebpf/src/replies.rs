//! Says what a FUSE daemon's reply shows about its volume.

/// LOOKUP, GETATTR, SETATTR, MKNOD, MKDIR, UNLINK, RMDIR, RENAME, OPEN, WRITE, STATFS, OPENDIR and CREATE. Daemons also
/// answer EIO for what they do not support, such as links, so other requests show nothing.
const ESSENTIAL: u64 = bits(&[1, 3, 4, 8, 9, 10, 11, 12, 14, 16, 17, 27, 35]) | PERMITTED | LISTING;
/// READ, FSYNC and FLUSH use a handle whose permissions have been checked.
const PERMITTED: u64 = bits(&[15, 20, 25]);
/// READDIR and READDIRPLUS.
const LISTING: u64 = bits(&[28, 44]);

const EPERM: u32 = 1;
/// Success, ENOENT, EEXIST and ENOTEMPTY.
const WORKING: u64 = bits(&[0, 2, 17, 39]);
/// EIO and EPIPE.
const BROKEN: u64 = bits(&[5, 32]);
/// ENETDOWN to EHOSTUNREACH without EISCONN, and EREMOTEIO. Each bit is the errno less 64.
const BROKEN_NETWORK: u64 = bits(&[36, 37, 38, 39, 40, 41, 43, 44, 46, 47, 48, 49, 57]);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Showing {
    Works,
    Broken,
    Nothing,
}

const fn bits(numbers: &[u32]) -> u64 {
    match numbers {
        [] => 0,
        [first, rest @ ..] => 1 << *first | bits(rest),
    }
}

#[inline(always)]
fn has(set: u64, number: u32) -> bool {
    number < 64 && set >> number & 1 != 0
}

#[inline(always)]
pub fn showing(opcode: u32, errno: u32, is_root: bool) -> Showing {
    match errno {
        _ if !has(ESSENTIAL, opcode) => Showing::Nothing,
        _ if has(WORKING, errno) => Showing::Works,
        _ if has(BROKEN, errno) || has(BROKEN_NETWORK, errno.wrapping_sub(64)) => Showing::Broken,
        // s3fs answers so when its store refuses the credentials.
        EPERM if has(PERMITTED, opcode) || (is_root && has(LISTING, opcode)) => Showing::Broken,
        _ => Showing::Nothing,
    }
}
