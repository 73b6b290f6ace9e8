//! The question that a command asks, and the answer that it gets.

use super::{
    Cause, ClosedReason, Culprit, Incident, Moment, Operation, Snapshot, Status, Subject, Text, VolumeMount,
    fuse::Traffic, journal::Timeline, waiting::WaitingPod,
};
use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Question {
    pub subject: Option<Subject>,
    pub with_snapshot: bool,
    #[serde(default)]
    pub with_activity: bool,
    /// Asks for the pods that wait for a volume, from Events that were fetched at most this long ago.
    #[serde(default)]
    pub waiting_pods_within: Option<Duration>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Answer {
    pub report: Report,
    pub snapshot: Option<Snapshot>,
    pub activity: Option<Activity>,
    /// The agent is still fetching Events, so asking again will tell more. `None` from an agent that is too
    /// old to list waiting pods.
    #[serde(default)]
    pub is_provisional: Option<bool>,
}

/// What is going on, fault or not.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Activity {
    pub time: Moment,
    /// The oldest, first.
    pub calls: Vec<RunningCall>,
    pub call_count: usize,
    pub connections: Vec<LiveConnection>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunningCall {
    pub call: Operation,
    pub place: Option<VolumeMount>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LiveConnection {
    pub traffic: Traffic,
    pub fstype: Text,
    pub mount_point: Option<Text>,
    pub daemon: Option<Culprit>,
    /// Those of pods first.
    pub uses: Vec<VolumeMount>,
}

/// All that a report is made of.
pub struct ReportInput {
    pub time: String,
    pub subject: Option<Subject>,
    pub kernel: Text,
    pub version: String,
    /// `None` if only the journal could be read.
    pub report: Option<Report>,
    pub snapshot: Option<Snapshot>,
    pub timeline: Timeline,
}

/// An incident that the journal has, and that is no longer open.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Past {
    pub id: String,
    pub cause: Cause,
    pub since: String,
    /// The time of its last record.
    pub until: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    #[serde(rename = "agent")]
    Agent,
    #[serde(rename = "self")]
    OwnLook,
    #[serde(rename = "bundle")]
    Bundle,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub schema: u32,
    pub source: Source,
    pub node: Text,
    /// The process whose mount namespace is the node's.
    pub node_pid: Option<u32>,
    pub timeout_ms: u64,
    #[serde(flatten)]
    pub status: Status,
    pub looked_at: Scope,
    /// False if the node knows nothing by the subject's name, so that no news is not good news.
    pub subject_known: bool,
    /// If the subject is a volume and it can be told: whether it is staged or mounted for a pod.
    #[serde(default)]
    pub volume_mounted: Option<bool>,
    /// Incidents that do not involve the subject.
    pub other_incidents: usize,
    pub incidents: Vec<Incident>,
    /// The subject's pods that Kubernetes says wait for a volume, longest wait first.
    #[serde(default)]
    pub waiting_pods: Vec<WaitingPod>,
    /// Why there may be more of them.
    #[serde(default)]
    pub waiting_pods_unknown: Option<String>,
    /// The latest that involve the subject, latest first.
    #[serde(default)]
    pub past_incidents: Vec<Past>,
    /// If the subject is the ID of an incident that is not open: the journal's last record of it, and of each
    /// closed incident that it was merged into.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recorded_incidents: Vec<Incident>,
    pub fuse: Vec<Traffic>,
}

impl Report {
    /// Leaves only the incident with this ID, and counts the others.
    pub fn keep_incident(&mut self, id: &str) {
        self.other_incidents += self.incidents.extract_if(.., |incident| incident.id != id).count();
    }

    /// Whether the subject is an incident whose record stops while its fault still held.
    pub fn has_unseen_end(&self) -> bool {
        let is_unended = |last: &Incident| {
            last.merged_into.is_some()
                || matches!(
                    last.closed_reason,
                    None | Some(ClosedReason::AgentStopped | ClosedReason::Abandoned)
                )
        };
        self.incidents.is_empty() && self.recorded_incidents.last().is_some_and(is_unended)
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Scope {
    pub threads: usize,
    pub mounts: usize,
    pub volumes: usize,
    pub fuse_connections: usize,
}
