//! Compares what the cluster wants of this node with the mount table.
//!
//! A pod's conditions are only a reason to look: they also stay false while its image is pulled.

mod activity;
mod attach;
mod attach_error;
mod awaited;
mod leftovers;
mod overlap;
mod waiting;

use super::{Gatherer, Names, ThreadIndex};
use crate::{
    cluster::{Cluster, Csi},
    host::{MountTable, Node},
    model::{
        AttachMethod, Clock, Moment, Text, ThreadState, Timeouts, cgroup,
        cluster::{ClusterFacts, Kubelet},
        kubelet::VolumePath,
    },
    track::Symptoms,
    util,
};
use std::{
    cell::OnceCell,
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

const DEFAULT_ROOT: &str = "/var/lib/kubelet";
const MAX_ROOTS: usize = 4;

#[derive(Default)]
pub struct Watch {
    checked: Option<Moment>,
    facts: ClusterFacts,
    activity: activity::Activity,
    arrivals: awaited::Arrivals,
    leftovers: leftovers::Leftovers,
    /// The pods that have a process, and when that was.
    occupied: Option<(Moment, HashSet<String>)>,
    kubelet: Option<Kubelet>,
    roots: Vec<Text>,
}

/// One comparison.
struct Look<'a> {
    cluster: &'a Cluster,
    names: &'a Names,
    node: &'a Node,
    node_name: &'a Text,
    timeouts: &'a Timeouts,
    clock: Clock,
    sees_calls: bool,
    known_root: Option<Text>,
    /// The table is read only if some pod gives a reason to.
    mounted: OnceCell<Option<Mounted>>,
}

/// The volume directories that have a mount on or in them, with its type.
#[derive(Default)]
struct Mounted {
    by_pod: HashMap<String, Vec<(VolumePath, Text)>>,
    staged: HashSet<Text>,
    roots: Vec<Text>,
}

/// A CSI volume that may have to be attached and staged.
struct Disk<'a> {
    /// Of its directory in a pod.
    name: Text,
    /// The name of its staging directory.
    hash: Text,
    csi: &'a Csi,
    /// How a list of VolumeAttachments gives it. `None` if another node's having it is no obstacle.
    listed_as: Option<String>,
}

impl<'a> Disk<'a> {
    fn new(name: &str, csi: &'a Csi, listed_as: Option<String>) -> Self {
        Self { name: name.into(), hash: csi.handle_hash(), csi, listed_as }
    }
}

/// What tells a volume's directory from others of its pod, or from other staging directories.
fn directory_name(path: &VolumePath) -> Option<&Text> {
    path.handle_hash.as_ref().or(path.name.as_ref())
}

impl Mounted {
    fn new(table: &MountTable) -> Self {
        let mut mounted = Self::default();
        for mount in table.all().iter().filter(|mount| !mount.covered) {
            let Some(path) = VolumePath::parse(&mount.point) else { continue };
            if mounted.roots.len() < MAX_ROOTS && !mounted.roots.contains(&path.root) {
                mounted.roots.push(path.root.clone());
            }
            match path.pod_uid.clone() {
                Some(uid) => mounted.by_pod.entry(uid).or_default().push((path, mount.fstype.clone())),
                None => mounted.staged.extend(directory_name(&path).cloned()),
            }
        }
        mounted
    }

    fn of_pod(&self, uid: &str) -> &[(VolumePath, Text)] {
        self.by_pod.get(uid).map_or(&[], Vec::as_slice)
    }

    fn fstype(&self, uid: &str, name: &Text) -> Option<&Text> {
        self.of_pod(uid).iter().find(|(path, _)| path.name.as_ref() == Some(name)).map(|(_, fstype)| fstype)
    }
}

impl Look<'_> {
    fn mounted(&self) -> Option<&Mounted> {
        self.mounted.get_or_init(|| self.node.mounts().ok().map(|table| Mounted::new(&table))).as_ref()
    }

    fn root(&self) -> Text {
        let seen = self.mounted().and_then(|mounted| mounted.roots.first());
        seen.or(self.known_root.as_ref()).cloned().unwrap_or_else(|| DEFAULT_ROOT.into())
    }

    /// Questions start at half the timeout, so that their answers are in by the deadline.
    fn is_ripe(&self, since: Moment) -> bool {
        self.clock.now - since >= self.timeouts.of_cluster(None) / 2
    }
}

