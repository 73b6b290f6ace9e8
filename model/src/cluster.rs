//! The part of a snapshot in which no call is made: what the cluster wants of the node and does not get.

use super::{Moment, Operation, Pod, Text, ThreadState, VolumeMount, snapshot::Age};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ClusterFacts {
    pub awaited: Vec<AwaitedVolume>,
    pub lingering: Vec<LingeringVolume>,
    pub orphans: Vec<Orphan>,
    /// `None` if no process was ever called so, as where kubelet is part of another program.
    pub kubelet: Option<Kubelet>,
    /// Why the API server's part of these facts may be out of date.
    pub trouble: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Kubelet {
    pub pid: u32,
    /// `None` if it has exited.
    pub state: Option<ThreadState>,
}

/// A pod's volume that is not in the mount table, while the pod has no sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AwaitedVolume {
    /// Its path is where the volume would be.
    pub place: VolumeMount,
    /// From the pod's arrival.
    pub age: Age,
    /// When a call, a helper or an attach was last seen at work on it, or else when the watching began.
    pub last_activity: Option<Moment>,
    /// Whether mount calls are being watched, without which their absence says nothing.
    pub sees_calls: bool,
    /// Its claim is missing, or has no volume.
    pub is_unbound: bool,
    pub is_staged: bool,
    pub message: Option<Message>,
    /// Set while it is not attached to this node, and has to be.
    pub attach: Option<AttachWait>,
    pub overlap: Option<Overlap>,
}

/// The latest Warning about a pod's volume, from kubelet or the attach controller. It is redacted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message {
    pub reason: Text,
    pub text: Text,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AttachWait {
    /// The API does not show whether it is attached.
    #[serde(default)]
    pub is_unverified: bool,
    /// The name of this node's VolumeAttachment, if there is one.
    pub attachment: Option<Text>,
    /// Redacted.
    pub error: Option<Text>,
    pub elsewhere: Option<Elsewhere>,
}

/// The other node that has the volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Elsewhere {
    /// `None` if the error says only that there is one.
    pub node: Option<Text>,
    /// `None` if only the attach error tells of it.
    pub attachment: Option<Text>,
    pub is_detaching: bool,
    /// Redacted.
    pub detach_error: Option<Text>,
    pub usage: Usage,
}

/// What the other node's status says about the volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Usage {
    InUse,
    Dangling,
    NodeNotReady,
    NoSuchNode,
    Unreadable,
}

/// The end of a volume's last use, which was not over when the next pod arrived.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Overlap {
    pub earlier_pod: Pod,
    pub unpublish: Arc<Operation>,
    /// The unmount of the staging directory, once it has been made.
    pub unstage: Option<Arc<Operation>>,
}

/// A volume that is still mounted for a pod whose containers are gone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LingeringVolume {
    pub place: VolumeMount,
    pub age: Age,
    pub is_pod_deleted: bool,
    pub sees_calls: bool,
}

/// A volume's directory whose pod is neither in the API nor running.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Orphan {
    pub place: VolumeMount,
    pub age: Age,
    /// The type of what is mounted at or in it.
    pub mounted: Option<Text>,
}

impl ClusterFacts {
    pub fn ages(&self) -> impl Iterator<Item = Age> {
        (self.awaited.iter().map(|each| each.age))
            .chain(self.lingering.iter().map(|each| each.age))
            .chain(self.orphans.iter().map(|each| each.age))
    }
}
