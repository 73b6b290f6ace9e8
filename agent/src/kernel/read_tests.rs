//! Tests the core kernel's members and the list of filesystems on saved kernels.

use super::members::AgentField::{self, *};
use crate::fixtures::{Guest, assert_members, guests};
use mountwatch_ebpf::layout::{ProbeField, SocketField};

#[test]
fn the_kernels_have_the_members_of_the_probes() {
    assert_members::<ProbeField>(ProbeField::SPECS, &[("6.1", &[]), ("6.12", &[]), ("7.3", &[])]);
    assert_members::<SocketField>(SocketField::SPECS, &[("6.1", &[]), ("6.12", &[]), ("7.3", &[])]);
}

#[test]
fn the_kernels_have_the_members_of_the_agent() {
    assert_members(
        AgentField::SPECS,
        &[
            ("6.1", &[MountNextSibling, RingNodeFile, PidsEvents, PidsRefusedEvent]),
            ("6.12", &[MountNextSibling, RingNodeFile, PidsOldRefusals]),
            ("7.3", &[MountSiblingLink, PidsOldRefusals]),
        ],
    );
}

#[test]
fn filesystems_are_listed_with_their_types_and_back_ends() {
    for guest in guests() {
        for (name, fstype, backend) in [
            ("fuse-idle", "fuse", Some("fuse")),
            ("nfs-4", "nfs4", Some("nfs")),
            ("xfs-healthy", "xfs", Some("local")),
            ("loop-store", "tmpfs", None),
        ] {
            let superblock = guest.filesystem(name);
            assert_eq!(
                (superblock.fstype.as_str(), superblock.backend.map(|own| own.name)),
                (fstype, backend)
            );
            assert!(superblock.exists(&guest.memory));
            assert_eq!(superblock.freeze(&guest.memory), None);
        }
    }
}

#[test]
fn a_list_that_is_cut_short_is_discarded() {
    for guest in guests() {
        let link = guest.memory.field(guest.filesystem("nfs-4").address, SuperList).unwrap();
        // These are the links of an entry that was removed, with and without poison.
        for next in [0xdead_0000_0000_0100, link] {
            assert_eq!(Guest::list_filesystems(&guest.overwritten(&[(link, next)])).all().count(), 0);
        }
    }
}
