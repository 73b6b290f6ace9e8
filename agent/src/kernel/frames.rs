//! Reads a kernel stack: whether its thread waits in filesystem code, and in what way.
//!
//! A name in these tables is the start of a function's name, or the whole of it if it ends in `$`. Leading
//! underscores differ between kernels, and are ignored.

use crate::model::Stack;

struct Family {
    functions: &'static [&'static str],
    /// The kernel's names for its filesystem types.
    fstypes: &'static [&'static str],
    interruptible: Interruptible,
}

/// When a sleep that a signal can end counts as a wait.
enum Interruptible {
    /// A daemon or a server has to answer.
    Always,
    /// A local filesystem waits for its disk uninterruptibly, except under these functions. Its other interruptible
    /// sleeps are in ioctls and event reads, which last as long as a scrub or until something happens.
    Under(&'static [&'static str]),
}

const FAMILIES: &[Family] = &[
    Family {
        functions: &["fuse_", "request_wait_answer", "virtio_fs"],
        fstypes: &["fuse", "fuseblk", "virtiofs"],
        interruptible: Interruptible::Always,
    },
    Family {
        functions: &["nfs_", "nfs3_", "nfs4", "rpc_"],
        fstypes: &["nfs", "nfs4"],
        interruptible: Interruptible::Always,
    },
    Family {
        functions: &["cifs", "smb2_", "SMB2_", "smb3_"],
        fstypes: &["cifs", "smb3"],
        interruptible: Interruptible::Always,
    },
    Family { functions: &["ceph_"], fstypes: &["ceph"], interruptible: Interruptible::Always },
    Family {
        functions: &["ll_", "ptlrpc_", "osc_", "mdc_", "lustre_"],
        fstypes: &["lustre"],
        interruptible: Interruptible::Always,
    },
    Family { functions: &["v9fs_", "p9_"], fstypes: &["9p"], interruptible: Interruptible::Always },
    Family { functions: &["gfs2_"], fstypes: &["gfs2"], interruptible: Interruptible::Always },
    Family { functions: &["ocfs2_"], fstypes: &["ocfs2"], interruptible: Interruptible::Always },
    Family { functions: &["autofs_wait"], fstypes: &["autofs"], interruptible: Interruptible::Always },
    Family {
        functions: &["ext4_"],
        fstypes: &["ext4", "ext3", "ext2"],
        interruptible: Interruptible::Under(&[]),
    },
    // Two filesystems share this journal.
    Family {
        functions: &["jbd2_"],
        fstypes: &["ext4", "ext3", "ocfs2"],
        interruptible: Interruptible::Under(&[]),
    },
    Family { functions: &["xfs_", "xlog_"], fstypes: &["xfs"], interruptible: Interruptible::Under(&[]) },
    Family {
        functions: &["btrfs_"],
        fstypes: &["btrfs"],
        interruptible: Interruptible::Under(&["btrfs_balance_delayed_items"]),
    },
    Family {
        functions: &["zfs_", "zpl_", "txg_wait"],
        fstypes: &["zfs"],
        interruptible: Interruptible::Under(&[
            "zfs_read",
            "zfs_write",
            "zfs_fsync",
            "zfs_getpage",
            "zfs_putpage",
            "zil_commit",
            "dmu_tx_",
        ]),
    },
];

/// Functions of the block layer and of drivers whose names only look like a family's.
const LOOKALIKES: &[&str] = &[
    "ll_rw_block",
    "ll_back_merge_fn",
    "ll_front_merge_fn",
    "ll_merge_requests_fn",
    "ll_adapter_reset",
    "ll_open$",
    "ll_close$",
    "ll_setup$",
    "ll_set_bdaddr",
    "osc_deviation",
];

/// Common filesystem and block code. A sleep there counts if it cannot be interrupted.
const COMMON: &[&str] = &[
    "balance_dirty_pages",
    "bit_wait_io",
    "blk_mq_get_tag",
    "blkdev_",
    "cleanup_mnt",
    "copy_mnt_ns",
    "d_alloc_parallel",
    "deactivate_locked_super",
    "deactivate_super",
    "do_lock_mount",
    "do_mount",
    "do_renameat2",
    "do_rmdir",
    "do_unlinkat",
    "fdget_pos",
    "file_write_and_wait",
    "filemap_",
    "filename_",
    "folio_wait",
    "freeze_super",
    "iterate_dir",
    "iterate_supers",
    "ksys_sync",
    "ll_rw_block",
    "lock_mount",
    "lock_page",
    "lookup_slow",
    "mnt_want_write",
    "namespace_lock",
    "namespace_unlock",
    "ovl_",
    "path_mount",
    "path_openat",
    "path_umount",
    "submit_bio_wait",
    "sync_bdevs",
    "sync_blockdev",
    "sync_dirty_buffer",
    "sync_file_range",
    "sync_filesystem",
    "sync_fs_one_sb",
    "sync_inode",
    "sync_io$",
    "sync_mapping_buffers",
    "sync_page_io",
    "vfs_fsync",
    "vfs_stat",
    "wait_on_page",
    "wb_wait_for_completion",
    "do_truncate",
    "chown_common",
    "chmod_common",
    "vfs_setxattr",
    "vfs_get_tree",
    "generic_file_write_iter",
];

/// Waits for a file lock, which lasts as long as its holder likes.
const FILE_LOCKING: &[&str] = &[
    "fuse_setlk",
    "fuse_file_lock",
    "fuse_file_flock",
    "fcntl_setlk",
    "locks_lock_inode_wait",
    "nlmclnt_proc",
    "nfs_lock$",
    "nfs_flock",
];

