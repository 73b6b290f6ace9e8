//! Pods and volumes, as far as the node can name them.

use super::Text;
use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pod {
    pub uid: String,
    pub namespace: Option<Text>,
    pub name: Option<Text>,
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
}

impl fmt::Display for Volume {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.name.as_ref().or(self.handle.as_ref()) {
            Some(name) => write!(out, "{name}")?,
            None => out.write_str("unnamed")?,
        }
        self.driver.as_ref().or(self.plugin.as_ref()).map_or(Ok(()), |driver| write!(out, " ({driver})"))
    }
}

/// A volume at one of kubelet's directories, and the pod that it is there for, if any.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Use {
    pub path: Text,
    pub pod: Option<Pod>,
    pub volume: Volume,
}
