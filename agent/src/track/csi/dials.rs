//! Counts kubelet's tries to reach a driver that do not get as far as a call.

use super::MAX_SOCKETS;
use crate::{
    model::{Errno, Moment, Text, bounded::Cache, snapshot::Tries},
    track::retries::GIVEN_UP_AFTER,
};
use std::collections::BTreeMap;

#[derive(Clone, Debug)]
pub struct DialTrouble {
    pub socket: Text,
    /// This is `None` if the latest try connected, and the driver said nothing.
    pub errno: Option<Errno>,
    pub tries: Tries,
    /// This is the listener's PID, if a connection is still waiting for it.
    pub awaited: Option<u32>,
}

pub struct Dials(Cache<Text, DialTrouble>);

impl Default for Dials {
    fn default() -> Self {
        Self(Cache::new(MAX_SOCKETS))
    }
}

impl Dials {
    pub fn fail(&mut self, socket: Text, errno: Option<Errno>, started: Moment, ended: Moment) {
        let earlier = self.0.remove(&socket).filter(|earlier| started - earlier.tries.last <= GIVEN_UP_AFTER);
        let tries = earlier.map_or(Tries::once(started, ended), |earlier| earlier.tries.again(ended));
        self.0.insert(socket.clone(), DialTrouble { socket, errno, tries, awaited: None });
    }

    pub fn clear(&mut self, socket: &Text) {
        self.0.remove(socket);
    }

    /// `waiting` has the socket, the start and the listener of each connection that the driver has not answered yet.
    pub fn ongoing(
        &mut self,
        now: Moment,
        cutoff: Moment,
        waiting: Vec<(Text, Moment, u32)>,
    ) -> Vec<DialTrouble> {
        self.0.retain(|_, trouble| now - trouble.tries.last <= GIVEN_UP_AFTER);
        let mut all: BTreeMap<_, _> =
            self.0.iter().map(|(socket, trouble)| (socket.clone(), trouble.clone())).collect();
        // Every healthy connection is unanswered for a moment.
        for (socket, started, listener) in waiting.into_iter().filter(|(_, started, _)| *started <= cutoff) {
            let tries = all.get(&socket).map_or(Tries::once(started, now), |earlier| Tries {
                first: earlier.tries.first.min(started),
                ..earlier.tries.again(now)
            });
            all.insert(socket.clone(), DialTrouble { socket, errno: None, tries, awaited: Some(listener) });
        }
        all.into_values().filter(|trouble| trouble.tries.first <= cutoff).collect()
    }
}
