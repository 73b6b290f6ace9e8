//! Holds the inputs for one comparison of the cluster's desired state with the node's mount table.

use crate::{
    cluster::{Cluster, Csi},
    host::{MountTable, Node},
    model::{Clock, Moment, Text, Timeouts, kubelet::VolumePath, redact},
    names::Names,
};
use std::{
    cell::OnceCell,
    collections::{HashMap, HashSet},
};

pub const DEFAULT_ROOT: &str = "/var/lib/kubelet";
const MAX_MESSAGE_BYTES: usize = 1024;
const MAX_ROOTS: usize = 4;

pub struct Comparison<'a> {
    pub cluster: &'a Cluster,
    pub names: &'a Names,
    pub node: &'a Node,
    pub node_name: &'a Text,
    pub timeouts: &'a Timeouts,
    pub clock: Clock,
    pub sees_calls: bool,
    pub known_root: Option<Text>,
    /// The mount table is read only if a pod needs checking.
    pub mounted: OnceCell<Option<Mounted>>,
}

/// The volume directories that have a mount on or in them, each with the filesystem type.
#[derive(Default)]
pub struct Mounted {
    pub by_pod: HashMap<String, Vec<(VolumePath, Text)>>,
    pub staged: HashSet<Text>,
    pub roots: Vec<Text>,
}

/// A CSI volume that may have to be attached and staged.
pub struct Disk<'a> {
    /// The name of the volume's directory in a pod.
    pub name: Text,
    /// The name of the volume's staging directory.
    pub hash: Text,
    pub csi: &'a Csi,
    /// The volume's key in the list of VolumeAttachments, or `None` if several nodes may attach the volume.
    pub listed_as: Option<String>,
}

impl<'a> Disk<'a> {
    pub fn new(name: &str, csi: &'a Csi, listed_as: Option<String>) -> Self {
        Self { name: name.into(), hash: csi.handle_hash(), csi, listed_as }
    }
}

/// Returns the name that is unique among a pod's volume directories, or among staging directories.
pub fn directory_name(path: &VolumePath) -> Option<&Text> {
    path.handle_hash.as_ref().or(path.name.as_ref())
}

impl Mounted {
    pub fn new(table: &MountTable) -> Self {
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

    pub fn of_pod(&self, uid: &str) -> &[(VolumePath, Text)] {
        self.by_pod.get(uid).map_or(&[], Vec::as_slice)
    }

    pub fn fstype(&self, uid: &str, name: &Text) -> Option<&Text> {
        self.of_pod(uid).iter().find(|(path, _)| path.name.as_ref() == Some(name)).map(|(_, fstype)| fstype)
    }
}

impl Comparison<'_> {
    pub fn mounted(&self) -> Option<&Mounted> {
        self.mounted.get_or_init(|| self.node.mounts().ok().map(|table| Mounted::new(&table))).as_ref()
    }

    pub fn root(&self) -> Text {
        let seen = self.mounted().and_then(|mounted| mounted.roots.first());
        seen.or(self.known_root.as_ref()).cloned().unwrap_or_else(|| DEFAULT_ROOT.into())
    }

    /// API requests start at half the timeout, so that the answers arrive before the deadline.
    pub fn is_ripe(&self, since: Moment) -> bool {
        self.clock.now - since >= self.timeouts.of_cluster(None) / 2
    }
}

/// Puts a driver's message on one line, without its secrets.
pub fn redacted(message: &str) -> Text {
    let line = redact::message(message).to_string();
    line[..line.floor_char_boundary(MAX_MESSAGE_BYTES)].into()
}
