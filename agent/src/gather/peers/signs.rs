//! Judges one peer of a stuck process by its sockets. A wrong culprit is worse than none, so a peer is blamed only if
//! it shows a fault, and that fault is tied to the stuck work.

use crate::{
    kernel::{Attempts, Connection, Tcp},
    model::{Moment, peer::Sign},
};
use std::{collections::HashMap, time::Duration};

/// The clocks of a request and of its packets can differ by this much.
const SLACK: Duration = Duration::from_millis(20);
/// A daemon pauses between its retries, and its sockets then show nothing.
const SHORTEST_MEMORY: Duration = Duration::from_secs(30);
/// A daemon's uploads in the background can fail for this long before a caller has to wait for them.
const BACKGROUND: Duration = Duration::from_secs(300);
/// Resolvers give up on a query sooner. A socket that stays longer is only kept open.
const LONGEST_LOOKUP: Duration = Duration::from_secs(30);
/// Requests alone are smaller than this between two scans.
const UPLOAD_BYTES: u64 = 4096;
/// A handshake alone has fewer replies.
const REPLIES_OF_A_CONVERSATION: u32 = 4;

/// The work has been stuck or failing since this time.
#[derive(Clone, Copy)]
pub struct Fault {
    pub since: Moment,
    pub now: Moment,
    pub timeout: Duration,
    /// The process is not the one that is stuck, but listens on loopback for it. It may be no proxy at all.
    pub is_of_listener: bool,
}

/// One scan has read this of a peer.
#[derive(Default)]
pub struct Sample {
    pub connections: Vec<Connection>,
    pub attempts: Attempts,
    /// Another address with this port has accepted a connection since the failures began.
    pub has_alternative: bool,
    pub is_only_peer: bool,
}

/// This holds what earlier scans have seen of a peer.
pub struct Watch {
    /// The process was first examined at this time.
    began: Moment,
    /// The key is a socket's inode.
    sockets: HashMap<u64, Seen>,
    /// These bytes have been acknowledged and received since `began`.
    traffic: (u64, u64),
    /// Nothing has been received since this time.
    quiet_since: Moment,
    /// The peer last took part of an upload at this time.
    uploaded: Option<Moment>,
    /// This sign was last seen at this time, and the peer has not been seen to work since.
    blame: Option<(Sign, Moment)>,
}

#[derive(Clone, Copy)]
struct Seen {
    since: Moment,
    tcp: Option<Tcp>,
}

impl Fault {
    /// A healthy peer is never quiet for this long, and the time has passed well before the deadline.
    fn patience(&self) -> Duration {
        self.timeout / 3
    }
}

/// A stream of logs or metrics gets no replies by design.
fn is_one_way(tcp: &Tcp) -> bool {
    tcp.segments_out / 4 > tcp.segments_in && tcp.acknowledged / u64::from(tcp.segments_out) < 1024
}

impl Watch {
    pub fn new(began: Moment, now: Moment) -> Self {
        Self {
            began,
            sockets: HashMap::new(),
            traffic: (0, 0),
            quiet_since: now,
            uploaded: None,
            blame: None,
        }
    }

    pub fn is_blamed(&self) -> bool {
        self.blame.is_some()
    }

    pub fn judge(&mut self, sample: &Sample, fault: Fault) -> Sign {
        let (acknowledged, received) = self.advance(sample, fault);
        let takes_upload = self.uploaded == Some(fault.now);
        self.blame.take_if(|(sign, seen)| {
            let works = match sign {
                Sign::ConnectsFail { .. } | Sign::NoHandshake { .. } => {
                    sample.attempts.succeeded > Some(*seen)
                }
                Sign::NoAcknowledgement { .. } => acknowledged > 0,
                Sign::NoLookupReply => fault.now - *seen > fault.timeout,
                _ => false,
            };
            works
                || takes_upload
                || received > 0
                || fault.now - *seen > SHORTEST_MEMORY.max(3 * fault.timeout)
        });
        let trouble = self.trouble(sample, fault);
        if let Some((sign, is_tied)) = trouble
            && (is_tied || self.is_blamed())
        {
            self.blame = Some((sign, fault.now));
        }
        let unread = self.streams().map(|tcp| tcp.unread).fold(0, u32::saturating_add);
        let harmless = match self.traffic {
            _ if unread > 0 && received == 0 => Sign::Unread { bytes: unread },
            (0, 0) => Sign::Idle,
            (sent, received) => Sign::Traffic { sent, received },
        };
        self.blame.map(|(sign, _)| sign).or(trouble.map(|(sign, _)| sign)).unwrap_or(harmless)
    }

    fn streams(&self) -> impl Iterator<Item = &Tcp> {
        self.sockets.values().filter_map(|seen| seen.tcp.as_ref())
    }

