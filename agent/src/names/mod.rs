//! Names pods, volumes and drivers from kubelet's files and from the API server's cached answers. It never waits for
//! the API server.

mod drivers;
mod roles;
mod sockets;

use crate::{
    cluster::{Cluster, Csi, Fact, KnownPod, Migrated, PersistentVolume, PodFacts, SOON, Source, Stage},
    host::{KubeletFiles, Node},
    kernel::Listeners,
    model::{
        Pod, Subject, Text, Volume, VolumeMount, cgroup, kubelet::VolumePath, redact, snapshot::Process,
    },
};
use std::{net::IpAddr, sync::Arc};

/// The directories of the volumes that kubelet fills by itself.
const LOCAL_PLUGINS: [&str; 6] =
    ["secret", "configmap", "projected", "downward-api", "empty-dir", "git-repo"];

pub struct Names {
    pub files: KubeletFiles,
    pub cluster: Option<Arc<Cluster>>,
    pub sockets: sockets::Sockets,
    pub drivers: drivers::Drivers,
    node: Arc<Node>,
}

/// Fills in missing fields from a PersistentVolume. Values that came from the node are kept.
pub fn describe(volume: &mut Volume, object: &PersistentVolume) {
    let name = object.name.as_str();
    let (csi, claim, known) = (object.csi.as_ref(), object.claim.as_ref(), std::mem::take(volume));
    *volume = Volume {
        name: known.name.or(Some(name.into())),
        plugin: known.plugin.or(object.plugin.clone()),
        driver: known.driver.or(csi.map(|csi| csi.driver.as_str().into())),
        handle: known.handle.or(csi.map(|csi| redact::source(csi.volume_handle.as_bytes()))),
        pv: Some(name.into()),
        pvc: claim.map(|claim| claim.name.as_str().into()).or(known.pvc),
        pvc_namespace: claim.map(|claim| claim.namespace.as_str().into()).or(known.pvc_namespace),
        storage_class: object.storage_class.as_deref().map(Text::from),
    };
}

pub fn describe_migrated(Migrated { directory, csi, .. }: &Migrated) -> Volume {
    Volume {
        name: Some(directory.as_str().into()),
        plugin: Some("csi".into()),
        driver: Some(csi.driver.as_str().into()),
        handle: Some(redact::source(csi.volume_handle.as_bytes())),
        ..Volume::default()
    }
}

impl Names {
    pub fn new(node: Arc<Node>, cluster: Option<Arc<Cluster>>, listeners: Listeners) -> Self {
        let (files, sockets) =
            (KubeletFiles::new(Arc::clone(&node)), sockets::Sockets::new(listeners, Arc::clone(&node)));
        Self { files, cluster, sockets, drivers: Default::default(), node }
    }

    /// Names the Service or the pod that has an address.
    pub fn of_address(&self, address: IpAddr) -> Option<Text> {
        self.cluster.as_ref().filter(|_| !address.is_loopback())?.lookups.owner_of(address).map(Text::from)
    }

    fn facts(&self, uid: &str) -> Option<Arc<PodFacts>> {
        self.cluster.as_ref()?.pods.get(uid)
    }

    pub fn pod(&self, uid: &str) -> Pod {
        self.facts(uid).map_or_else(|| self.files.pod(uid), |facts| facts.pod.clone())
    }

    /// Says whether the API server reports a pod as deleted, or as being deleted.
    pub fn is_deleted(&self, uid: &str) -> bool {
        let is_live = || self.cluster.as_ref().is_some_and(|cluster| cluster.pods.is_live(uid));
        self.facts(uid).is_some_and(|facts| facts.is_deleted || !is_live())
    }

    /// Returns `None` for a pod that is deleted or unknown.
    pub fn stage(&self, uid: &str) -> Option<Stage> {
        self.facts(uid).filter(|_| !self.is_deleted(uid)).map(|facts| facts.stage)
    }

    /// Names the pod and the container that own a cgroup.
    pub fn of_cgroup(&self, path: &Text) -> (Option<Pod>, Option<Text>) {
        let Some(uid) = cgroup::pod_uid(path) else { return (None, None) };
        let container = self.facts(&uid).and_then(|facts| {
            let found = facts.containers.iter().find(|(id, _)| !id.is_empty() && path.as_str().contains(id));
            found.map(|(_, name)| name.clone())
        });
        (Some(self.pod(&uid)), container)
    }

    pub fn image(&self, process: &Process) -> Option<Text> {
        let (facts, container) = (self.facts(&process.pod.as_ref()?.uid)?, process.container.as_ref()?);
        facts.images.iter().find(|(name, _)| name == container).map(|(_, image)| image.clone())
    }

    pub fn named_pods(&self) -> Vec<Pod> {
        let in_api = self.cluster.iter().flat_map(|cluster| cluster.pods.select(|_| true));
        in_api.map(|known| known.facts.pod.clone()).chain(self.files.named_pods()).collect()
    }

    /// Lists the pods on this node that use a claim.
    fn claimants(&self, namespace: Option<&str>, name: &str) -> Vec<KnownPod> {
        let has_it = |pod: &PodFacts| {
            namespace.is_none_or(|namespace| namespace == pod.namespace())
                && pod.claims().any(|claim| claim == name)
        };
        self.cluster.as_ref().map(|cluster| cluster.pods.select(has_it)).unwrap_or_default()
    }

