//! Summarises what `why` has checked, and whether the node knows the subject at all.

use super::{mounts::Mounts, sources::Sources};
use crate::{
    host::MountTable,
    model::{Device, Scope, Subject, Volume, fuse::Traffic, kubelet::VolumePath},
};

pub struct Overview {
    pub scope: Scope,
    pub fuse: Vec<Traffic>,
    pub node_pid: u32,
    pub subject_known: bool,
    pub volume_mounted: Option<bool>,
}

/// Starts the API request that is needed to recognise the subject. This function does not wait.
pub fn ask_about(sources: &Sources, subject: Option<&Subject>) {
    if let Some(Subject::Volume(name)) = subject {
        sources.names.persistent_volume(name);
    }
}

pub fn overview(sources: &mut Sources, subject: Option<&Subject>, threads_seen: usize) -> Overview {
    let mounts = sources.node.mounts().unwrap_or_default();
    let volumes: Vec<_> = mounts
        .all()
        .iter()
        .filter(|mount| !mount.covered)
        .filter_map(|mount| VolumePath::parse(&mount.point))
        .collect();
    let fuse = traffic_on_node(sources, &mounts, usize::MAX);
    let volume_mounted = match subject {
        Some(Subject::Volume(name)) if !mounts.all().is_empty() => is_mounted(sources, name, &volumes),
        _ => None,
    };
    let subject_known = match subject {
        None | Some(Subject::Path(_)) => true,
        Some(Subject::Incident(_)) => false,
        Some(Subject::Pid(pid)) => sources.node.has_process(*pid),
        Some(Subject::PodUid(uid)) => {
            volumes.iter().any(|path| path.pod_uid.as_ref() == Some(uid))
                || sources.names.pod(uid).name.is_some()
        }
        Some(subject @ Subject::Pod { .. }) => {
            sources.names.named_pods().iter().any(|pod| subject.is_pod(pod))
        }
        Some(subject @ Subject::Volume(_)) => {
            volume_mounted == Some(true) || sources.names.is_awaited(subject)
        }
        Some(Subject::Claim { namespace, name }) => sources.names.has_claim(namespace.as_deref(), name),
    };
    Overview {
        scope: Scope {
            threads: threads_seen,
            mounts: mounts.all().len(),
            volumes: volumes.len(),
            fuse_connections: fuse.len(),
        },
        fuse,
        node_pid: sources.node.pid(),
        subject_known,
        volume_mounted,
    }
}

/// Returns `None` if the volume is not in the table but that proves nothing.
fn is_mounted(sources: &Sources, name: &str, mounted: &[VolumePath]) -> Option<bool> {
    let (subject, object) = (Subject::Volume(name.to_owned()), sources.names.persistent_volume(name));
    let hash = object.as_ref().and_then(|object| Some(object.csi.as_ref()?.handle_hash()));
    let is_its = |path: &VolumePath| {
        (hash.is_some() && path.handle_hash == hash) || subject.is_volume(&sources.names.of_path(path).volume)
    };
    match mounted.iter().any(is_its) {
        true => Some(true),
        false => {
            object.filter(|object| !object.is_invisible && !sources.names.is_in_use(object)).map(|_| false)
        }
    }
}

fn traffic(sources: &mut Sources, filesystems: &[Device]) -> Vec<Traffic> {
    sources.readers.all_mut().flat_map(|reader| reader.traffic(&sources.kernel, filesystems)).collect()
}

/// Gives the traffic of up to `most` of the node's filesystems that a daemon serves.
pub fn traffic_on_node(sources: &mut Sources, mounts: &MountTable, most: usize) -> Vec<Traffic> {
    let on_node = sources
        .kernel
        .filesystems()
        .filter(|each| each.has_daemon() && mounts.of_device(each.device).next().is_some());
    let connections: Vec<_> = on_node.map(|each| each.device).take(most).collect();
    traffic(sources, &connections)
}

/// Gives the traffic of up to `most` volumes that a daemon serves.
pub fn traffic_of_volumes(sources: &mut Sources, mounts: &Mounts, most: usize) -> Vec<(Volume, Traffic)> {
    let points = mounts.daemon_volumes();
    let traffic = traffic(sources, &points.keys().copied().take(most).collect::<Vec<_>>());
    let named = |traffic: Traffic| {
        Some((sources.names.of_path(points.get(&Device(traffic.connection))?).volume, traffic))
    };
    traffic.into_iter().filter_map(named).collect()
}

/// Learns the names of the volumes and pods that are there now, before kubelet deletes their files.
pub fn learn_names(sources: &Sources) {
    let mounts = sources.node.mounts().unwrap_or_default();
    mounts
        .all()
        .iter()
        .filter_map(|mount| VolumePath::parse(&mount.point))
        .take(4096)
        .for_each(|path| drop(sources.names.files.of_path(&path)));
}
