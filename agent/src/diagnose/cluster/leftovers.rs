//! Explains a leftover volume: `unmount-not-attempted` while its pod is in the API, and `orphaned-volume` after that.

use super::{
    blame::blame,
    draft::Draft,
    phrases::{kubelet_log, what},
    scene::Scene,
};
use crate::{
    backend::api::Explanation,
    diagnose::{remedies, words::who},
    model::{Cause, HumanDuration, Note, Snapshot, Text, VolumeMount, cluster::Orphan, plural},
    util::grouped,
};

const MAX_LISTED: usize = 3;

fn uid(place: &VolumeMount) -> Text {
    place.pod.as_ref().map(|pod| pod.uid.as_str().into()).unwrap_or_default()
}

pub fn lingering<'a>(scene: &Scene<'a>) -> Vec<Draft<'a>> {
    let snapshot = scene.snapshot;
    let overdue =
        snapshot.cluster.lingering.iter().filter(|each| scene.is_unexplained(&each.place, &each.age));
    let blamed = overdue.map(|each| (each, blame(scene, &each.place.volume, None)));
    let groups = grouped(blamed, |(each, blame)| blame.key.clone().unwrap_or_else(|| uid(&each.place)));
    let draft = |(subject, group): (Text, Vec<_>)| {
        let (volumes, blames): (
            Vec<&'a crate::model::cluster::LingeringVolume>,
            Vec<super::blame::Blame<'a>>,
        ) = group.into_iter().unzip();
        let (first, blame, places) =
            (volumes[0], blames.into_iter().next()?, || volumes.iter().map(|each| &each.place));
        let keeps = format!("{} {} mounted", who(places(), ["still has", "still have"]), what(places()));
        let seen = if first.sees_calls { "no unmount has been seen" } else { "no thread is stuck on it" };
        let gone = HumanDuration(snapshot.clock.now - first.age.since);
        let evidence =
            [Note::new("containers", format!("the pod has had no process for {gone}, and {seen}"))];
        let mounts = places()
            .take(MAX_LISTED)
            .map(|place| Note::new("still-mounted", format!("{} is mounted", place.path)));
        Some(Draft {
            cause: Cause::UnmountNotAttempted,
            subject,
            waits: volumes.iter().map(|each| (&each.place, each.age)).collect(),
            chain: vec![Note::new("pod", &keeps)],
            explanation: Explanation {
                summary: format!(
                    "{keeps} although no container is left. No unmount has been seen.{}",
                    blame.sentence()
                ),
                holds_up: volumes.iter().any(|each| each.is_pod_deleted),
                last_link: blame.link(),
                evidence: evidence.into_iter().chain(mounts).chain(blame.evidence()).collect(),
                remedy: blame.remedy.into_iter().chain([kubelet_log(snapshot, &uid(&first.place))]).collect(),
                culprit: blame.culprit,
                ..Explanation::default()
            },
            related: blame.related,
        })
    };
    groups.into_iter().filter_map(draft).collect()
}

/// A reboot can leave hundreds of empty directories, which are one incident. A live mount is its pod's own incident.
pub fn orphans<'a>(scene: &Scene<'a>) -> Vec<Draft<'a>> {
    let overdue =
        scene.snapshot.cluster.orphans.iter().filter(|each| scene.is_unexplained(&each.place, &each.age));
    let groups = grouped(overdue, |orphan| orphan.mounted.is_some().then(|| uid(&orphan.place)));
    let draft = |(pod, orphans): (Option<Text>, Vec<&'a Orphan>)| Draft {
        cause: Cause::OrphanedVolume,
        explanation: explain_orphans(scene.snapshot, &orphans, pod.is_some()),
        subject: pod.unwrap_or_default(),
        waits: orphans.iter().map(|orphan| (&orphan.place, orphan.age)).collect(),
        chain: Vec::new(),
        related: Vec::new(),
    };
    groups.into_iter().map(draft).collect()
}

fn explain_orphans(snapshot: &Snapshot, orphans: &[&Orphan], is_mounted: bool) -> Explanation {
    let places = || orphans.iter().map(|orphan| &orphan.place);
    let state = |orphan: &&Orphan| match &orphan.mounted {
        Some(fstype) => Note::new("still-mounted", format!("{} has {fstype} mounted", orphan.place.path)),
        None => Note::new("not-mounted", format!("{} has nothing mounted", orphan.place.path)),
    };
    let first = &orphans[0].place.path;
    let csi_directory = first
        .as_bytes()
        .strip_suffix(b"/mount")
        .filter(|_| orphans[0].place.volume.plugin == Some("csi".into()));
    let remedy = match (is_mounted, csi_directory.map(Text::from)) {
        (true, _) => {
            let advice =
                "Unmount it. Never delete the directory recursively, because that would wipe the volume.";
            let unmount = remedies::unmount(snapshot, "--verbose", places().map(|place| &place.path), advice);
            unmount.map(|step| step.risking("Whatever still uses the volume at this path loses it."))
        }
        (false, Some(directory)) => {
            let (mount, directory) = (first.quoted(), directory.quoted());
            let command = format!(
                "{{ rmdir {mount} || ! test -e {mount}; }} && rm -f {directory}/vol_data.json && rmdir {directory}"
            );
            let step = remedies::on_node(
                snapshot,
                command,
                "Remove the directory. This stops if it holds data or a mount.",
            );
            Some(step.risking("Kubelet's record of the volume's driver and handle is lost."))
        }
        (false, None) => Some(remedies::on_node(
            snapshot,
            format!("rmdir {}", first.quoted()),
            "Remove the directory. This refuses if it holds data, which was then written to the node's own disk.",
        )),
    };
    let left = if is_mounted { "is still mounted" } else { "has left a directory with nothing mounted" };
    Explanation {
        summary: format!("{} gone, and {} {left}.", who(places(), ["is", "are"]), what(places())),
        last_link: Some(Note::new(
            "directory",
            format!("{} with no pod in the API and no process", plural(orphans.len(), "volume")),
        )),
        evidence: orphans.iter().take(MAX_LISTED).map(state).collect(),
        remedy: remedy.into_iter().chain([kubelet_log(snapshot, &uid(&orphans[0].place))]).collect(),
        ..Explanation::default()
    }
}