/// Other sleeps that last as long as someone else likes: for work, for a change, for a pipe's other end.
const BY_DESIGN: &[&str] = &[
    "fuse_dev_do_read",
    "fuse_dev_read",
    "fuse_dev_splice_read",
    "fuse_get_dev",
    "smb3_notify",
    "SMB2_change_notify",
    "fifo_open",
    "pipe_read",
    "pipe_write",
    "pipe_wait",
    "anon_pipe_",
    "break_lease",
    "cuse_",
    "do_signal_stop",
    "ptrace_stop",
    "handle_userfault",
    "fanotify_get_response",
    "fanotify_handle_event",
];

/// Work that wakes at every page or tick, and is still one wait.
const FLUSHING: &[&str] = &[
    "balance_dirty_pages",
    "sync_filesystem",
    "sync_inodes_sb",
    "ksys_sync",
    "vfs_fsync",
    "do_fsync",
    "file_write_and_wait",
    "filemap_fdatawait",
    "filemap_write_and_wait",
    "wb_wait_for_completion",
];

/// Network clients that sleep with a timeout and try again.
const RETRYING: &[&str] = &[
    "cifs_wait_for_server_reconnect",
    "cifs_reconnect_tcon",
    "smb2_reconnect",
    "ptlrpc_set_wait",
    "ll_put_super",
    "ll_kill_super",
    "nfs4_delay",
    "nfs4_handle_exception",
    "ceph_mdsc_",
    "ceph_open_session",
];

/// Functions that work on a whole filesystem.
const WHOLE_FILESYSTEM: &[&str] = &[
    "cleanup_mnt",
    "deactivate_locked_super",
    "deactivate_super",
    "iterate_supers",
    "ksys_sync",
    "vfs_get_tree",
    "freeze_super",
];

/// Each primitive's functions, and among how many of the innermost frames they are looked for.
const PRIMITIVES: &[(&[&str], usize, Primitive)] = &[
    (&["request_wait_answer"], 3, Primitive::FuseRequest),
    // The compiler can inline that function into any of these. Further out in a stack they prove nothing.
    (&["fuse_request_send$", "fuse_simple_request$", "fuse_chan_send$"], 1, Primitive::FuseRequest),
    (&["rpc_wait_bit"], 3, Primitive::Rpc),
    (
        &[
            "folio_wait_bit",
            "folio_lock$",
            "folio_lock_killable",
            "folio_lock_or_retry",
            "wait_on_page_bit",
            "lock_page",
        ],
        3,
        Primitive::Page,
    ),
    (&["percpu_rwsem_wait"], 3, Primitive::FreezeGate),
];

/// The same kind of lock as a freeze's guards process creation.
const PROCESS_CREATION: &[&str] = &["cgroup_", "copy_process", "exit_signals", "begin_new_exec"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Primitive {
    FuseRequest,
    Rpc,
    Page,
    /// The gate that a freeze closes to writers.
    FreezeGate,
    Other,
}

impl Primitive {
    /// An NFS server says at once that a lock is taken, so a thread that waits for its reply is not waiting for the lock.
    pub fn can_be_file_lock(self) -> bool {
        self != Self::Rpc
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Patience {
    /// Any wake-up ends the wait.
    None,
    Retrying,
    Flushing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reading {
    pub primitive: Primitive,
    pub patience: Patience,
    /// The types that the innermost filesystem frame allows. Empty allows any.
    pub fstypes: &'static [&'static str],
    /// Whether an interruptible sleep counts too.
    pub in_any_state: bool,
    /// Whether the function that waits works on a whole filesystem, and not on a path or a descriptor.
    pub whole_filesystem: bool,
}

impl Reading {
    /// Whether the thread can be waiting on a filesystem of this type.
    pub fn allows(&self, fstype: &str) -> bool {
        let without_subtype = fstype.split_once('.').map_or(fstype, |(main, _)| main);
        self.fstypes.is_empty() || self.fstypes.contains(&without_subtype)
    }
}

/// `None` if the thread is not in filesystem code, or waits by design.
pub fn read(stack: &Stack) -> Option<Reading> {
    let has = |names| stack.frames().any(|frame| is_among(frame, names));
    let family = stack
        .frames()
        .filter(|frame| !is_among(frame, LOOKALIKES))
        .find_map(|frame| FAMILIES.iter().find(|family| is_among(frame, family.functions)));
    let primitive = PRIMITIVES
        .iter()
        .find(|(names, depth, _)| stack.frames().take(*depth).any(|frame| is_among(frame, names)))
        .map_or(Primitive::Other, |(_, _, found)| *found);
    let at_freeze_gate = primitive == Primitive::FreezeGate && !has(PROCESS_CREATION);
    let is_by_design = has(BY_DESIGN) || (has(FILE_LOCKING) && primitive.can_be_file_lock());
    if is_by_design || !(family.is_some() || at_freeze_gate || has(COMMON)) {
        return None;
    }
    let patience = match () {
        () if has(FLUSHING) => Patience::Flushing,
        () if has(RETRYING) => Patience::Retrying,
        () => Patience::None,
    };
    Some(Reading {
        primitive,
        patience,
        fstypes: family.map_or(&[], |family| family.fstypes),
        in_any_state: family.is_some_and(|family| match family.interruptible {
            Interruptible::Always => true,
            Interruptible::Under(functions) => has(functions),
        }),
        whole_filesystem: has(WHOLE_FILESYSTEM),
    })
}

fn is_among(frame: &str, names: &[&str]) -> bool {
    let frame = frame.trim_start_matches('_');
    names
        .iter()
        .any(|name| name.strip_suffix('$').map_or_else(|| frame.starts_with(name), |whole| frame == whole))
}

#[cfg(test)]
mod tests;
