//! Reduces a PersistentVolume, as it is parsed, to what the agent needs.

use super::{
    migration::{InTree, Origin},
    objects::{Csi, Metadata},
};
use crate::model::Text;
use serde::{Deserialize, de::IgnoredAny};

#[derive(Deserialize)]
#[serde(from = "Wire")]
pub struct PersistentVolume {
    pub name: String,
    pub claim: Option<Metadata>,
    pub storage_class: Option<String>,
    /// For an in-tree type, this is what Kubernetes translates it to.
    pub csi: Option<Csi>,
    /// The plugin is named as in the volume's directory, if that is known.
    pub plugin: Option<Text>,
    /// Kubelet mounts nothing under this volume's name.
    pub is_invisible: bool,
    /// Several nodes may attach the volume at once.
    pub is_shared: bool,
}

#[derive(Deserialize)]
struct Wire {
    #[serde(default)]
    metadata: Header,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Header {
    name: String,
    labels: Marks,
    annotations: Marks,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Marks {
    #[serde(rename = "failure-domain.beta.kubernetes.io/zone")]
    beta_zones: String,
    #[serde(rename = "topology.kubernetes.io/zone")]
    zones: String,
    #[serde(rename = "kubernetes.io/azure-file-resource-group")]
    resource_group: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    claim_ref: Option<Metadata>,
    storage_class_name: Option<String>,
    access_modes: Vec<String>,
    volume_mode: Option<String>,
    csi: Option<Csi>,
    host_path: Option<IgnoredAny>,
    nfs: Option<IgnoredAny>,
    local: Option<IgnoredAny>,
    #[serde(flatten)]
    in_tree: InTree,
}

impl From<Wire> for PersistentVolume {
    fn from(Wire { metadata, spec }: Wire) -> Self {
        let labels = &metadata.labels;
        let origin = Origin {
            name: &metadata.name,
            namespace: spec.claim_ref.as_ref().map_or("", |claim| &claim.namespace),
            zones: if labels.beta_zones.is_empty() { &labels.zones } else { &labels.beta_zones },
            resource_group: &metadata.annotations.resource_group,
        };
        let csi = spec.csi.or_else(|| spec.in_tree.csi(&origin));
        let plugins =
            [(csi.is_some(), "csi"), (spec.nfs.is_some(), "nfs"), (spec.local.is_some(), "local-volume")];
        let is_other_device =
            spec.volume_mode.as_deref() == Some("Block") && csi.is_none() && spec.local.is_none();
        Self {
            name: metadata.name,
            claim: spec.claim_ref,
            storage_class: spec.storage_class_name.filter(|class| !class.is_empty()),
            csi,
            plugin: plugins.into_iter().find_map(|(is_it, plugin)| is_it.then(|| plugin.into())),
            is_invisible: spec.host_path.is_some() || is_other_device,
            is_shared: spec.access_modes.iter().any(|mode| mode.ends_with("Many")),
        }
    }
}
