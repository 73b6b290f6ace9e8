//! Holds what the cluster's rules go by: the snapshot, and the findings that were made before them.

use crate::model::{Finding, Snapshot, VolumeMount, snapshot::Age};
use std::collections::HashMap;

pub struct Scene<'a> {
    pub snapshot: &'a Snapshot,
    pub others: &'a [Finding],
    /// The key is a pod's UID, and the values are the other findings that have one of its volumes.
    by_pod: HashMap<&'a str, Vec<(&'a VolumeMount, &'a Finding)>>,
}

impl<'a> Scene<'a> {
    pub fn new(snapshot: &'a Snapshot, others: &'a [Finding]) -> Self {
        let mut by_pod: HashMap<_, Vec<_>> = HashMap::new();
        for finding in others {
            for (pod, place) in finding.uses.iter().filter_map(|place| Some((place.pod.as_ref()?, place))) {
                by_pod.entry(pod.uid.as_str()).or_default().push((place, finding));
            }
        }
        Self { snapshot, others, by_pod }
    }

    pub fn findings_on(&self, place: &VolumeMount) -> Vec<&'a Finding> {
        let of_pod = place.pod.as_ref().and_then(|pod| self.by_pod.get(pod.uid.as_str()));
        of_pod
            .into_iter()
            .flatten()
            .filter(|(other, _)| other.is_same(place))
            .map(|(_, finding)| *finding)
            .collect()
    }

    pub fn is_unexplained(&self, place: &VolumeMount, age: &Age) -> bool {
        self.snapshot.is_due(age) && self.findings_on(place).is_empty()
    }
}
