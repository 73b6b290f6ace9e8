//! Explains the waits in which no call is made. They come last, since another finding may explain them already.

mod attach;
mod blame;
mod leftovers;
mod mounts;

use super::{Explanation, finding::distinct, remedies};
use crate::model::{
    Cause, Diagnosis, Finding, Note, Root, Severity, Snapshot, StuckWork, Text, VolumeMount, plural,
    snapshot::Age,
};
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// What the rules of this family go by.
struct Scene<'a> {
    snapshot: &'a Snapshot,
    others: &'a [Finding],
    /// By pod: the other findings that have one of its volumes.
    by_pod: HashMap<&'a str, Vec<(&'a VolumeMount, &'a Finding)>>,
}

/// One finding, before what all have in common is added.
struct Draft<'a> {
    cause: Cause,
    /// Tells it from the others of its cause.
    subject: Text,
    waits: Vec<(&'a VolumeMount, Age)>,
    chain: Vec<Note>,
    related: Vec<&'a Finding>,
    explanation: Explanation,
}

pub fn findings(snapshot: &Snapshot, others: &[Finding]) -> Vec<Finding> {
    if snapshot.cluster.ages().next().is_none() {
        return Vec::new();
    }
    let mut by_pod: HashMap<_, Vec<_>> = HashMap::new();
    for finding in others {
        for (pod, place) in finding.uses.iter().filter_map(|place| Some((place.pod.as_ref()?, place))) {
            by_pod.entry(pod.uid.as_str()).or_default().push((place, finding));
        }
    }
    let scene = Scene { snapshot, others, by_pod };
    let drafts = [mounts::drafts(&scene), leftovers::lingering(&scene), leftovers::orphans(&scene)];
    drafts.into_iter().flatten().filter_map(|draft| draft.finish(snapshot)).collect()
}

impl<'a> Scene<'a> {
    fn findings_on(&self, place: &VolumeMount) -> Vec<&'a Finding> {
        let of_pod = place.pod.as_ref().and_then(|pod| self.by_pod.get(pod.uid.as_str()));
        of_pod
            .into_iter()
            .flatten()
            .filter(|(other, _)| other.is_same(place))
            .map(|(_, finding)| *finding)
            .collect()
    }

    fn is_unexplained(&self, place: &VolumeMount, age: &Age) -> bool {
        self.snapshot.is_due(age) && self.findings_on(place).is_empty()
    }
}

fn grouped<K: Ord, T>(items: impl Iterator<Item = T>, key: impl Fn(&T) -> K) -> BTreeMap<K, Vec<T>> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    items.for_each(|item| groups.entry(key(&item)).or_default().push(item));
    groups
}

/// `Pod shop/web-0`, or `3 pods`, and the one of two verbs that goes with it.
fn who<'a>(places: impl Iterator<Item = &'a VolumeMount>, [one, many]: [&str; 2]) -> String {
    match &distinct(places.filter_map(|place| place.pod.as_ref()))[..] {
        [pod] => format!("Pod {pod} {one}"),
        pods => format!("{} {many}", plural(pods.len(), "pod")),
    }
}

/// `volume pvc-1 (…)`, or `3 volumes`.
fn what<'a>(places: impl Iterator<Item = &'a VolumeMount>) -> String {
    match &distinct(places.map(|place| &place.volume))[..] {
        [volume] if volume.name.is_none() => volume.to_string(),
        [volume] => format!("volume {volume}"),
        volumes => plural(volumes.len(), "volume"),
    }
}

impl Draft<'_> {
    fn finish(self, snapshot: &Snapshot) -> Option<Finding> {
        let (explanation, places) = (self.explanation, || self.waits.iter().map(|(place, _)| *place));
        let severity = match () {
            () if explanation.expected => Severity::Info,
            () if explanation.holds_up => Severity::Critical,
            () => Severity::Warning,
        };
        let awaited =
            || snapshot.cluster.awaited.iter().filter(|wait| places().any(|place| *place == wait.place));
        let trouble = snapshot.cluster.trouble.iter().map(|trouble| Note::new("gap", trouble));
        Some(Finding {
            root: Root::Path(self.cause, self.subject),
            age: self.waits.iter().map(|(_, age)| *age).min_by_key(|age| age.since)?,
            ids: explanation.culprit.iter().filter_map(|culprit| culprit.pid).collect(),
            paths: distinct(places().map(|place| &place.path)),
            uses: distinct(places()),
            calls: Vec::new(),
            helpers: Vec::new(),
            failed_calls: Vec::new(),
            failed_helpers: Vec::new(),
            related: distinct(self.related.iter().map(|finding| &finding.root)),
            stuck: StuckWork {
                awaited: distinct(awaited().map(|wait| &wait.place)),
                awaits_attach: awaited().next().is_some() && awaited().all(|wait| wait.attach.is_some()),
                ..StuckWork::default()
            },
            diagnosis: Diagnosis {
                severity,
                progressing: false,
                cause: self.cause,
                summary: explanation.summary,
                culprit: explanation.culprit,
                holders: Vec::new(),
                victim_count: 0,
                victims: Vec::new(),
                blocked: BTreeSet::new(),
                pods: distinct(places().filter_map(|place| place.pod.as_ref())),
                volumes: distinct(places().map(|place| &place.volume)),
                chain: self.chain.into_iter().chain(explanation.last_link).collect(),
                evidence: explanation.evidence.into_iter().chain(trouble).collect(),
                remedy: remedies::in_safe_order(snapshot, explanation.remedy),
            },
        })
    }
}
