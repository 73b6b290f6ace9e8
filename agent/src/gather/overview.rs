//! What `why` says that it looked at, and whether the node knows its subject at all.

use super::Gatherer;
use crate::{
    host::MountTable,
    model::{Device, Scope, Subject, Volume, fuse::Traffic, kubelet::VolumePath},
    util,
};

pub struct Overview {
    pub scope: Scope,
    pub fuse: Vec<Traffic>,
    pub node_pid: u32,
    pub subject_known: bool,
    pub volume_mounted: Option<bool>,
}

impl Gatherer {
    /// Has the API server asked for what it takes to recognise the subject. It does not wait.
    pub fn ask_about(&self, subject: Option<&Subject>) {
        if let Some(Subject::Volume(name)) = subject {
            self.names.persistent_volume(name);
        }
    }

    /// Has the next snapshot look at every thread and every filesystem's health, whatever the last one found.
    pub fn look_closely(&mut self) {
        self.troubled = true;
        self.cluster.look_again();
        self.inspector.list_filesystems(util::now());
    }

    pub fn overview(&mut self, subject: Option<&Subject>) -> Overview {
        let mounts = self.node.mounts().unwrap_or_default();
        let volumes: Vec<_> = mounts
            .all()
            .iter()
            .filter(|mount| !mount.covered)
            .filter_map(|mount| VolumePath::parse(&mount.point))
            .collect();
        let fuse = self.fuse_on_node(&mounts, usize::MAX);
        let volume_mounted = match subject {
            Some(Subject::Volume(name)) if !mounts.all().is_empty() => self.is_mounted(name, &volumes),
            _ => None,
        };
        let subject_known = match subject {
            None | Some(Subject::Path(_)) => true,
            Some(Subject::Incident(_)) => false,
            Some(Subject::Pid(pid)) => self.node.has_process(*pid),
            Some(Subject::PodUid(uid)) => {
                volumes.iter().any(|path| path.pod_uid.as_ref() == Some(uid))
                    || self.names.pod(uid).name.is_some()
            }
            Some(subject @ Subject::Pod { .. }) => {
                self.names.named_pods().iter().any(|pod| subject.is_pod(pod))
            }
            Some(subject @ Subject::Volume(_)) => {
                volume_mounted == Some(true) || self.names.is_awaited(subject)
            }
            Some(Subject::Claim { namespace, name }) => self.names.has_claim(namespace.as_deref(), name),
        };
        Overview {
            scope: Scope {
                threads: self.threads_seen,
                mounts: mounts.all().len(),
                volumes: volumes.len(),
                fuse_connections: fuse.len(),
            },
            fuse,
            node_pid: self.node.pid(),
            subject_known,
            volume_mounted,
        }
    }

    /// `None` if its absence from the table says nothing.
    fn is_mounted(&self, name: &str, mounted: &[VolumePath]) -> Option<bool> {
        let (subject, object) = (Subject::Volume(name.to_owned()), self.names.persistent_volume(name));
        let hash = object.as_ref().and_then(|object| Some(object.csi.as_ref()?.handle_hash()));
        let is_its = |path: &VolumePath| {
            (hash.is_some() && path.handle_hash == hash)
                || subject.is_volume(&self.names.of_path(path).volume)
        };
        match mounted.iter().any(is_its) {
            true => Some(true),
            false => {
                object.filter(|object| !object.is_invisible && !self.names.is_in_use(object)).map(|_| false)
            }
        }
    }

    pub(super) fn fuse_on_node(&mut self, mounts: &MountTable, most: usize) -> Vec<Traffic> {
        let on_node = self
            .inspector
            .filesystems()
            .filter(|each| each.is_fuse() && mounts.of_device(each.device).next().is_some());
        let connections: Vec<_> = on_node.map(|each| each.device).take(most).collect();
        self.inspector.fuse_traffic(connections.into_iter())
    }

    /// As of the last change that was seen.
    pub fn mount_count(&self) -> Option<usize> {
        self.mounts.count()
    }

    /// The traffic of up to `most` connections that back a volume.
    pub fn fuse_volumes(&mut self, most: usize) -> Vec<(Volume, Traffic)> {
        let points = self.mounts.fuse_points();
        let traffic = self.inspector.fuse_traffic(points.keys().copied().take(most));
        let named = |traffic: Traffic| {
            Some((self.names.of_path(points.get(&Device(traffic.connection))?).volume, traffic))
        };
        traffic.into_iter().filter_map(named).collect()
    }

    /// Learns the names of the volumes and pods that are there now, before kubelet deletes their files.
    pub fn learn_names(&self) {
        let mounts = self.node.mounts().unwrap_or_default();
        mounts
            .all()
            .iter()
            .filter_map(|mount| VolumePath::parse(&mount.point))
            .take(4096)
            .for_each(|path| drop(self.names.files.of_path(&path)));
    }
}
