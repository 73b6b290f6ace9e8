//! Tracks whether the threads that detect, diagnose and publish are making progress.

use crate::{model::Moment, util};
use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

/// Each thread loops every few seconds. A scan of a node with many faults can take several seconds.
const STALLED_AFTER: Duration = Duration::from_secs(30);

/// Holds the time of a thread's latest loop, or zero if the thread has not started.
#[derive(Default)]
pub struct Heartbeat(AtomicU64);

impl Heartbeat {
    pub fn beat(&self) {
        self.0.store(util::now().0, Ordering::Relaxed);
    }

    fn last(&self) -> Option<Moment> {
        Some(Moment(self.0.load(Ordering::Relaxed))).filter(|last| last.0 != 0)
    }
}

#[derive(Default)]
pub struct Health {
    pub detect: Heartbeat,
    pub investigate: Heartbeat,
    pub publish: Heartbeat,
}

impl Health {
    fn heartbeats(&self) -> [(&'static str, &Heartbeat); 3] {
        [("detect", &self.detect), ("investigate", &self.investigate), ("publish", &self.publish)]
    }

    /// Returns the first thread that has stalled.
    pub fn stalled(&self, now: Moment) -> Option<&'static str> {
        let has_stalled =
            |heartbeat: &Heartbeat| heartbeat.last().is_some_and(|last| now - last >= STALLED_AFTER);
        self.heartbeats().into_iter().find(|(_, heartbeat)| has_stalled(heartbeat)).map(|(name, _)| name)
    }

    /// Readiness ignores data sources, the API server and the backend, so that they cannot stop a rollout.
    pub fn is_ready(&self) -> bool {
        self.heartbeats().iter().all(|(_, heartbeat)| heartbeat.last().is_some())
    }
}