    /// Says whether a pod on this node uses the claim.
    pub fn has_claim(&self, namespace: Option<&str>, name: &str) -> bool {
        !self.claimants(namespace, name).is_empty()
    }

    /// Returns `None` until the object has been fetched. The first call starts the fetch.
    pub fn persistent_volume(&self, name: &str) -> Option<Arc<PersistentVolume>> {
        self.cluster.as_ref()?.lookups.volume(name).known()
    }

    /// Says whether a running pod on this node uses the volume. Some drivers provide a volume with no mount.
    pub fn is_in_use(&self, volume: &PersistentVolume) -> bool {
        let mut pods =
            volume.claim.iter().flat_map(|claim| self.claimants(Some(&claim.namespace), &claim.name));
        pods.any(|pod| matches!(pod.facts.stage, Stage::Running | Stage::Stopping))
    }

    /// Says whether a starting pod uses this volume.
    pub fn is_awaited(&self, subject: &Subject) -> bool {
        !self.starting_with(|name, _| *subject == Subject::Volume(name.to_owned())).is_empty()
    }

    /// Names the volume at a path, and the pod that owns the path.
    pub fn of_path(&self, path: &VolumePath) -> VolumeMount {
        self.complete(self.files.of_path(path))
    }

    /// Works like `of_path`. For a staging path, it also lists every pod that uses the volume or is about to.
    pub fn all_of_path(&self, path: &VolumePath) -> Vec<VolumeMount> {
        let mut uses: Vec<_> =
            self.files.all_of_path(path).into_iter().map(|each| self.complete(each)).collect();
        if path.pod_uid.is_some() {
            return uses;
        }
        // A pod gets its directory only after the volume is staged.
        let is_this_volume = |name: &str, csi: Option<&Csi>| match (csi, &path.handle_hash) {
            (Some(csi), Some(hash)) => {
                path.driver.as_ref().is_some_and(|driver| *driver == *csi.driver)
                    && *hash == csi.handle_hash()
            }
            _ => path.name.as_ref().is_some_and(|own| own == name),
        };
        for (pod, volume) in self.starting_with(is_this_volume) {
            if let Some(own) = uses.first_mut().filter(|own| own.volume.pv.is_none()) {
                own.volume = volume.clone();
            }
            let name = volume.name.clone().unwrap_or_default();
            let plugin = volume.plugin.as_ref().map_or("csi", Text::as_str);
            let place = VolumeMount {
                path: VolumePath::publishing(&path.root, &pod.uid, plugin, &name),
                pod: Some(pod),
                volume,
            };
            if !uses.iter().any(|each| each.is_same(&place)) {
                uses.push(place);
            }
        }
        uses
    }

    /// Lists the volumes of starting pods that pass `test`.
    fn starting_with(&self, test: impl Fn(&str, Option<&Csi>) -> bool) -> Vec<(Pod, Volume)> {
        let Some(cluster) = &self.cluster else { return Vec::new() };
        let mut found = Vec::new();
        for facts in cluster.pods.select(PodFacts::is_starting).into_iter().map(|known| known.facts) {
            for name in facts
                .claims()
                .filter_map(|claim| cluster.lookups.volume_of(facts.namespace(), claim, SOON).known())
            {
                if let Fact::Known(object) = cluster.lookups.volume(&name)
                    && test(&name, object.csi.as_ref())
                {
                    let mut volume = Volume::default();
                    describe(&mut volume, &object);
                    found.push((facts.pod.clone(), volume));
                }
            }
            let own = facts.migrated().filter(|own| test(&own.directory, Some(&own.csi)));
            found.extend(own.map(|own| (facts.pod.clone(), describe_migrated(own))));
        }
        found.sort();
        found
    }

    fn complete(&self, mut place: VolumeMount) -> VolumeMount {
        let Some(cluster) = &self.cluster else { return place };
        let facts = place.pod.as_ref().and_then(|pod| cluster.pods.get(&pod.uid));
        place.pod = facts.as_ref().map(|facts| facts.pod.clone()).or(place.pod);
        let volume = &mut place.volume;
        let Some(name) = volume.name.clone() else {
            // A staging path does not name its volume. Once the last pod has gone, only the API knows the
            // name.
            let staged = VolumePath::parse(&place.path)
                .and_then(|path| cluster.lookups.staged_at(&path.driver?, &path.handle_hash?));
            if let Some(object) = staged.and_then(|name| cluster.lookups.volume(&name).known()) {
                describe(volume, &object);
            }
            return place;
        };
        if let Some(own) = facts.iter().flat_map(|facts| facts.migrated()).find(|own| name == *own.directory)
        {
            *volume = describe_migrated(own);
            return place;
        }
        // A directory is named after the pod's own volume, or else after a PersistentVolume.
        let own = facts.iter().flat_map(|facts| &facts.volumes).find(|own| name == *own.name);
        let is_local = volume.plugin.as_ref().is_some_and(|plugin| LOCAL_PLUGINS.contains(&plugin.as_str()));
        match own.map(|own| &own.source) {
            Some(Source::Inline { driver, .. }) => {
                volume.driver = volume.driver.take().or(driver.as_deref().map(Text::from));
            }
            Some(Source::Local | Source::Migrated(_)) => {}
            _ if is_local || (facts.is_none() && volume.pv.is_none()) => {}
            _ => {
                if let Fact::Known(object) = cluster.lookups.volume(name.as_str()) {
                    describe(volume, &object);
                }
            }
        }
        place
    }
}
