//! Watches for mounts that are wrong although every call succeeded.
//!
//! Calls only say where to look. The tables are read afterwards, at a bounded share of the time and never per call,
//! and a state counts once it has lasted.

mod former;
mod leaks;
mod namespaces;
mod sightings;
mod table;

use super::{Gatherer, Pass, ThreadIndex};
use crate::{
    model::{
        Device, Moment, Operation, Syscall, Text, TimeoutKind,
        fairness::{FairCache, Tenant},
        faults::{BadState, StateKind},
        kubelet::VolumePath,
    },
    util::Unavailable,
};
use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
};

/// Draining a full node unmounts about 1,000 volumes.
const MAX_HISTORY: usize = 2048;
const MAX_RECENT: usize = 1024;

/// When a state began, and whether that is only when the agent first looked.
type Onset = (Moment, bool);

pub struct Mounts {
    pub node_namespace: Option<u32>,
    /// The latest successful mounts anywhere, oldest first.
    recent: VecDeque<Arc<Operation>>,
    /// By volume directory: the latest try to give it a filesystem.
    attempts: FairCache<Text, Arc<Operation>>,
    /// By volume directory, or else by path.
    unmounts: FairCache<Text, Arc<Operation>>,
    unmounted: FairCache<Device, Arc<Operation>>,
    onsets: HashMap<Text, (Onset, bool)>,
    former: former::FormerMounts,
    leaks: leaks::Suspects,
    namespaces: namespaces::Watchlist,
    table: table::Findings,
}

impl Default for Mounts {
    fn default() -> Self {
        Self {
            node_namespace: None,
            recent: VecDeque::new(),
            attempts: FairCache::new(MAX_HISTORY),
            unmounts: FairCache::new(MAX_HISTORY),
            unmounted: FairCache::new(MAX_HISTORY),
            onsets: HashMap::new(),
            former: former::FormerMounts::default(),
            leaks: leaks::Suspects::default(),
            namespaces: namespaces::Watchlist::default(),
            table: table::Findings::default(),
        }
    }
}

/// A path below kubelet's root, which is the same from every namespace, wherever that has the root.
fn key(path: &Text) -> Option<Text> {
    let root = VolumePath::parse(path)?.root;
    Some(Text::path([&path.as_bytes()[root.as_bytes().len()..]]))
}

/// The same for a CSI volume's staging or publishing directory.
fn csi_key(path: &Text) -> Option<Text> {
    VolumePath::parse(path).filter(VolumePath::is_csi_directory).and_then(|volume| key(&volume.mount_point))
}

impl Mounts {
    pub fn last_unmount(&self, target: &Text) -> Option<Arc<Operation>> {
        self.unmounts.get(&key(target).unwrap_or(target.clone())).cloned()
    }

    pub fn count(&self) -> Option<usize> {
        self.table.count
    }

    pub fn fuse_points(&self) -> Arc<BTreeMap<Device, VolumePath>> {
        Arc::clone(&self.table.fuse_points)
    }

    /// The latest successful mount that passes a test.
    pub fn latest(&self, test: impl Fn(&Operation) -> bool) -> Option<Arc<Operation>> {
        self.recent.iter().rev().find(|call| test(call)).cloned()
    }

    fn note(&mut self, call: Arc<Operation>) {
        let Some(subject) = call.subject() else { return };
        let (own_key, source_key) = (csi_key(subject), call.source.as_ref().and_then(csi_key));
        let tenant = Tenant::of(&call.caller);
        self.table.changed(call.ended.unwrap_or(call.started));
        if call.syscall == Syscall::Umount2 {
            if let Some(device) = call.device.filter(|_| key(subject).is_some()) {
                self.leaks.reconsider(device);
                self.unmounted.insert(tenant, device, Arc::clone(&call));
            }
            // Something was mounted there, even if that was before the agent started.
            if let Some(own_key) = own_key.filter(|own_key| self.attempts.get(own_key).is_none()) {
                self.attempts.insert(tenant, own_key, Arc::clone(&call));
            }
            return self.unmounts.insert(tenant, key(subject).unwrap_or(subject.clone()), call);
        }
        if let Some(own_key) = own_key.clone().filter(|own_key| Some(own_key) != source_key.as_ref()) {
            self.namespaces.wake(&own_key, call.started);
            self.attempts.insert(tenant, own_key, Arc::clone(&call));
        }
        if call.errno.is_none() {
            if (own_key.is_some() || source_key.is_some())
                && Some(call.caller.mount_ns) != self.node_namespace
            {
                self.namespaces.watch(call.caller.mount_ns, call.started);
            }
            self.recent.drain(..usize::from(self.recent.len() == MAX_RECENT));
            self.recent.push_back(call);
        }
    }

