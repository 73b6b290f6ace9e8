//! Defines the journal's records and the timeline built from them. Times are RFC 3339 in UTC, and sort as
//! text.

use super::{Incident, Pod, Snapshot, Text, Volume};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// Later releases must read every record ever written. Add fields with defaults, and never change a field.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Record {
    Started {
        time: String,
        version: String,
    },
    Incident {
        incident: Box<Incident>,
        paths: Vec<Text>,
        ids: BTreeSet<u32>,
    },
    Snapshot {
        time: String,
        incidents: Vec<String>,
        snapshot: Box<Snapshot>,
    },
    Work(Box<Work>),
    /// Counts the records that could not be written before this record.
    Lost {
        time: String,
        count: u64,
    },
}

/// A call or a helper that has ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Work {
    /// The time when the work ended.
    pub time: String,
    pub duration_ms: f64,
    /// The syscall, the helper's program, or the method of a CSI call.
    pub name: Text,
    /// A helper's redacted command line. A call has none.
    pub command: Option<String>,
    pub pid: u32,
    pub comm: Text,
    /// The helper that made the call, or that ran this helper.
    pub helper_pid: Option<u32>,
    pub source: Option<Text>,
    pub target: Option<Text>,
    pub fstype: Option<Text>,
    /// The errno's name, how the helper failed, or a CSI call's status.
    pub error: Option<String>,
    pub pods: Vec<Pod>,
    pub volume: Option<Volume>,
    pub trace_id: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub fuse_requests: Vec<FuseRequest>,
    /// This is set if the work is kubelet's call to a driver. `pid` and `comm` are then kubelet's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub csi: Option<CsiWork>,
    /// The ID of the CSI call that this work is, or is part of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub csi_call_id: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CsiWork {
    pub driver: Text,
    pub message: Option<Text>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FuseRequest {
    pub opcode: String,
    /// The offset counts from the start of the work that waited for the request.
    pub offset_ms: f64,
    pub duration_ms: f64,
}

/// The history of one subject.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Timeline {
    /// The entries, oldest first.
    pub entries: Vec<Entry>,
    /// The last record of each incident, oldest first.
    pub incidents: Vec<Incident>,
    /// The number of the subject's records that are older than the period, or did not fit.
    pub earlier: u64,
    /// The numbers of unreadable records, and of files in a later format.
    pub damaged: u64,
    pub newer_files: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
pub enum Entry {
    /// An incident opened, closed, or changed its diagnosis.
    Incident(Box<Incident>),
    /// The first of `count` tries with the same result. The last try was at `until`.
    Work {
        #[serde(flatten)]
        work: Box<Work>,
        count: u64,
        until: String,
    },
    AgentStarted {
        time: String,
    },
    Lost {
        time: String,
        count: u64,
    },
}

impl Record {
    pub fn time(&self) -> &str {
        match self {
            Self::Started { time, .. } | Self::Snapshot { time, .. } | Self::Lost { time, .. } => time,
            Self::Incident { incident, .. } => &incident.time,
            Self::Work(work) => &work.time,
        }
    }
}

impl Timeline {
    /// Says whether the timeline has anything besides the agent's own starts and losses.
    pub fn has_news(&self) -> bool {
        self.entries.iter().any(|entry| matches!(entry, Entry::Incident(_) | Entry::Work { .. }))
    }
}

impl Entry {
    pub fn time(&self) -> &str {
        match self {
            Self::AgentStarted { time } | Self::Lost { time, .. } => time,
            Self::Incident(incident) => &incident.time,
            Self::Work { work, .. } => &work.time,
        }
    }
}
