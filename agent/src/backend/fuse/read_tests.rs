//! Tests the reader on memory that was recorded from guests with the faults of `stage.sh`.

use super::{
    DESCRIPTION,
    connection::{self, MAX_QUEUE},
    members::FuseField::*,
};
use crate::{
    fixtures::{Guest, assert_members, guests},
    kernel::{Memory, Sleeping},
    model::{Device, fuse::Opcode},
};

const STATFS: Opcode = Opcode(17);

#[test]
fn the_kernels_have_the_members() {
    assert_members(
        DESCRIPTION.members,
        &[
            (
                "6.1",
                &[
                    ConnectionChannel,
                    ChannelConnection,
                    HasSendTracepoint,
                    HasEndTracepoint,
                    QueueArgument,
                    SendArgument,
                ],
            ),
            ("6.12", &[ConnectionChannel, ChannelConnection, OldQueueArgument, SendArgument]),
            ("7.3", &[OldQueueArgument, SendArgument]),
        ],
    );
}

#[test]
fn the_state_tells_idle_stopped_and_dead_daemons_apart() {
    for guest in guests() {
        let state = |name| {
            let state = connection::state(&guest.memory, guest.filesystem(name))?;
            Some((state.connected, state.initialized, state.has_reader))
        };
        assert_eq!(state("fuse-idle"), Some((true, true, true)));
        assert_eq!(state("fuse-stopped"), Some((true, true, false)));
        assert_eq!(state("fuse-killed"), Some((false, true, false)));
        assert_eq!(state("ext4-healthy"), None);
    }
}

#[test]
fn unread_and_unanswered_requests_are_counted_apart() {
    for guest in guests() {
        let queues = |name| connection::queues(&guest.memory, guest.filesystem(name));
        assert_eq!(queues("fuse-idle"), Some((0, 0)));
        // Two waiters and the blocked daemon have each sent one.
        assert_eq!(queues("fuse-stopped"), Some((3, 0)));
        assert_eq!(queues("fuse-blocked"), Some((0, 1)));
        assert_eq!(queues("fuse-killed"), Some((0, 0)));
    }
}

fn awaited(guest: &Guest, memory: &Memory, waiter: &str) -> Option<connection::Awaited> {
    connection::awaited_request(&Sleeping::read(memory, &guest.waiter(waiter), 0)?)
}

#[test]
fn a_stack_leads_to_its_request() {
    for guest in guests() {
        let request =
            |name| awaited(guest, &guest.memory, name).map(|found| (found.connection, found.opcode));
        assert_eq!(request("fuse-unread"), Some((guest.fact::<Device>("fuse-stopped"), STATFS)));
        assert_eq!(request("fuse-read"), Some((guest.fact::<Device>("fuse-blocked"), STATFS)));
        assert_eq!(request("nfs-waiter"), None);
    }
}

#[test]
fn a_wait_for_a_file_lock_is_not_counted() {
    for guest in guests() {
        let request = awaited(guest, &guest.memory, "fuse-unread").unwrap().request;
        let opcode = guest.memory.field(request, RequestOpcode).unwrap();
        let memory = guest.overwritten(&[(opcode, Opcode::SETLKW.0.into())]);
        assert_eq!(connection::queues(&memory, guest.filesystem("fuse-stopped")), Some((2, 0)));
    }
}

#[test]
fn truncated_memory_invents_nothing() {
    for guest in guests() {
        let stopped = guest.filesystem("fuse-stopped");
        let states = guest.truncated(|memory| connection::state(memory, stopped));
        assert!(
            states.iter().flatten().all(|state| state.connected && state.initialized && !state.has_reader)
        );
        let queues = guest.truncated(|memory| connection::queues(memory, stopped));
        assert!(queues.iter().flatten().all(|(unread, unanswered)| *unread <= 3 && *unanswered == 0));
        assert!(guest.truncated(|memory| awaited(guest, memory, "fuse-unread")).iter().all(Option::is_none));
    }
}

#[test]
fn a_queue_that_never_returns_to_its_head_gives_a_bounded_count() {
    for guest in guests() {
        let [first, second] =
            ["fuse-unread", "fuse-second"].map(|name| awaited(guest, &guest.memory, name).unwrap().request);
        let queues =
            connection::queues(&guest.overwritten(&[(second, first)]), guest.filesystem("fuse-stopped"));
        assert_eq!(queues, Some((MAX_QUEUE as u32, 0)));
    }
}