impl Watch {
    pub fn look_again(&mut self) {
        self.checked = None;
    }
}

impl Gatherer {
    pub(super) fn note_activity(&mut self, symptoms: &Symptoms) {
        if self.names.cluster.is_some() {
            self.cluster.activity.note(symptoms, util::now());
        }
    }

    pub fn cluster_trouble(&self) -> Vec<String> {
        let cluster = self.names.cluster.iter();
        cluster.flat_map(|cluster| [cluster.trouble(), cluster.trouble_with_writes()]).flatten().collect()
    }

    /// For a command that has one look: asks the API server all that the look will need.
    pub fn await_cluster(&mut self, limit: Duration) {
        let Some(cluster) = self.names.cluster.clone() else { return };
        let deadline = util::now() + limit;
        self.cluster.activity.began = None;
        cluster.settle(limit);
        // A look asks for the names of what it finds.
        self.snapshot(Symptoms::default());
        // Each answer can lead to a question: claim, volume, driver, node, attachments, the other node.
        for _ in 0..8 {
            cluster.settle(deadline - util::now());
            self.cluster.look_again();
            self.cluster_facts();
        }
    }

    pub(super) fn cluster_facts(&mut self) -> ClusterFacts {
        let (names, clock) = (Arc::clone(&self.names), util::clock());
        let Some(cluster) = &names.cluster else { return ClusterFacts::default() };
        let timeout = self.settings.timeouts.of_cluster(None);
        let interval = (timeout / 20).min(Duration::from_secs(1));
        let is_current = |checked| {
            clock.now - checked < interval
                && !self.cluster.facts.ages().any(|age| (checked..=clock.now).contains(&age.deadline))
        };
        if self.cluster.checked.is_some_and(is_current) {
            return self.cluster.facts.clone();
        }
        let (node, node_name, timeouts) =
            (Arc::clone(&self.node), self.settings.node_name.clone(), self.settings.timeouts.clone());
        let look = Look {
            cluster,
            names: &names,
            node: &node,
            node_name: &node_name,
            timeouts: &timeouts,
            clock,
            sees_calls: self.inspector.status().probes.calls != AttachMethod::Off,
            known_root: self.cluster.roots.first().cloned(),
            mounted: OnceCell::new(),
        };
        let watch = &mut self.cluster;
        let awaited = watch.arrivals.awaited(&look, &mut watch.activity);
        let mut suspects = watch.leftovers.suspects(&look, &mut watch.roots);
        if !(awaited.is_empty() && suspects.is_empty()) {
            self.count_heads(clock.now, timeout / 8);
        }
        let watch = &mut self.cluster;
        if let Some((counted, occupied)) = &watch.occupied {
            suspects.retain(|suspect| !watch.leftovers.is_alive(suspect, occupied, *counted));
        }
        let (lingering, orphans) = watch.leftovers.describe(&look, suspects, &watch.activity);
        watch.checked = Some(clock.now);
        watch.facts =
            ClusterFacts { awaited, lingering, orphans, kubelet: watch.kubelet, trouble: cluster.trouble() };
        watch.facts.clone()
    }

    /// Finds which pods have a process, and how kubelet is.
    fn count_heads(&mut self, now: Moment, max_age: Duration) {
        if self.cluster.occupied.as_ref().is_some_and(|(counted, _)| now - *counted < max_age) {
            return;
        }
        let threads = self.sweep(true, &mut Vec::new());
        let thread_index = ThreadIndex::new(&threads);
        let cgroups: HashMap<_, _> =
            thread_index.leaders().map(|thread| (thread.cgroup_id(), thread)).collect();
        let pods = cgroups.values().filter_map(|thread| cgroup::pod_uid(&self.inspector.cgroup(thread)));
        self.cluster.occupied = Some((now, pods.collect()));
        let state = |pid| {
            thread_index.living(pid).filter(|thread| thread.comm() == *"kubelet")?;
            thread_index
                .process(pid)
                .iter()
                .map(|thread| thread.state())
                .max()
                .filter(|state| *state != ThreadState::Zombie)
        };
        let pid = self.node.pid();
        let gone = self.cluster.kubelet.map(|earlier| Kubelet { state: None, ..earlier });
        self.cluster.kubelet = state(pid).map(|state| Kubelet { pid, state: Some(state) }).or(gone);
    }
}
