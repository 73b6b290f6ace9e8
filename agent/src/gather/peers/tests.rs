//! Tests which signs are enough to blame a peer.

use super::signs::{Fault, Sample, Watch};
use crate::{
    kernel::{Attempts, Connection, Tcp},
    model::{Errno, Moment, peer::Sign},
};
use std::time::Duration;

/// The work is stuck from this second, with a timeout of ten.
const STUCK: u64 = 1000;

fn at(second: u64) -> Moment {
    Moment(second * 1_000_000_000)
}

/// The connection has had a conversation, and its client spoke last at this second.
fn asked(second: u64) -> Tcp {
    Tcp {
        acknowledged: 9000,
        received: 9000,
        segments_in: 20,
        segments_out: 21,
        sent: at(second),
        delivered: at(second),
        sent_tick: second as u32,
        received_tick: second as u32 - 1,
        spoke_last: Some(true),
        ..Tcp::default()
    }
}

fn sockets(all: &[Option<Tcp>]) -> Sample {
    let connection =
        |(inode, tcp): (u64, &_)| Connection { inode, peer: ([192, 0, 2, 1], 80).into(), tcp: *tcp };
    Sample { connections: (1..).zip(all).map(connection).collect(), ..Sample::default() }
}

fn refused(since: u64, now: u64, succeeded: Option<u64>) -> Sample {
    let (succeeded, errno) = (succeeded.map(at), Some(Errno(libc::ECONNREFUSED)));
    let attempts = Attempts { succeeded, failures: 5, failing_since: at(since), failed: at(now), errno };
    Sample { attempts, ..Sample::default() }
}

/// Samples each second from half the timeout until `last`. Returns the sign if the peer is blamed then.
fn blame_at(last: u64, sample: impl Fn(u64) -> Sample) -> Option<Sign> {
    blame_for(false, last, sample)
}

fn blame_for(is_of_listener: bool, last: u64, sample: impl Fn(u64) -> Sample) -> Option<Sign> {
    let mut watch = Watch::new(at(STUCK + 5), at(STUCK + 5));
    let judge = |second| {
        watch.judge(
            &sample(second),
            Fault { since: at(STUCK), now: at(second), timeout: Duration::from_secs(10), is_of_listener },
        )
    };
    (STUCK + 5..=last).map(judge).last().filter(|_| watch.is_blamed())
}

fn blame(sample: impl Fn(u64) -> Sample) -> Option<Sign> {
    blame_at(STUCK + 10, sample)
}

#[test]
fn each_sign_of_a_dead_peer_is_blamed_by_the_deadline() {
    let one = |tcp: Tcp| blame(|_| sockets(&[Some(tcp)]));
    assert_eq!(one(asked(STUCK)), Some(Sign::NoReply { sent: at(STUCK) }));
    let lost = Tcp { pending: 70, retransmits: 4, ..asked(STUCK) };
    assert_eq!(one(lost), Some(Sign::NoAcknowledgement { bytes: 70, retransmits: 4 }));
    assert_eq!(
        one(Tcp { pending: 70, is_window_closed: true, ..asked(STUCK - 50) }),
        Some(Sign::ZeroWindow { bytes: 70 })
    );
    let connecting = Tcp { is_connecting: true, retransmits: 2, sent: at(STUCK), ..Tcp::default() };
    assert_eq!(one(connecting), Some(Sign::NoHandshake { retransmits: 2 }));
    assert!(blame(|now| refused(STUCK, now, None)).is_some());
    assert!(blame(|now| refused(STUCK - 60, now, Some(10))).is_some());
    assert!(blame(|now| Sample { is_only_peer: true, ..refused(20, now, Some(10)) }).is_some());
    assert_eq!(blame(|_| sockets(&[None])), Some(Sign::NoLookupReply));
    let keeps_asking = |now| Tcp { acknowledged: 9000 + now, received_tick: 999, ..asked(now) };
    assert!(blame(|now| sockets(&[Some(keeps_asking(now))])).is_some());
}

#[test]
fn an_idle_a_working_and_an_unrelated_peer_are_never_blamed() {
    let heartbeat = |now| Tcp { received: 9000 + now, ..asked(now) };
    let log = |now: u64| Tcp { segments_in: 4, segments_out: 60, ..asked(now - now % 50) };
    let upload = |now| Tcp {
        pending: 70,
        acknowledged: now << 20,
        segments_in: 1,
        is_window_closed: true,
        ..asked(now)
    };
    let cases: [(&str, &dyn Fn(u64) -> Sample); 14] = [
        ("idle", &|_| sockets(&[Some(asked(STUCK - 1))])),
        ("answered", &|_| sockets(&[Some(Tcp { spoke_last: Some(false), ..asked(STUCK) })])),
        ("heartbeat", &|now| sockets(&[Some(heartbeat(now))])),
        ("long poll", &|now| sockets(&[Some(asked(STUCK)), Some(heartbeat(now))])),
        ("one-way", &|now| sockets(&[Some(log(now))])),
        ("upload", &|now| sockets(&[Some(upload(now))])),
        ("upload after a conversation", &|now| {
            sockets(&[Some(Tcp { acknowledged: now << 20, ..asked(now) })])
        }),
        ("upload in bursts", &|now| sockets(&[Some(upload(now - now % 6))])),
        ("unread", &|_| sockets(&[Some(Tcp { unread: 5, pending: 70, retransmits: 3, ..asked(STUCK) })])),
        ("never worked", &|now| refused(STUCK - 5, now, None)),
        ("long dead", &|now| refused(20, now, Some(10))),
        ("one of several", &|now| Sample { has_alternative: true, ..refused(STUCK, now, Some(10)) }),
        ("refused earlier", &|_| refused(20, 30, Some(10))),
        ("other address", &|now| Sample { has_alternative: true, ..refused(STUCK, now, None) }),
    ];
    for (name, sample) in cases {
        assert_eq!(blame(sample), None, "{name}");
    }
    let late = |now| if now < STUCK + 60 { Sample::default() } else { refused(STUCK + 60, now, None) };
    assert_eq!(blame_at(STUCK + 70, late), None);
    assert_eq!(blame_at(STUCK + 60, |_| sockets(&[None])), None);
    assert_eq!(blame_for(true, STUCK + 10, |_| sockets(&[None])), None);
    assert_eq!(blame_for(true, STUCK + 10, |now| refused(STUCK - 60, now, Some(10))), None);
}

#[test]
fn blame_outlasts_a_pause_between_retries_and_ends_with_a_reply() {
    let after = |later: Option<Tcp>| {
        move |now| {
            sockets(&Vec::from_iter(if now < STUCK + 10 { Some(asked(STUCK)) } else { later }.map(Some)))
        }
    };
    assert!(blame_at(STUCK + 30, after(None)).is_some());
    assert_eq!(blame_at(STUCK + 50, after(None)), None);
    let answered = Tcp { received: 9500, spoke_last: Some(false), ..asked(STUCK) };
    assert_eq!(blame_at(STUCK + 10, after(Some(answered))), None);
}
