//! Tests the reader on memory that was recorded from guests with the devices of `stage.sh`.

use super::{
    DESCRIPTION,
    read::{LoopField, backing_file},
};
use crate::{
    fixtures::{Guest, assert_members, guests},
    kernel::Memory,
    model::{Device, Resource, faults::How},
};
use mountwatch_ebpf::layout::ProbeField;

fn state(guest: &Guest, name: &str) -> u64 {
    let device: Device = guest.fact(name);
    guest.superblocks.disks(&guest.memory, |found| found == device).next().unwrap().1
}

fn storage(guest: &Guest, memory: &Memory, name: &str) -> Option<Resource> {
    guest.superblocks.storage_of_file(memory, backing_file(memory, state(guest, name))?.1)
}

#[test]
fn the_kernels_have_the_members() {
    assert_members::<LoopField>(DESCRIPTION.members, &[("6.1", &[]), ("6.12", &[]), ("7.3", &[])]);
}

#[test]
fn a_deleted_backing_file_is_found() {
    for guest in guests() {
        let memory = &guest.memory;
        let (how, file) = backing_file(memory, state(guest, "loop-on-file")).unwrap();
        assert_eq!(how, How::LoopDevice(guest.fact::<String>("loop-name").into()));
        let inode = memory.pointer(file, ProbeField::FileInode).unwrap();
        assert_eq!(memory.read::<u64>(inode, ProbeField::InodeNumber), Some(guest.fact("loop-inode")));
        assert_eq!(
            storage(guest, memory, "loop-on-file"),
            Some(Resource::Filesystem(guest.fact("loop-store")))
        );
    }
}

#[test]
fn a_backing_device_is_not_taken_for_a_file_in_dev() {
    for guest in guests() {
        let below = storage(guest, &guest.memory, "loop-on-device");
        assert_eq!(below, Some(Resource::BlockDevice(guest.fact("loop-on-file"))));
    }
}

#[test]
fn a_detached_device_has_no_file() {
    for guest in guests() {
        assert_eq!(backing_file(&guest.memory, state(guest, "loop-detached")), None);
    }
}

#[test]
fn truncated_memory_gives_no_answer() {
    for guest in guests() {
        assert!(
            guest.truncated(|memory| storage(guest, memory, "loop-on-device")).iter().all(Option::is_none)
        );
    }
}
