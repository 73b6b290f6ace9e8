//! Tests the reader on memory that was recorded from guests with the faults of `stage.sh`.

use super::{
    DESCRIPTION,
    read::{LocalField, is_shut_down},
};
use crate::{
    fixtures::{assert_members, guests},
    kernel::AgentField,
};

const SHUT_DOWN: [&str; 2] = ["ext4-shut-down", "xfs-shut-down"];

#[test]
fn the_kernels_have_the_members() {
    assert_members::<LocalField>(DESCRIPTION.members, &[("6.1", &[]), ("6.12", &[]), ("7.3", &[])]);
}

#[test]
fn only_the_filesystems_that_were_shut_down_have_the_flag() {
    for guest in guests() {
        for name in SHUT_DOWN {
            assert!(is_shut_down(&guest.memory, guest.filesystem(name)), "{name}");
        }
        for name in ["ext4-healthy", "xfs-healthy", "fuse-killed"] {
            assert!(!is_shut_down(&guest.memory, guest.filesystem(name)), "{name}");
        }
    }
}

#[test]
fn a_filesystem_that_is_being_torn_down_is_no_fault() {
    for guest in guests() {
        for superblock in SHUT_DOWN.map(|name| guest.filesystem(name)) {
            let root = guest.memory.field(superblock.address, AgentField::SuperRoot).unwrap();
            assert!(!is_shut_down(&guest.overwritten(&[(root, 0)]), superblock));
        }
    }
}

#[test]
fn truncated_memory_is_no_fault() {
    for guest in guests() {
        for superblock in SHUT_DOWN.map(|name| guest.filesystem(name)) {
            assert!(!guest.truncated(|memory| is_shut_down(memory, superblock)).contains(&true));
        }
    }
}
