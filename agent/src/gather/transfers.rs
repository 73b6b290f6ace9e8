//! Counts the data that a process moves, without the bursts that only fill a socket's buffers.
//!
//! A hung server still accepts connections, and its kernel acknowledges megabytes on each. So the bytes that
//! a process moves while it opens a connection are held back. They count only if that connection closes
//! without stalling.

use crate::{
    kernel::{Activity, Socket},
    model::Moment,
};
use std::{collections::HashMap, ops::AddAssign, time::Duration};

const MAX_CONNECTIONS: usize = 256;
/// Socket buffers fill within this time. A connection that moves nothing for this long has stalled.
const SETTLING: Duration = Duration::from_millis(500);
/// A receiver can make a little more room once, without reading anything.
const ADVANCES_THAT_PROVE: u32 = 2;
/// A request for metadata sends at most a few times what it gets back.
const UPLOAD_RATIO: u64 = 8;

#[derive(Clone, Copy, Default)]
pub struct Bytes {
    /// The bytes through files, pipes and TCP connections, in both directions.
    pub all: u64,
    pub written: u64,
    pub uploaded: u64,
}

impl AddAssign for Bytes {
    fn add_assign(&mut self, more: Self) {
        self.all = self.all.wrapping_add(more.all);
        self.written = self.written.wrapping_add(more.written);
        self.uploaded = self.uploaded.wrapping_add(more.uploaded);
    }
}

struct Connection {
    counters: Socket,
    /// This is set until the connection has shown that its peer reads.
    trial: Option<Trial>,
}

struct Trial {
    opened: Moment,
    advanced: Moment,
    /// Only advances after the `SETTLING` time count.
    advances: u32,
    held: Bytes,
}

#[derive(Default)]
pub struct Transfers {
    /// The time of the last sample, and the bytes read and written by then.
    last: Option<(Moment, u64, u64)>,
    connections: HashMap<u64, Connection>,
    total: Bytes,
}

impl Transfers {
    /// Returns the total since the first sample.
    pub fn sample(&mut self, now: Moment, activity: &Activity) -> Bytes {
        let last = self.last.replace((now, activity.read, activity.written));
        let (then, read, written) = last.unwrap_or((now, activity.read, activity.written));
        let written = activity.written.saturating_sub(written);
        let all = activity.read.saturating_sub(read).saturating_add(written);
        let mut through_files = Some(Bytes { all, written, uploaded: 0 });

        let mut before = std::mem::take(&mut self.connections);
        for socket in activity.sockets.iter().take(MAX_CONNECTIONS) {
            if self.connections.contains_key(&socket.inode) {
                continue;
            }
            let mut connection = before.remove(&socket.inode).unwrap_or_else(|| match last {
                None => Connection { counters: *socket, trial: None },
                Some(_) => Connection::new(socket.inode, now),
            });
            let gain = connection.advance(*socket, now);
            match &mut connection.trial {
                Some(trial) if then - trial.opened < SETTLING => {
                    trial.held += gain;
                    trial.held += through_files.take().unwrap_or_default();
                }
                Some(trial) if gain.all == 0 || trial.advances + 1 < ADVANCES_THAT_PROVE => {
                    trial.advances += u32::from(gain.all > 0);
                }
                trial => {
                    *trial = None;
                    self.total += gain;
                }
            }
            self.connections.insert(socket.inode, connection);
        }
        let closed = before.into_values().filter_map(|connection| connection.trial);
        closed.filter(|trial| then - trial.advanced < SETTLING).for_each(|trial| self.total += trial.held);
        self.total += through_files.unwrap_or_default();
        self.total
    }
}

impl Connection {
    fn new(inode: u64, now: Moment) -> Self {
        let trial = Trial { opened: now, advanced: now, advances: 0, held: Bytes::default() };
        Self { counters: Socket { inode, acknowledged: 0, received: 0 }, trial: Some(trial) }
    }

    fn advance(&mut self, counters: Socket, now: Moment) -> Bytes {
        let before = std::mem::replace(&mut self.counters, counters);
        let sent = counters.acknowledged.saturating_sub(before.acknowledged);
        let received = counters.received.saturating_sub(before.received);
        let all = sent.saturating_add(received);
        self.trial.iter_mut().filter(|_| all > 0).for_each(|trial| trial.advanced = now);
        Bytes { all, written: 0, uploaded: if sent / UPLOAD_RATIO > received { sent } else { 0 } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Each second's sample is the MiB written so far, and each connection's inode and acknowledged MiB.
    fn moved(samples: &[(u64, &[(u64, u64)])]) -> u64 {
        let (mut transfers, mut total) = (Transfers::default(), Bytes::default());
        for (second, (written, sockets)) in (1..).zip(samples) {
            let socket =
                |(inode, sent): &(u64, u64)| Socket { inode: *inode, acknowledged: sent * MIB, received: 0 };
            let sockets = sockets.iter().map(socket).collect();
            let activity = Activity { written: written * MIB, sockets, ..Activity::default() };
            total = transfers.sample(Moment(second * 1_000_000_000), &activity);
        }
        total.all / MIB
    }

    #[test]
    fn retries_that_fill_a_buffer_and_stand_still_move_nothing() {
        let (first, second) = ([(1, 2)].as_slice(), [(2, 2)].as_slice());
        assert_eq!(moved(&[(0, &[]), (4, first), (4, first), (8, second), (8, second), (8, &[])]), 0);
    }

    #[test]
    fn a_connection_that_goes_on_counts_and_so_do_short_ones_that_finish() {
        assert_eq!(moved(&[(0, &[]), (0, &[(1, 1)]), (0, &[(1, 2)]), (0, &[(1, 3)]), (0, &[(1, 4)])]), 1);
        assert_eq!(moved(&[(0, &[]), (0, &[(1, 2)]), (0, &[(2, 2)]), (0, &[])]), 4);
        assert_eq!(moved(&[(0, &[(1, 9)]), (1, &[(1, 10)])]), 2);
    }
}
