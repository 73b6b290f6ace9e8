//! Translates the in-tree volume types that Kubernetes hands to a CSI driver. No API object shows the result,
//! but it determines their directories, their VolumeAttachments and their entries in a node's status.

use super::objects::Csi;
use serde::Deserialize;

/// A GCE disk's handle has this in place of a part that the object does not give.
const UNSPECIFIED: &str = "UNSPECIFIED";

/// A PersistentVolume and an inline volume have these fields in common.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct InTree {
    aws_elastic_block_store: Option<Disk>,
    azure_disk: Option<Disk>,
    azure_file: Option<Share>,
    cinder: Option<Disk>,
    gce_persistent_disk: Option<Disk>,
    portworx_volume: Option<Disk>,
    vsphere_volume: Option<Disk>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Disk {
    #[serde(rename = "volumeID", alias = "diskURI", alias = "pdName", alias = "volumePath")]
    id: String,
    #[serde(rename = "readOnly")]
    read_only: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Share {
    share_name: String,
    secret_name: String,
    secret_namespace: Option<String>,
}

/// A handle is also built from these values.
#[derive(Default)]
pub struct Origin<'a> {
    /// This is the name of the PersistentVolume, or of the volume in its pod.
    pub name: &'a str,
    /// This is the namespace of the claim or the pod.
    pub namespace: &'a str,
    /// A regional disk has several zones, joined by `__`.
    pub zones: &'a str,
    pub resource_group: &'a str,
}

/// Kubelet makes up a PersistentVolume for an inline volume of a migrated type.
#[derive(Clone, Debug, PartialEq)]
pub struct Migrated {
    /// This is the made-up volume's name, as used for its directory.
    pub directory: String,
    pub csi: Csi,
    /// Several nodes may attach the volume at once.
    pub is_shared: bool,
}

impl InTree {
    pub fn csi(&self, origin: &Origin) -> Option<Csi> {
        let id = |disk: &Option<Disk>| disk.as_ref().map(|disk| disk.id.clone());
        let handles = [
            ("ebs.csi.aws.com", id(&self.aws_elastic_block_store).map(ebs_handle)),
            ("disk.csi.azure.com", id(&self.azure_disk)),
            ("file.csi.azure.com", self.azure_file.as_ref().map(|share| share.handle(origin))),
            ("cinder.csi.openstack.org", id(&self.cinder)),
            ("pd.csi.storage.gke.io", id(&self.gce_persistent_disk).map(|id| gce_handle(&id, origin.zones))),
            ("pxd.portworx.com", id(&self.portworx_volume)),
            ("csi.vsphere.vmware.com", id(&self.vsphere_volume)),
        ];
        handles
            .into_iter()
            .find_map(|(driver, handle)| Some(Csi { driver: driver.to_owned(), volume_handle: handle? }))
    }

    pub fn inline(&self, origin: &Origin) -> Option<Migrated> {
        let csi = self.csi(origin)?;
        let is_read_only_gce = self.gce_persistent_disk.as_ref().is_some_and(|disk| disk.read_only);
        let name = match &self.gce_persistent_disk {
            Some(disk) => format!("{}-{}", csi.driver, disk.id),
            None if self.azure_disk.is_some() || self.azure_file.is_some() => csi.volume_handle.clone(),
            None => format!("{}-{}", csi.driver, csi.volume_handle),
        };
        let is_shared = is_read_only_gce || self.azure_file.is_some();
        Some(Migrated { directory: directory_of(&name), csi, is_shared })
    }
}

/// Turns a volume's name into a directory name, as kubelet does.
pub fn directory_of(name: &str) -> String {
    name.replace('/', "~")
}

/// The ID may come as `aws://ZONE/ID`.
fn ebs_handle(id: String) -> String {
    let path = id.strip_prefix("aws://").and_then(|rest| rest.split_once('/'));
    path.map(|(_, path)| path.trim_matches('/').to_owned()).unwrap_or(id)
}

fn gce_handle(disk: &str, zones: &str) -> String {
    let place = match zones.split_once("__") {
        Some((zone, _)) => format!("regions/{}", zone.rsplit_once('-').map_or(zone, |(region, _)| region)),
        None if zones.is_empty() => format!("zones/{UNSPECIFIED}"),
        None => format!("zones/{zones}"),
    };
    format!("projects/{UNSPECIFIED}/{place}/disks/{disk}")
}

impl Share {
    fn handle(&self, origin: &Origin) -> String {
        let account = (self.secret_name.split_once("azure-storage-account-"))
            .and_then(|(_, rest)| rest.rsplit_once("-secret"))
            .map_or(self.secret_name.as_str(), |(account, _)| account);
        let namespace = self.secret_namespace.as_deref().unwrap_or(origin.namespace);
        [origin.resource_group, account, &self.share_name, origin.name, namespace].join("#")
    }
}
