//! What an agent publishes about its node, on a Lease, so that the plugin needs neither exec nor kubelet.

use super::{Cause, Degraded, Diagnosis, Incident, Role, Severity, Text};
use serde::{Deserialize, Serialize};

/// Selects the agents' Leases.
pub const LABEL: (&str, &str) = ("app.kubernetes.io/name", "mountwatch");
/// Holds a [`NodeStatus`] as JSON.
pub const ANNOTATION: &str = "mountwatch/bulletin";
/// The `reportingController` of the agents' Events.
pub const REPORTER: &str = "mountwatch";
/// On an Event: the ID of its incident.
pub const INCIDENT_ANNOTATION: &str = "mountwatch/incident";
/// The reason of the Event that says an incident is over.
pub const RECOVERED: &str = "VolumeRecovered";
/// The reason of the Event that says nobody waits any more, although nothing has shown that the volume works.
pub const ABANDONED: &str = "VolumeWaitAbandoned";
/// A Warning's note ends with this text, and then the subject to ask about.
pub const MORE: &str = " More: kubectl mountwatch why ";
/// How the reason of a degraded `cluster` begins if the agent cannot read the API, and not only cannot write to it.
pub const CAUSES_MAY_BE_MISSING: &str = "names from the API and cluster causes may be missing";

/// Who gets a Warning about an incident.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Alarm {
    pub cause: Cause,
    pub pod_uids: Vec<String>,
    pub blocks_node: bool,
}

impl Alarm {
    pub fn of(diagnosis: &Diagnosis) -> Option<Self> {
        (diagnosis.severity > Severity::Info).then(|| Self {
            cause: diagnosis.cause,
            pod_uids: diagnosis.pods.iter().map(|pod| pod.uid.clone()).collect(),
            blocks_node: diagnosis.blocked.iter().any(|role| *role != Role::Driver),
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub schema: u32,
    pub node: Text,
    /// The agent has shut down, so that no news is not good news.
    pub stopped: bool,
    pub degraded: Vec<Degraded>,
    /// Those that are open, gravest first. Each one's age is as of its `time`.
    pub incidents: Vec<Incident>,
    /// How many more had no room.
    pub omitted: usize,
}

/// A node's name can be as long as a Lease's. The end of such a name is what tells it from others.
pub fn lease_name(node: &str) -> String {
    let end = node.get(node.len().saturating_sub(240)..).unwrap_or(node);
    format!("mountwatch.{}", end.trim_start_matches(['.', '-']))
}

/// The first release used this name.
#[doc(hidden)]
pub use NodeStatus as Bulletin;
