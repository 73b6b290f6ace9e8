//! Detects a pod that arrived while its volume was being unstaged.
//!
//! Kubelet starts to unstage a volume as soon as the last pod releases it, and finishes by removing the
//! staging directory. The driver's unmount can come at any time in between, or never.

use super::{
    activity::Activity,
    comparison::{Comparison, Disk, Mounted},
};
use crate::{
    cluster::KnownPod,
    model::{Operation, Text, cluster::Overlap, kubelet::VolumePath},
};
use std::collections::HashSet;

/// The volumes whose old staging directory was seen after one pod's arrival.
#[derive(Default)]
pub struct Sightings(HashSet<Text>);

impl Sightings {
    pub fn overlap(
        &mut self,
        comparison: &Comparison,
        pod: &KnownPod,
        disk: &Disk,
        activity: &Activity,
    ) -> Option<Overlap> {
        let unpublish = activity.unpublished.get(&disk.name).filter(|call| call.started <= pod.since)?;
        let earlier = unpublish.volume_path()?;
        let earlier_uid = earlier.pod_uid.as_ref().filter(|uid| **uid != pod.facts.pod.uid)?;
        // Only a positive result is remembered. A negative result may come from a table or history that is
        // out of date.
        if !self.0.contains(&disk.name) && has_old_staging(comparison, disk, &earlier.root, unpublish) {
            self.0.insert(disk.name.clone());
        }
        let directories = [&disk.hash, &disk.name];
        let restaged = (directories.into_iter().find_map(|each| activity.staged.get(each)))
            .filter(|time| **time > unpublish.started);
        // An unmount after a new try to stage the volume only cleans up that try.
        let unstage = directories.into_iter().find_map(|each| activity.unstaged.get(each)).filter(|call| {
            call.started >= unpublish.started && restaged.is_none_or(|time| *time > call.started)
        });
        if !self.0.contains(&disk.name) && unstage.is_none_or(|call| call.ended < Some(pod.since)) {
            return None;
        }
        // Once the new staging has begun, the overlap has passed without harm. While the old staging is still
        // mounted, a device check must be for another volume.
        let has_passed = match comparison.mounted().is_some_and(|mounted| mounted.staged.contains(&disk.hash))
        {
            true => restaged.is_some(),
            false => activity.device_work_after(pod.since).is_some(),
        };
        (!has_passed).then(|| Overlap {
            earlier_pod: comparison.names.pod(earlier_uid),
            unpublish: unpublish.clone(),
            unstage: unstage.cloned(),
        })
    }
}

/// Says whether the staging directory from before `unpublish` still exists although no pod uses it.
fn has_old_staging(comparison: &Comparison, disk: &Disk, root: &Text, unpublish: &Operation) -> bool {
    let below = format!("plugins/kubernetes.io/csi/{}/{}/globalmount", disk.csi.driver, disk.hash);
    let staging = VolumePath::parse(&Text::path([root.as_bytes(), below.as_bytes()]));
    let set_up = staging.and_then(|staging| comparison.names.files.set_up_at(&staging));
    let is_in_use =
        |mounted: &Mounted| mounted.by_pod.keys().any(|uid| mounted.fstype(uid, &disk.name).is_some());
    set_up.is_some_and(|time| comparison.clock.moment(time) < unpublish.started)
        && !comparison.mounted().is_some_and(is_in_use)
}
