//! Decides from a kernel stack whether its thread waits in filesystem code, and what kind of wait that is.
//!
//! The tables here name common code, with the syntax of `catalog::Frames`. Each back end has its own tables.

use crate::{
    catalog::{Catalog, Interruptible, is_among},
    model::Stack,
};

/// These functions are common filesystem and block code. A sleep there counts if it cannot be interrupted.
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

/// These functions wait for a file lock, which its holder may keep for any length of time.
const FILE_LOCKING: &[&str] = &["fcntl_setlk", "locks_lock_inode_wait"];

/// These functions may also sleep for any length of time, such as until the other end of a pipe is ready.
const BY_DESIGN: &[&str] = &[
    "fifo_open",
    "pipe_read",
    "pipe_write",
    "pipe_wait",
    "anon_pipe_",
    "break_lease",
    "do_signal_stop",
    "ptrace_stop",
    "handle_userfault",
    "fanotify_get_response",
    "fanotify_handle_event",
];

/// These functions wake at every page or tick, but the whole flush counts as one wait.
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

/// These functions work on a whole filesystem.
const WHOLE_FILESYSTEM: &[&str] = &[
    "cleanup_mnt",
    "deactivate_locked_super",
    "deactivate_super",
    "iterate_supers",
    "ksys_sync",
    "vfs_get_tree",
    "freeze_super",
];

/// Each row has a wait primitive's functions, and the number of innermost frames to search for them.
const PRIMITIVES: &[(&[&str], usize, Primitive)] = &[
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

/// Process creation uses the same kind of lock as a filesystem freeze.
const PROCESS_CREATION: &[&str] = &["cgroup_", "copy_process", "exit_signals", "begin_new_exec"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Primitive {
    /// The thread waits for the answer to one request of this back end.
    Request {
        backend: &'static str,
        can_wait_for_file_lock: bool,
    },
    Page,
    /// The thread wants to write, and waits for a frozen filesystem to thaw.
    FreezeGate,
    Other,
}

impl Primitive {
    pub fn can_be_file_lock(self) -> bool {
        !matches!(self, Self::Request { can_wait_for_file_lock: false, .. })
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
    /// The innermost filesystem frame belongs to one of these types. An empty list allows any type.
    pub fstypes: &'static [&'static str],
    /// If this is set, an interruptible sleep counts too.
    pub in_any_state: bool,
    /// If this is set, the waiting function works on a whole filesystem, and not on a path or a descriptor.
    pub whole_filesystem: bool,
}

impl Reading {
    /// Says whether the thread can be waiting on a filesystem of this type.
    pub fn allows(&self, fstype: &str) -> bool {
        let without_subtype = fstype.split_once('.').map_or(fstype, |(main, _)| main);
        self.fstypes.is_empty() || self.fstypes.contains(&without_subtype)
    }
}

/// Returns `None` if the thread is not in filesystem code, or waits by design.
pub fn read(catalog: &Catalog, stack: &Stack) -> Option<Reading> {
    let has_within = |names, depth| stack.frames().take(depth).any(|frame| is_among(frame, names));
    let has = |names| has_within(names, usize::MAX);
    let is_lookalike = |frame| catalog.all().any(|each| is_among(frame, each.frames.lookalikes));
    let family = stack.frames().filter(|frame| !is_lookalike(*frame)).find_map(|frame| {
        catalog.all().flat_map(|each| each.frames.families).find(|family| is_among(frame, family.functions))
    });
    let request = catalog.all().find_map(|each| {
        let found =
            each.frames.requests.iter().find(|request| has_within(request.functions, request.depth))?;
        Some(Primitive::Request { backend: each.name, can_wait_for_file_lock: found.can_wait_for_file_lock })
    });
    let common =
        || PRIMITIVES.iter().find(|(names, depth, _)| has_within(names, *depth)).map(|(.., found)| *found);
    let primitive = request.or_else(common).unwrap_or(Primitive::Other);
    let locks_file = has(FILE_LOCKING) || catalog.has_frame(stack, |frames| frames.file_locking);
    let at_freeze_gate = primitive == Primitive::FreezeGate && !has(PROCESS_CREATION);
    let is_by_design = has(BY_DESIGN)
        || catalog.has_frame(stack, |frames| frames.by_design)
        || (locks_file && primitive.can_be_file_lock());
    if is_by_design || !(family.is_some() || at_freeze_gate || has(COMMON)) {
        return None;
    }
    let patience = match () {
        () if has(FLUSHING) => Patience::Flushing,
        () if catalog.has_frame(stack, |frames| frames.retrying) => Patience::Retrying,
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
