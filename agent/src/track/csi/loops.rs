//! Counts the failures of kubelet's calls for each directory, and remembers the calls that kubelet gave up on.

use crate::{
    model::{
        Moment, Text,
        bounded::Cache,
        csi::{Call, Code, Failure, Outcome, Purpose},
        snapshot::Tries,
    },
    track::retries::GIVEN_UP_AFTER,
};
use std::sync::Arc;

const MAX_LOOPS: usize = 1024;

#[derive(Clone, Debug)]
pub struct FailedCall {
    /// This is the try that the failure's outcome belongs to.
    pub call: Arc<Call>,
    pub failure: Failure,
    /// The first try ended, and the latest began, at these times.
    pub first_ended: Moment,
    pub latest_started: Moment,
}

pub struct Loops {
    /// The key is a socket and a directory.
    failed: Cache<(Text, Option<Text>), FailedCall>,
    /// The driver's handlers of these calls may still run. Each call also has a loop.
    given_up: Vec<Arc<Call>>,
}

fn key_of(call: &Call) -> (Text, Option<Text>) {
    (call.socket.clone(), call.path().cloned())
}

impl Default for Loops {
    fn default() -> Self {
        Self { failed: Cache::new(MAX_LOOPS), given_up: Vec::new() }
    }
}

impl Loops {
    pub fn note(&mut self, call: &Arc<Call>, outcome: &Outcome) {
        // No pod waits for statistics, and many drivers cannot give them.
        if call.purpose() == Purpose::Statistics {
            return;
        }
        let key = key_of(call);
        let earlier = self.failed.remove(&key);
        let earlier = earlier.filter(|earlier| call.started - earlier.failure.tries.last <= GIVEN_UP_AFTER);
        if outcome.code != Code::ABORTED {
            self.given_up.retain(|other| !other.is_like(call));
        }
        if outcome.code == Code::OK {
            return;
        }
        if outcome.is_given_up() && self.given_up.len() < MAX_LOOPS {
            self.given_up.push(Arc::clone(call));
        }
        let tries = (earlier.as_ref()).map_or(Tries::once(call.started, outcome.time), |earlier| {
            earlier.failure.tries.again(outcome.time)
        });
        let first_ended = earlier.as_ref().map_or(outcome.time, |earlier| earlier.first_ended);
        let latest_started = call.started;
        let (call, failure) = match earlier {
            Some(FailedCall { call, failure, .. })
                if outcome.code == Code::ABORTED && failure.outcome.code != Code::ABORTED =>
            {
                (call, Failure { tries, aborted: failure.aborted.saturating_add(1), ..failure })
            }
            _ => (Arc::clone(call), Failure { outcome: outcome.clone(), tries, aborted: 0 }),
        };
        self.failed.insert(key, FailedCall { call, failure, first_ended, latest_started });
    }

    /// Forgets the calls that kubelet gave up on, and whose handlers have ended since.
    pub fn end_given_up(&mut self, has_ended: impl Fn(&Call) -> bool) {
        for call in self.given_up.extract_if(.., |call| has_ended(call)) {
            self.failed.remove(&key_of(&call));
        }
    }

    pub fn given_up(&self) -> impl Iterator<Item = &Arc<Call>> {
        self.given_up.iter()
    }

    /// Lists the active loops, oldest first. `is_being_tried` keeps a loop active during a long try.
    pub fn ongoing(&mut self, now: Moment, is_being_tried: impl Fn(&Call) -> bool) -> Vec<FailedCall> {
        self.failed
            .retain(|_, each| now - each.failure.tries.last <= GIVEN_UP_AFTER || is_being_tried(&each.call));
        self.given_up.retain(|call| self.failed.get(&key_of(call)).is_some());
        let mut all: Vec<_> = self.failed.iter().map(|(_, each)| each.clone()).collect();
        all.sort_by_key(|each| each.failure.tries.first);
        all
    }
}
