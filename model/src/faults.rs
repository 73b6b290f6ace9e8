//! The part of a snapshot in which nothing waits: calls that keep failing, and mounts that are wrong.

use super::{
    Device, Operation, Text, VolumeMount,
    snapshot::{Age, Tries, Wait},
};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FailingCall {
    /// The latest try.
    pub call: Arc<Operation>,
    pub tries: Tries,
    pub age: Age,
    pub uses: Vec<VolumeMount>,
    pub facts: CallFacts,
}

/// What was looked up about a failure. Which facts depends on its errno.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CallFacts {
    /// Those that hold its target and its source.
    pub filesystems: Vec<Device>,
    /// Whether something is mounted on its target.
    pub is_mounted: Option<bool>,
    pub last_unmount: Option<Arc<Operation>>,
    /// The path that did not exist when the call was made.
    pub missing: Option<Text>,
    /// The name of the block device that is its source.
    pub device: Option<Text>,
    /// The likeliest culprit first.
    pub holds: Vec<Hold>,
    /// The holds that have ended since the latest try, sorted.
    #[serde(default)]
    pub ended_holds: Vec<Hold>,
    pub kernel_log: Vec<Text>,
}

/// One way in which a mount or a device is kept busy.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Hold {
    pub how: How,
    pub pid: Option<u32>,
    /// It is on a copy that the unmount would propagate to.
    pub on_copy: bool,
}

/// In the order of how likely each is to be the forgotten one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum How {
    MountInside(Text),
    LoopDevice(Text),
    StackedDevice(Text),
    Swap,
    MountedAt(Text),
    ExclusiveOpen,
    OpenFile,
    Executable,
    Mapping,
    WorkingDirectory,
    RootDirectory,
    BoundSocket,
    DescriptorInSocket,
    RegisteredFile,
    CallInProgress,
}

/// Waiters on one filesystem that were killed, one after another, with no answer in between.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AbandonedWaits {
    pub last: Wait,
    pub comm: Text,
    pub tries: Tries,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BadState {
    /// Tells it from the other states of its kind.
    pub subject: Text,
    pub age: Age,
    pub uses: Vec<VolumeMount>,
    pub kind: StateKind,
    /// The call that brought it about, if that was seen.
    pub call: Option<Arc<Operation>>,
    /// The processes of the mount namespaces involved, oldest first.
    pub pids: Vec<u32>,
    /// The processes outside those namespaces that keep one alive through a descriptor.
    #[serde(default)]
    pub pinned_by: Vec<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StateKind {
    /// Each copy's namespace, and the directory that it is on.
    Leak {
        device: Device,
        fstype: Text,
        copies: Vec<(u32, Text)>,
    },
    NotPropagated {
        point: Text,
        namespace: u32,
        barrier: Text,
        propagation: Propagation,
    },
    Stacked {
        point: Text,
        layers: usize,
    },
    Explosion {
        count: usize,
        limit: usize,
        earlier: Option<(super::Moment, usize)>,
        most_copied: Text,
        copies: usize,
    },
    /// `point` shows `directory`, on which the volume's own filesystem should have been.
    Bare {
        point: Text,
        directory: Text,
        attempt: Option<Arc<Operation>>,
        is_mounted_now: bool,
    },
}

/// What is wrong with the mount through which a volume should reach the node.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Propagation {
    Private,
    Slave,
    /// It is shared, but not with the node.
    OtherGroup,
}
