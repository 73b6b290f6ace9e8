//! Adds a wrong state of the mounts to a snapshot, and remembers from scan to scan when each state began.

use crate::{
    backend::api::Scan,
    model::{
        Moment, Operation, Text, TimeoutKind,
        faults::{BadState, StateKind},
    },
};
use std::{collections::HashMap, sync::Arc};

/// This is when a state began, and whether that is only when the agent first saw it.
pub type Onset = (Moment, bool);

/// A scan has found this state.
pub struct Found<'a> {
    /// This tells the state from the others of its kind.
    pub subject: Text,
    pub first_sight: Onset,
    pub kind: StateKind,
    /// This call brought the state about.
    pub call: Option<Arc<Operation>>,
    pub pids: Vec<u32>,
    /// These name its volumes.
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

    /// What was known of a state's onset at its first sight holds for as long as it is seen.
    pub fn add<'s>(&mut self, scan: &'s mut Scan, found: Found) -> &'s mut BadState {
        let Found { subject, first_sight, kind, call, pids, paths } = found;
        let (onset, is_seen) = self.0.entry(subject.clone()).or_insert((first_sight, true));
        *is_seen = true;
        let (since, is_lower_bound) = *onset;
        let uses = scan.uses_of(paths.into_iter());
        let mut age = scan.age(TimeoutKind::State, since, is_lower_bound, None, &uses);
        if is_lower_bound {
            // It is older than the agent. But it is no older than the namespace that holds it.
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
