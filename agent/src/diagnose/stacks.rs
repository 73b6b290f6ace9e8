//! Tells from a wait's stack what kind of work the thread waits for.

use crate::{catalog::Catalog, model::snapshot::Wait};

/// A thread in one of these waits for a block device.
const WAITS_FOR_IO: &[&str] = &[
    "io_schedule",
    "folio_wait",
    "wait_on_page",
    "bit_wait_io",
    "blk_",
    "submit_bio_wait",
    "sync_dirty_buffer",
    "sync_mapping_buffers",
    "sync_page_io",
    "sync_io",
    "ll_rw_block",
    "wb_wait",
    "cleanup_mnt",
    "iomap_dio",
    "blkdev_",
    "freeze_super",
];

/// A thread in one of these waits until data has been written out.
pub const FLUSHES: &[&str] = &[
    "balance_dirty_pages",
    "sync_filesystem",
    "sync_inode",
    "sync_fs_one_sb",
    "sync_file_range",
    "sync_bdevs",
    "sync_blockdev",
    "vfs_fsync",
    "do_fsync",
    "file_write_and_wait",
    "filemap_write_and_wait",
];

/// Says whether the wait may be for the block device below its filesystem.
pub fn waits_for_io(catalog: &Catalog, wait: &Wait) -> bool {
    wait.obstacle.in_io
        || wait.stack.0.is_empty()
        || wait.stack.has(WAITS_FOR_IO)
        || wait.stack.has(FLUSHES)
        || catalog.has_frame(&wait.stack, |frames| frames.waits_for_io)
}
