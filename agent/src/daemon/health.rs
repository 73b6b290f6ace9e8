//! Whether the threads that detect and diagnose are still getting round.

use crate::{model::Moment, util};
use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

/// Each comes round every few seconds at least. A look at a node in deep trouble can take several.
const STALLED_AFTER: Duration = Duration::from_secs(30);

/// When a thread last came round. Zero if it has not begun.
#[derive(Default)]
pub struct Pulse(AtomicU64);

impl Pulse {
    pub fn beat(&self) {
        self.0.store(util::now().0, Ordering::Relaxed);
    }

    fn last(&self) -> Option<Moment> {
        Some(Moment(self.0.load(Ordering::Relaxed))).filter(|last| last.0 != 0)
    }
}

#[derive(Default)]
pub struct Health {
    pub detect: Pulse,
    pub investigate: Pulse,
    pub publish: Pulse,
}

impl Health {
    fn pulses(&self) -> [(&'static str, &Pulse); 3] {
        [("detect", &self.detect), ("investigate", &self.investigate), ("publish", &self.publish)]
    }

    /// The first thread that has stalled.
    pub fn stalled(&self, now: Moment) -> Option<&'static str> {
        let has_stalled = |pulse: &Pulse| pulse.last().is_some_and(|last| now - last >= STALLED_AFTER);
        self.pulses().into_iter().find(|(_, pulse)| has_stalled(pulse)).map(|(name, _)| name)
    }

    /// A degraded sense, the API server and the backend make no difference: a rollout must not stop for them.
    pub fn is_ready(&self) -> bool {
        self.pulses().iter().all(|(_, pulse)| pulse.last().is_some())
    }
}
