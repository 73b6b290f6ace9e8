//! What the agent has to say to the cluster. The writers bring the API up to it whenever they can, so an outage
//! leaves no backlog.

use super::clues::Clues;
use crate::{
    model::{ClosedReason, Degraded, Finding, Incident, SavedIncident, State as Life, bounded::Cache},
    util::lock,
};
use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, OnceLock},
    time::{Duration, Instant},
};
use tokio::sync::Notify;

#[derive(Clone, Default)]
pub(super) struct Contents {
    /// By ID. The ledger bounds them.
    pub open: BTreeMap<String, Arc<Incident>>,
    pub degraded: Vec<Degraded>,
    pub is_stopping: bool,
}

/// The IDs of the incidents that closed with nothing to show that their volume works.
struct Abandoned(Cache<String, ()>);

impl Default for Abandoned {
    fn default() -> Self {
        Self(Cache::new(4096))
    }
}

#[derive(Default)]
pub struct PendingUpdates {
    abandoned: Mutex<Abandoned>,
    contents: Mutex<Contents>,
    /// The clues of each open incident whose cause is unknown, by its ID.
    clues: Mutex<BTreeMap<String, Clues>>,
    inherited: Mutex<Vec<SavedIncident>>,
    stall_check: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
    lost_events: Mutex<u64>,
    is_stop_published: Mutex<bool>,
    pub(super) for_events: Notify,
    pub(super) for_lease: Notify,
}

impl PendingUpdates {
    fn change(&self, change: impl FnOnce(&mut Contents)) {
        change(&mut lock(&self.contents));
        self.for_events.notify_one();
        self.for_lease.notify_one();
    }

    pub fn post(&self, incident: &Incident, finding: &Finding) {
        match Clues::of(finding).filter(|_| incident.state != Life::Closed) {
            Some(clues) => lock(&self.clues).insert(incident.id.clone(), clues),
            None => lock(&self.clues).remove(&incident.id),
        };
        match incident.closed_reason {
            Some(ClosedReason::Abandoned) => lock(&self.abandoned).0.insert(incident.id.clone(), ()),
            _ => drop(lock(&self.abandoned).0.remove(&incident.id)),
        }
        self.change(|contents| match incident.state {
            // The fault has not ended, and stays as the last that is known.
            Life::Closed if incident.closed_reason == Some(ClosedReason::AgentStopped) => {}
            Life::Closed => drop(contents.open.remove(&incident.id)),
            Life::Open | Life::Update => {
                drop(contents.open.insert(incident.id.clone(), Arc::new(incident.clone())))
            }
        });
    }

    pub fn post_degraded(&self, degraded: &[Degraded]) {
        self.change(|contents| contents.degraded = degraded.to_vec());
    }

    pub fn inherit(&self, inherited: Vec<SavedIncident>) {
        *lock(&self.inherited) = inherited;
        self.for_events.notify_one();
    }

    /// `has_stalled` tells whether those who post here have stopped coming round, so that the contents may be old.
    pub fn depend_on(&self, has_stalled: impl Fn() -> bool + Send + Sync + 'static) {
        self.stall_check.get_or_init(|| Box::new(has_stalled));
    }

    /// Says that the agent stops, and waits up to `limit` for the API to have it.
    pub fn publish_stop(&self, limit: Duration) {
        self.change(|contents| contents.is_stopping = true);
        let start = Instant::now();
        while !*lock(&self.is_stop_published) && start.elapsed() < limit {
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Events whose incident ended before they could be posted, since the last call.
    pub fn take_lost(&self) -> u64 {
        std::mem::take(&mut lock(&self.lost_events))
    }

    pub(super) fn contents(&self) -> Contents {
        lock(&self.contents).clone()
    }

    pub(super) fn clues(&self, id: &str) -> Option<Clues> {
        lock(&self.clues).get(id).cloned()
    }

    pub(super) fn was_abandoned(&self, id: &String) -> bool {
        lock(&self.abandoned).0.get(id).is_some()
    }

    pub(super) fn inherited(&self) -> MutexGuard<'_, Vec<SavedIncident>> {
        lock(&self.inherited)
    }

    pub(super) fn is_stale(&self) -> bool {
        self.stall_check.get().is_some_and(|has_stalled| has_stalled())
    }

    pub(super) fn count_lost(&self, count: usize) {
        *lock(&self.lost_events) += count as u64;
    }

    pub(super) fn mark_stop_published(&self) {
        *lock(&self.is_stop_published) = true;
    }
}
