//! Declares the fields that the plugin reads from API objects.

use crate::target::Name;
use mountwatch_model::{node_status, stage::PodStatus};
use serde::{Deserialize, de::IgnoredAny};
use std::collections::BTreeMap;

#[derive(Deserialize)]
pub struct Object<Spec, Status = IgnoredAny> {
    pub metadata: Metadata,
    #[serde(default)]
    pub spec: Spec,
    #[serde(default)]
    pub status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub creation_timestamp: Option<String>,
    pub deletion_timestamp: Option<String>,
    pub uid: String,
    pub annotations: BTreeMap<String, String>,
}

pub type Pod = Object<PodSpec, PodStatus>;
pub type Claim = Object<ClaimSpec>;
pub type Volume = Object<VolumeSpec>;
pub type Lease = Object<LeaseSpec>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: Option<Name>,
    volumes: Vec<PodVolume>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PodVolume {
    name: String,
    persistent_volume_claim: Option<ClaimSource>,
    ephemeral: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClaimSource {
    claim_name: String,
}

impl Pod {
    /// A static pod has one UID in the API and another on its node.
    pub fn uids(&self) -> impl Iterator<Item = &String> {
        [&self.metadata.uid].into_iter().chain(self.metadata.annotations.get("kubernetes.io/config.mirror"))
    }

    pub fn uses(&self, claim: &str) -> bool {
        self.spec.volumes.iter().any(|volume| match &volume.persistent_volume_claim {
            Some(source) => source.claim_name == claim,
            None => volume.ephemeral.is_some() && format!("{}-{}", self.metadata.name, volume.name) == claim,
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClaimSpec {
    pub volume_name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeSpec {
    pub claim_ref: Option<Reference>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Reference {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LeaseSpec {
    pub holder_identity: Option<String>,
    pub renew_time: Option<String>,
    pub lease_duration_seconds: Option<u64>,
}

/// This is an Event in the form of the core API, which tenants may read.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Event {
    pub metadata: Metadata,
    pub involved_object: Reference,
    pub reason: String,
    pub message: String,
    /// In an agent's Event, this is the node's name.
    pub reporting_instance: String,
    pub event_time: Option<String>,
    pub series: Option<Series>,
}

impl Event {
    pub fn incident(&self) -> Option<&String> {
        self.metadata.annotations.get(node_status::INCIDENT_ANNOTATION)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Series {
    pub last_observed_time: Option<String>,
}
