//! Defines the snapshot's facts about volumes that the cluster wants mounted or unmounted, but that get no
//! call.

use super::{Moment, Operation, Pod, Text, ThreadState, VolumeMount, snapshot::Age};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ClusterFacts {
    pub awaited: Vec<AwaitedVolume>,
    pub lingering: Vec<LingeringVolume>,
    pub orphans: Vec<Orphan>,
    /// This is `None` if no kubelet was seen.
    pub kubelet: Option<Kubelet>,
    /// The reason why the facts from the API server may be out of date.
    pub trouble: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Kubelet {
    pub pid: u32,
    /// This is `None` if kubelet has exited.
    pub state: Option<ThreadState>,
}

/// A pod's volume that is not in the mount table, while the pod has no sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AwaitedVolume {
    /// The path is where the volume would be mounted.
    pub place: VolumeMount,
    /// The age counts from the pod's arrival.
    pub age: Age,
    /// The last time that a call, a helper or an attach worked on the volume, or else the time when watching
    /// began.
    pub last_activity: Option<Moment>,
    /// The probes see mount calls. Otherwise a lack of calls proves nothing.
    pub sees_calls: bool,
    /// The claim is missing, or is bound to no volume.
    pub is_unbound: bool,
    pub is_staged: bool,
    pub message: Option<Message>,
    /// This is set while the volume needs attaching to this node.
    pub attach: Option<AttachWait>,
    pub overlap: Option<Overlap>,
}

/// The latest Warning about a pod's volume, from kubelet or the attach controller, with secrets redacted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message {
    pub reason: Text,
    pub text: Text,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AttachWait {
    /// The API does not show whether the volume is attached.
    #[serde(default)]
    pub is_unverified: bool,
    /// The name of this node's VolumeAttachment, if there is one.
    pub attachment: Option<Text>,
    /// The attach error, with secrets redacted.
    pub error: Option<Text>,
    pub elsewhere: Option<Elsewhere>,
}

/// The other node that has the volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Elsewhere {
    /// This is `None` if the error does not name the node.
    pub node: Option<Text>,
    /// This is `None` if only the attach error mentions the other node.
    pub attachment: Option<Text>,
    pub is_detaching: bool,
    /// Secrets in the error are redacted.
    pub detach_error: Option<Text>,
    pub usage: Usage,
}

/// The volume's use according to the other node's status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Usage {
    InUse,
    Dangling,
    NodeNotReady,
    NoSuchNode,
    Unreadable,
}

/// The teardown of a volume's previous use, which was not over when the next pod arrived.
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
    /// The type of the filesystem that is mounted at or in the directory.
    pub mounted: Option<Text>,
}

impl ClusterFacts {
    /// Lists the volumes for which kubelet has to call a driver next, each with the age of the pod's wait.
    pub fn pending(&self) -> impl Iterator<Item = (&VolumeMount, Age)> {
        let awaited = self.awaited.iter().map(|each| (&each.place, each.age));
        awaited.chain(self.lingering.iter().map(|each| (&each.place, each.age)))
    }

    pub fn ages(&self) -> impl Iterator<Item = Age> {
        (self.awaited.iter().map(|each| each.age))
            .chain(self.lingering.iter().map(|each| each.age))
            .chain(self.orphans.iter().map(|each| each.age))
    }
}
