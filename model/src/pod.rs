//! Describes pods and volumes, as far as the node and the API server can name them.

use super::Text;
use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pod {
    pub uid: String,
    pub namespace: Option<Text>,
    pub name: Option<Text>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workload: Option<Workload>,
}

/// The controller that a person would edit.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Workload {
    pub kind: Text,
    pub name: Text,
}

impl Pod {
    pub fn unnamed(uid: &str) -> Self {
        Self { uid: uid.to_owned(), namespace: None, name: None, workload: None }
    }
}

impl fmt::Display for Pod {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match (&self.namespace, &self.name) {
            (Some(namespace), Some(name)) => write!(out, "{namespace}/{name}"),
            _ => out.write_str(&self.uid),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Volume {
    pub name: Option<Text>,
    pub plugin: Option<Text>,
    pub driver: Option<Text>,
    pub handle: Option<Text>,
    pub pv: Option<Text>,
    pub pvc: Option<Text>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pvc_namespace: Option<Text>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub storage_class: Option<Text>,
}

impl Volume {
    /// Returns the claim as `NAMESPACE/NAME`.
    pub fn claim(&self) -> Option<String> {
        Some(format!("{}/{}", self.pvc_namespace.as_ref()?, self.pvc.as_ref()?))
    }
}

impl fmt::Display for Volume {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match (self.name.as_ref().or(self.handle.as_ref()), self.claim()) {
            (Some(name), _) => write!(out, "{name}")?,
            (None, Some(claim)) => return write!(out, "claim {claim}"),
            (None, None) => out.write_str("unnamed")?,
        }
        match (self.claim(), self.driver.as_ref().or(self.plugin.as_ref())) {
            (Some(claim), Some(driver)) => write!(out, " (claim {claim}, {driver})"),
            (Some(claim), None) => write!(out, " (claim {claim})"),
            (None, Some(driver)) => write!(out, " ({driver})"),
            (None, None) => Ok(()),
        }
    }
}

/// A volume at one of kubelet's directories, and the pod that the directory belongs to, if any.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct VolumeMount {
    pub path: Text,
    pub pod: Option<Pod>,
    pub volume: Volume,
}

impl VolumeMount {
    /// Says whether both mounts are for the same pod and volume, even at different directories.
    pub fn is_same(&self, other: &Self) -> bool {
        let agree = |one: &Option<Text>, other| one.is_some() && one == other;
        self.pod.as_ref().zip(other.pod.as_ref()).is_some_and(|(one, other)| one.uid == other.uid)
            && (agree(&self.volume.name, &other.volume.name) || agree(&self.volume.pvc, &other.volume.pvc))
    }
}