    /// When a state began: what was known at its first sight holds for as long as it is seen.
    fn onset(&mut self, subject: &Text, first_sight: Onset) -> Onset {
        let (onset, is_seen) = self.onsets.entry(subject.clone()).or_insert((first_sight, true));
        *is_seen = true;
        *onset
    }
}

impl Gatherer {
    /// Has the first passes look into every namespace, since what went wrong before the agent left no call.
    pub(super) fn survey_mounts(&mut self, thread_index: &ThreadIndex) {
        self.find_node_namespace(thread_index);
        let others =
            thread_index.namespaces().filter(|namespace| Some(*namespace) != self.mounts.node_namespace);
        self.mounts.namespaces.survey(others.collect());
    }

    fn find_node_namespace(&mut self, thread_index: &ThreadIndex) {
        self.mounts.node_namespace = thread_index
            .living(self.node.pid())
            .map(|thread| thread.mount_ns())
            .or(self.mounts.node_namespace);
    }

    /// True if there is something that a pass should look into.
    pub(super) fn watch_mounts(
        &mut self,
        changes: Vec<Arc<Operation>>,
        is_check_due: bool,
        cutoff: Moment,
    ) -> bool {
        changes.into_iter().for_each(|call| self.mounts.note(call));
        if is_check_due {
            self.check_table();
            self.check_leaks();
        }
        self.mounts.table.has_any()
            || self.mounts.leaks.has_ripe(cutoff)
            || self.mounts.namespaces.has_ripe(cutoff)
    }

    /// For a command that has one look: if the node seems to lack a mount, gets the newer table that it takes to
    /// confirm that, and returns true.
    pub fn await_second_opinion(&self) -> Result<bool, Unavailable> {
        if !self.mounts.namespaces.has_doubts() {
            return Ok(false);
        }
        self.node.read_mounts_anew()?;
        Ok(true)
    }

    /// Forgets the onsets of states that the last pass did not find.
    pub(super) fn forget_past_states(&mut self) {
        self.mounts.onsets.retain(|_, (_, is_seen)| std::mem::take(is_seen));
    }
}

impl Pass<'_> {
    pub(super) fn add_bad_states(&mut self) {
        self.gatherer.find_node_namespace(self.thread_index);
        // Says so if the table cannot be read.
        self.node_mounts();
        self.add_table_states();
        let unpropagated = self.add_namespace_states();
        self.add_leaks(&unpropagated);
    }

    /// `paths` name its volumes.
    fn add_state(
        &mut self,
        subject: Text,
        first_sight: Onset,
        kind: StateKind,
        call: Option<Arc<Operation>>,
        pids: Vec<u32>,
        paths: &[&Text],
    ) -> &mut BadState {
        let (since, is_lower_bound) = self.gatherer.mounts.onset(&subject, first_sight);
        let uses = self.uses_of(paths.iter().copied());
        let mut age = self.age(TimeoutKind::State, since, is_lower_bound, None, &uses);
        if is_lower_bound {
            // It is older than the agent. But it is no older than the namespace that holds it.
            let born =
                pids.first().and_then(|pid| self.thread_index.living(*pid)).map(|thread| thread.started());
            age.deadline = born
                .filter(|_| matches!(kind, StateKind::Leak { .. }))
                .map_or(since, |born| born + (age.deadline - since));
        }
        self.suspects.extend(pids.iter().take(64));
        self.snapshot.states.push_mut(BadState {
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
