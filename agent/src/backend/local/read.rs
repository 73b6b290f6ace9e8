//! Reads whether ext4 or XFS has shut down after an error, so that calls on it fail at once.

use crate::{
    backend::api::{Fault, Reader},
    kernel::{AgentField, Inspector, Memory, StackReader, Superblock},
    model::snapshot::Breakage,
};

const EXT4_SHUTDOWN: u64 = 1 << 1;
const XFS_SHUTDOWN: u64 = 1 << 2;

mountwatch_ebpf::members! {
    LocalField {
        Ext4Flags = "ext4_sb_info.s_ext4_flags",
        XfsState = "xfs_mount.m_opstate",
    }
}

pub struct LocalReader;

impl StackReader for LocalReader {}

impl Reader for LocalReader {
    fn fault(&self, kernel: &Inspector, superblock: &Superblock) -> Option<Fault> {
        is_shut_down(&kernel.memory, superblock).then(|| Fault {
            how: Breakage::ShutDown,
            since: None,
            mounts: Vec::new(),
        })
    }
}

pub fn is_shut_down(memory: &Memory, superblock: &Superblock) -> bool {
    let (state, flag) = match superblock.fstype.as_str() {
        "ext4" | "ext3" => (LocalField::Ext4Flags, EXT4_SHUTDOWN),
        "xfs" => (LocalField::XfsState, XFS_SHUTDOWN),
        _ => return false,
    };
    let flags = superblock.private(memory).and_then(|private| memory.read::<u64>(private, state));
    // A filesystem has no root while it is being set up or torn down.
    flags.is_some_and(|flags| flags & flag != 0)
        && memory.pointer(superblock.address, AgentField::SuperRoot).is_some()
}
