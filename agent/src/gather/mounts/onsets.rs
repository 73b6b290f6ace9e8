//! Adds bad mount states to a snapshot, and remembers between scans when each state began.

use crate::{
    backend::api::Scan,
    model::{
        Moment, Operation, Text, TimeoutKind,
        faults::{BadState, StateKind},
    },
};
use std::{collections::HashMap, sync::Arc};

/// The time when a state began, and whether that time is only when the agent first saw the state.
pub type Onset = (Moment, bool);

/// A bad state that a scan has found.
pub struct Found<'a> {
    /// The subject identifies the state between scans.
    pub subject: Text,
    pub first_sight: Onset,
    pub kind: StateKind,
    /// The call that caused the state.
    pub call: Option<Arc<Operation>>,
    pub pids: Vec<u32>,
    /// These paths name the affected volumes.
    pub paths: Vec<&'a Text>,
}

/// The flag says that the present scan has found the state.
#[derive(Default)]
pub struct Onsets(HashMap<Text, (Onset, bool)>);

impl Onsets {
    /// Forgets the states that the last scan did not find.
    pub fn forget_past(&mut self) {
        self.0.retain(|_, (_, is_seen)| std::mem::take(is_seen));
    }

    /// A state keeps the onset from its first sighting for as long as scans find it.
    pub fn add<'s>(&mut self, scan: &'s mut Scan, found: Found) -> &'s mut BadState {
        let Found { subject, first_sight, kind, call, pids, paths } = found;
        let (onset, is_seen) = self.0.entry(subject.clone()).or_insert((first_sight, true));
        *is_seen = true;
        let (since, is_lower_bound) = *onset;
        let uses = scan.uses_of(paths.into_iter());
        let mut age = scan.age(TimeoutKind::State, since, is_lower_bound, None, &uses);
        if is_lower_bound {
            // The state is older than the agent, but a leak cannot be older than the namespace that holds it.
            let born = pids.first().and_then(|pid| scan.threads.living(*pid)).map(|thread| thread.started());
            age.deadline = born
                .filter(|_| matches!(kind, StateKind::Leak { .. }))
                .map_or(since, |born| born + (age.deadline - since));
        }
        scan.suspects.extend(pids.iter().take(64));
        scan.snapshot.states.push_mut(BadState {
            subject,
            age,
            uses,
            kind,
            call,
            pids,
            pinned_by: Vec::new(),
        })
    }
}
