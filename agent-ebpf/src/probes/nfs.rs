//! Records the NFS directories that the server reports as stale. The NFS client does not record them.

use crate::kernel::{now, word};
use aya_ebpf::{
    bindings::BPF_NOEXIST,
    macros::{map, raw_tracepoint},
    maps::LruHashMap,
    programs::RawTracePointContext,
};
use mountwatch_ebpf::layout::ProbeField;

const ESTALE: i32 = 116;

/// Maps an inode to the time since when its revalidations have failed. The key has the inode's address and
/// its number, because addresses are reused. The agent looks up the root inode of each mount.
#[map]
static STALE_INODES: LruHashMap<[u64; 2], u64> = LruHashMap::with_max_entries(4096, 0);

#[raw_tracepoint]
fn nfs_revalidated(context: RawTracePointContext) -> u32 {
    let inode = [context.arg(0), word(context.arg(0), ProbeField::InodeNumber)];
    // Errors are harmless here: the entry already exists, or is already gone.
    let _ = match context.arg::<i32>(1) {
        0 if STALE_INODES.get_ptr(inode).is_some() => STALE_INODES.remove(inode),
        error if error == -ESTALE => STALE_INODES.insert(inode, now(), u64::from(BPF_NOEXIST)),
        _ => Ok(()),
    };
    0
}
