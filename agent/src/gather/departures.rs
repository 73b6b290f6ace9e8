//! Notices when all the pods behind a retry loop have gone, so that no further try will come.

use crate::{
    backend::api::Scan,
    model::{HelperKind, Job, Moment, Text, VolumeMount, bounded::Cache, kubelet::VolumePath},
    names::Names,
};
use std::{
    cell::RefCell,
    collections::{BTreeSet, HashMap, HashSet},
};

const MAX_JOBS: usize = 1024;
const MAX_PODS: usize = 64;
const MAX_ROOTS: usize = 8;

/// A kubelet root and a pod's UID.
type PodAt = (Text, String);

pub struct Departures {
    jobs: Cache<Job, Interest>,
    /// The pods that have a directory under each kubelet root, or `None` if the read failed. Each scan reads
    /// a root once.
    listed: RefCell<HashMap<Text, Option<HashSet<String>>>>,
}

#[derive(Default)]
struct Interest {
    /// The pods that were there while the job was being tried.
    pods: BTreeSet<PodAt>,
    /// The time when the last of these pods was found gone.
    ended: Option<Moment>,
}

impl Default for Departures {
    fn default() -> Self {
        Self { jobs: Cache::new(MAX_JOBS), listed: RefCell::default() }
    }
}

fn pods(uses: &[VolumeMount]) -> impl Iterator<Item = PodAt> {
    uses.iter().filter_map(|each| Some((VolumePath::parse(&each.path)?.root, each.pod.as_ref()?.uid.clone())))
}

impl Departures {
    pub fn begin_scan(&mut self) {
        self.listed.get_mut().clear();
    }

    /// Returns `None` if the directories cannot be listed.
    fn has_directory(&self, names: &Names, (root, uid): &PodAt) -> Option<bool> {
        let mut listed = self.listed.borrow_mut();
        if listed.len() < MAX_ROOTS && !listed.contains_key(root) {
            listed.insert(root.clone(), names.files.pod_directories(root).ok());
        }
        Some(listed.get(root)?.as_ref()?.contains(uid))
    }

    /// Says whether any pod that uses a volume may still be on the node.
    pub fn has_a_pod(&self, names: &Names, uses: &[VolumeMount]) -> bool {
        pods(uses).any(|pod| self.has_directory(names, &pod) != Some(false))
    }

    /// Says whether the pods that a job was for have gone, so that no further try will come.
    pub fn has_ended(
        &mut self,
        scan: &Scan,
        job: Option<Job>,
        uses: &[VolumeMount],
        last_try: Moment,
    ) -> bool {
        job.is_some_and(|job| self.is_deserted(scan.names, &job, uses, last_try, scan.snapshot.clock.now))
    }

    /// Says whether a job's pods have all gone, with no try since. A pod that was never seen does not count.
    pub fn is_deserted(
        &mut self,
        names: &Names,
        job: &Job,
        uses: &[VolumeMount],
        last_try: Moment,
        now: Moment,
    ) -> bool {
        let mut interest = self.jobs.remove(job).unwrap_or_default();
        // Kubelet stops mounting for a pod that is deleted, but goes on unmounting for as long as it has a
        // directory.
        let is_there = |pod: &PodAt| {
            let is_deleted = job.0 != HelperKind::Unmount && names.is_deleted(&pod.1);
            self.has_directory(names, pod)
                .map(|has_one| has_one && !is_deleted)
                .or(is_deleted.then_some(false))
        };
        let room = MAX_PODS.saturating_sub(interest.pods.len());
        let current: Vec<_> = pods(uses).filter(|pod| is_there(pod) == Some(true)).collect();
        let is_wanted = !current.is_empty() || interest.pods.iter().any(|pod| is_there(pod) != Some(false));
        interest.pods.extend(current.into_iter().take(room));
        interest.ended = (!is_wanted && !interest.pods.is_empty()).then(|| interest.ended.unwrap_or(now));
        let is_deserted = interest.ended.is_some_and(|ended| last_try <= ended);
        self.jobs.insert(job.clone(), interest);
        is_deserted
    }
}