    /// Returns the bytes that have been acknowledged and received since the last sample.
    fn advance(&mut self, sample: &Sample, fault: Fault) -> (u64, u64) {
        let now = fault.now;
        let (before, mut gain) = (std::mem::take(&mut self.sockets), (0, 0));
        for Connection { inode, mut tcp, .. } in sample.connections.iter().copied() {
            let earlier = before.get(&inode);
            let old =
                earlier.and_then(|seen| seen.tcp).or(tcp.filter(|_| now == self.began)).unwrap_or_default();
            if let Some(tcp) = &mut tcp {
                let taken = tcp.acknowledged.saturating_sub(old.acknowledged);
                // The kernel of a hung server still fills the buffer of each new connection.
                let is_settled =
                    |seen: &Seen| seen.since == self.began || now - seen.since > fault.patience();
                if taken >= UPLOAD_BYTES && earlier.is_some_and(is_settled) {
                    self.uploaded = Some(now);
                }
                gain.0 += taken;
                gain.1 += tcp.received.saturating_sub(old.received);
                let is_unchanged = (tcp.acknowledged, tcp.received) == (old.acknowledged, old.received);
                tcp.spoke_last = tcp.spoke_last.or(old.spoke_last.filter(|_| is_unchanged));
            }
            self.sockets.insert(inode, Seen { since: earlier.map_or(now, |seen| seen.since), tcp });
        }
        self.traffic = (self.traffic.0.saturating_add(gain.0), self.traffic.1.saturating_add(gain.1));
        if gain.1 > 0 {
            self.quiet_since = now;
        }
        gain
    }

    /// Returns the strongest sign of a fault, and whether it is tied to the stuck work.
    fn trouble(
        &self,
        Sample { attempts, has_alternative, is_only_peer, .. }: &Sample,
        fault: Fault,
    ) -> Option<(Sign, bool)> {
        let has_worked = attempts.succeeded.is_some() || self.streams().any(|tcp| tcp.received > 0);
        // A peer that has never worked, such as one for telemetry, counts only if its trouble began with the fault.
        let began_with_it = |began: Moment| {
            began + SLACK >= fault.since && began <= fault.since.max(self.began) + fault.timeout
        };
        let is_recent =
            |began: Moment| !fault.is_of_listener && (*is_only_peer || fault.since - began < BACKGROUND);
        let is_tied = |began| began_with_it(began) || (has_worked && is_recent(began));
        let is_needed = |began| is_tied(began) && !has_alternative;
        // The peer is there while it replies on any connection, or takes an upload, which may be in bursts.
        let is_quiet = (self.quiet_since < fault.now || self.traffic.1 == 0)
            && self.uploaded.is_none_or(|time| fault.now - time >= fault.timeout);

        let keeps_failing = attempts.failures >= 2 && attempts.failed >= fault.since;
        let failing = Sign::ConnectsFail { count: attempts.failures, errno: attempts.errno };
        let of_attempts = keeps_failing.then(|| (failing, is_needed(attempts.failing_since)));
        let of_sockets = self.sockets.values().filter_map(|seen| {
            let Some(tcp) = &seen.tcp else {
                let stays = (fault.patience().min(Duration::from_secs(1))..LONGEST_LOOKUP)
                    .contains(&(fault.now - seen.since));
                // A proxy keeps an idle socket to its resolver.
                let is_new = !fault.is_of_listener || seen.since > self.began;
                return (stays && is_new).then(|| (Sign::NoLookupReply, began_with_it(seen.since)));
            };
            let Tcp { retransmits, pending: bytes, sent, .. } = *tcp;
            let is_stalled = retransmits >= 2 || fault.now - sent.max(tcp.delivered) >= fault.patience();
            match () {
                () if tcp.is_connecting => {
                    let began = if attempts.failures > 0 { attempts.failing_since } else { sent };
                    (retransmits > 0).then(|| (Sign::NoHandshake { retransmits }, is_needed(began)))
                }
                // The peer may be waiting for the client to read.
                () if tcp.unread > 0 => None,
                () if bytes > 0 && is_stalled => {
                    let sign = match tcp.is_window_closed {
                        true => Sign::ZeroWindow { bytes },
                        false => Sign::NoAcknowledgement { bytes, retransmits },
                    };
                    Some((sign, !is_one_way(tcp) && is_tied(sent)))
                }
                () if !is_quiet => None,
                () => self.awaits_reply(tcp, fault).then_some((Sign::NoReply { sent }, true)),
            }
        });
        let all =
            of_attempts.into_iter().chain(of_sockets).map(|(sign, is_tied)| (sign, is_tied && is_quiet));
        all.min_by_key(|(sign, is_tied)| (!is_tied, *sign))
    }

    /// A healthy idle connection whose client spoke last looks the same, but its send is older than the fault.
    fn awaits_reply(&self, tcp: &Tcp, fault: Fault) -> bool {
        let is_later = |other: &Tcp| {
            other.received > 0 && other.received_tick.wrapping_sub(tcp.sent_tick).cast_signed() > 0
        };
        // Each further caller makes the daemon send again, so the time of the latest send can be recent.
        let keeps_asking =
            tcp.segments_in >= REPLIES_OF_A_CONVERSATION && fault.now - self.quiet_since >= fault.patience();
        tcp.spoke_last == Some(true)
            && tcp.segments_out > 0
            && tcp.sent + SLACK >= fault.since
            && (fault.now - tcp.sent >= fault.patience() || keeps_asking)
            && !is_one_way(tcp)
            && !self.streams().any(is_later)
    }
}
