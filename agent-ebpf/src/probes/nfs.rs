//! NFS directories that the server no longer knows. The client itself keeps no note of them.

use crate::kernel::{now, word};
use aya_ebpf::{
    bindings::BPF_NOEXIST,
    macros::{map, raw_tracepoint},
    maps::LruHashMap,
    programs::RawTracePointContext,
};
use mountwatch_ebpf::layout::ProbeField;

const ESTALE: i32 = 116;

/// By the inode's address, which is reused, and its number: since when its revalidations have failed. The agent looks up the roots of mounts.
#[map]
static STALE_INODES: LruHashMap<[u64; 2], u64> = LruHashMap::with_max_entries(4096, 0);

#[raw_tracepoint]
fn nfs_revalidated(context: RawTracePointContext) -> u32 {
    let inode = [context.arg(0), word(context.arg(0), ProbeField::InodeNumber)];
    // An entry that is already there, or not there, is what is wanted.
    let _ = match context.arg::<i32>(1) {
        0 if STALE_INODES.get_ptr(inode).is_some() => STALE_INODES.remove(inode),
        error if error == -ESTALE => STALE_INODES.insert(inode, now(), u64::from(BPF_NOEXIST)),
        _ => Ok(()),
    };
    0
}
