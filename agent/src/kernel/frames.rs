//! Reads a kernel stack: whether its thread waits in filesystem code, and in what way.

use crate::model::Stack;

/// For each family of filesystems: the starts of its function names, and of its type names.
const FAMILIES: &[(&[&str], &[&str])] = &[
    (&["fuse_", "request_wait_answer", "virtio_fs"], &["fuse", "virtiofs"]),
    (&["nfs_", "nfs3_", "nfs4", "rpc_"], &["nfs"]),
    (&["cifs", "smb2_", "SMB2_", "smb3_"], &["cifs", "smb3"]),
    (&["ceph_"], &["ceph"]),
    (&["ll_", "ptlrpc_", "osc_", "mdc_", "lustre_"], &["lustre"]),
    (&["v9fs_", "p9_"], &["9p"]),
    (&["ext4_", "jbd2_"], &["ext"]),
    (&["xfs_", "xlog_"], &["xfs"]),
    (&["btrfs_"], &["btrfs"]),
    (&["zfs_", "zpl_", "txg_wait"], &["zfs"]),
    (&["gfs2_"], &["gfs2"]),
    (&["ocfs2_"], &["ocfs2"]),
    (&["autofs_wait"], &["autofs"]),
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
    "deactivate_",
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
    "lock_mount",
    "lock_page",
    "lookup_slow",
    "mnt_want_write",
    "namespace_",
    "ovl_",
    "path_mount",
    "path_openat",
    "path_umount",
    "submit_bio_wait",
    "sync_",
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

/// Sleeps that last as long as someone else likes: for work, for a file lock, for a pipe's other end.
const BY_DESIGN: &[&str] = &[
    "fuse_dev_do_read",
    "fuse_dev_read",
    "fuse_dev_splice_read",
    "fuse_setlk",
    "fuse_file_lock",
    "fuse_file_flock",
    "fuse_get_dev",
    "fcntl_setlk",
    "locks_lock_inode_wait",
    "nlmclnt_",
    "nfs_lock",
    "nfs_flock",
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
    "fanotify_",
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Primitive {
    FuseRequest,
    Rpc,
    Page,
    /// The gate that a freeze closes to writers.
    FreezeGate,
    Other,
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
    /// The starts of the type names that the innermost filesystem frame allows. Empty allows any.
    pub fstypes: &'static [&'static str],
    /// Whether an interruptible sleep counts too.
    pub in_any_state: bool,
    /// Whether the function that waits works on a whole filesystem, and not on a path or a descriptor.
    pub whole_filesystem: bool,
}

/// `None` if the thread is not in filesystem code, or waits by design.
pub fn read(stack: &Stack) -> Option<Reading> {
    let starts = |frame: &str, prefixes: &[&str]| {
        prefixes.iter().any(|prefix| frame.trim_start_matches('_').starts_with(prefix))
    };
    let family =
        stack.frames().find_map(|frame| FAMILIES.iter().find(|(functions, _)| starts(frame, functions)));
    let innermost = Stack(stack.0.iter().take(3).cloned().collect());
    let primitive = [
        (&["request_wait_answer"][..], Primitive::FuseRequest),
        (&["rpc_wait_bit"], Primitive::Rpc),
        (&["folio_wait_bit", "folio_lock", "wait_on_page_bit", "lock_page"], Primitive::Page),
        (&["percpu_rwsem_wait"], Primitive::FreezeGate),
    ];
    let primitive = primitive
        .iter()
        .find(|(frames, _)| innermost.has(frames))
        .map_or(Primitive::Other, |(_, found)| *found);
    // The same kind of lock guards process creation.
    let at_freeze_gate = primitive == Primitive::FreezeGate
        && !stack.has(&["cgroup_", "copy_process", "exit_signals", "begin_new_exec"]);
    if stack.has(BY_DESIGN) || !(family.is_some() || at_freeze_gate || stack.has(COMMON)) {
        return None;
    }
    let patience = match () {
        () if stack.has(FLUSHING) => Patience::Flushing,
        () if stack.has(RETRYING) => Patience::Retrying,
        () => Patience::None,
    };
    Some(Reading {
        primitive,
        patience,
        fstypes: family.map_or(&[], |(_, fstypes)| fstypes),
        in_any_state: family.is_some(),
        whole_filesystem: stack.has(&[
            "cleanup_mnt",
            "deactivate_",
            "iterate_supers",
            "ksys_sync",
            "vfs_get_tree",
            "freeze_super",
        ]),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(frames: &str) -> Option<Reading> {
        read(&Stack(frames.split(' ').map(Into::into).collect()))
    }

    #[test]
    fn the_innermost_filesystem_counts() {
        let found =
            reading("request_wait_answer __fuse_simple_request fuse_lookup ovl_lookup ext4_lookup").unwrap();
        assert_eq!(
            (found.primitive, found.fstypes[0], found.in_any_state),
            (Primitive::FuseRequest, "fuse", true)
        );
    }

    #[test]
    fn a_thread_queued_behind_another_shows_only_common_code() {
        let found = reading("d_alloc_parallel __lookup_slow walk_component path_lookupat").unwrap();
        assert!(found.fstypes.is_empty() && !found.in_any_state);
    }

    #[test]
    fn waits_by_design_and_other_code_do_not_count() {
        for frames in [
            "fuse_dev_do_read fuse_dev_read vfs_read",
            "request_wait_answer fuse_simple_request fuse_setlk vfs_lock_file",
            "wait_for_partner fifo_open do_dentry_open path_openat",
            "percpu_rwsem_wait __percpu_down_read cgroup_can_fork copy_process",
            "schedule_timeout wait_for_completion_state kernel_clone",
        ] {
            assert_eq!(reading(frames), None, "{frames}");
        }
    }
}
