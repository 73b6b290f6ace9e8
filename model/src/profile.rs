//! Describes a FUSE daemon for the maintainer of its driver: what it is, how it was started and where its log is.

use super::{Device, Pod, Text};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DaemonProfile {
    pub pid: u32,
    pub comm: Text,
    /// The IDs of the open incidents that involve the daemon.
    pub incidents: Vec<String>,
    pub pod: Option<Pod>,
    pub container: Option<Text>,
    pub image: Option<Text>,
    pub executable: Option<Text>,
    pub go_build: Option<GoBuild>,
    pub package: Option<Package>,
    /// Secrets in the arguments are redacted.
    pub args: Vec<Text>,
    pub mounts: Vec<DaemonMount>,
    pub logs: Vec<DaemonLog>,
    /// Each entry says what could not be read, and why.
    pub missing: Vec<String>,
}

/// Go's linker writes these facts into an executable.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GoBuild {
    pub go: Text,
    pub module: Option<Text>,
    pub version: Option<Text>,
    pub revision: Option<Text>,
}

/// The installed package that owns an executable.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Package {
    /// The manager is `dpkg` or `apk`.
    pub manager: Text,
    pub name: Text,
    pub version: Text,
}

/// Secrets in the source and the options are redacted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DaemonMount {
    pub device: Device,
    pub point: Text,
    pub fstype: Text,
    pub source: Text,
    pub options: Vec<Text>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DaemonLog {
    /// The kind is `argument`, `stdout`, `stderr`, `container` or `journal`.
    pub kind: String,
    /// The place is a path as the daemon sees it, or else a command that prints the log.
    pub place: Text,
}
