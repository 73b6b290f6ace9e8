//! Says how each probe is attached, and which data sources are missing.

use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AttachMethod {
    Fentry,
    Tracepoint,
    Kprobe,
    Iterator,
    /// The kernel module is not loaded yet.
    Waiting,
    #[default]
    Off,
}

impl fmt::Display for AttachMethod {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(out)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Probes {
    pub calls: AttachMethod,
    pub fuse: AttachMethod,
    pub sweep: AttachMethod,
    pub helpers: AttachMethod,
    #[serde(default)]
    pub csi: AttachMethod,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Degraded {
    pub sense: String,
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub probes: Probes,
    pub degraded: Vec<Degraded>,
}

impl Status {
    pub fn degrade(&mut self, source: &str, reason: impl fmt::Display) {
        self.degraded.push(Degraded { sense: source.to_owned(), reason: reason.to_string() });
    }
}
