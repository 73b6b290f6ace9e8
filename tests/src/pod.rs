//! Creates pods and volumes with random names, and lays them out on disk as kubelet does.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{Actor, Disk, Fuse, Node, call, names};

#[derive(Clone, Debug)]
pub struct Pod {
    pub uid: String,
    pub namespace: String,
    pub name: String,
}

impl Pod {
    pub fn create(node: &Node) -> Result<Pod> {
        Pod::named(node, &names::random("team"), &names::random("app"), &names::uuid())
    }

    pub fn named(node: &Node, namespace: &str, name: &str, uid: &str) -> Result<Pod> {
        node.mkdir(format!("/var/log/pods/{namespace}_{name}_{uid}"))?;
        Ok(Pod { uid: uid.to_owned(), namespace: namespace.to_owned(), name: name.to_owned() })
    }

    /// Reads a pod's identity from its API object.
    pub fn from_object(object: &Value) -> Pod {
        let field = |name| object["metadata"][name].as_str().unwrap_or_default().to_owned();
        Pod { uid: field("uid"), namespace: field("namespace"), name: field("name") }
    }

    pub fn api_path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods/{}", self.namespace, self.name)
    }

    /// Creates a directory below the pod's directory.
    pub fn directory(&self, node: &Node, below: &str) -> Result<PathBuf> {
        node.mkdir(node.kubelet_root.join("pods").join(&self.uid).join(below))
    }

    /// Makes the mount point at which a CSI driver publishes `volume` to this pod.
    pub fn mount_point(&self, node: &Node, volume: &Volume) -> Result<PathBuf> {
        let directory = self.directory(node, &format!("volumes/kubernetes.io~csi/{}", volume.name))?;
        let data =
            json!({"specVolID": volume.name, "volumeHandle": volume.handle, "driverName": volume.driver});
        describe(node, &directory, &data)?;
        node.mkdir(directory.join("mount"))
    }

    /// Returns the JSON with which the agent names this pod.
    pub fn json(&self) -> Value {
        json!({"uid": self.uid, "namespace": self.namespace, "name": self.name})
    }
}

#[derive(Clone, Debug)]
pub struct Volume {
    pub name: String,
    pub driver: String,
    pub handle: String,
}

impl Volume {
    pub fn random() -> Volume {
        Volume {
            name: format!("pvc-{}", names::uuid()),
            driver: format!("{}.csi.example.com", names::random("store")),
            handle: names::random("vol"),
        }
    }

    /// Makes the mount point at which a CSI driver stages this volume for the whole node.
    pub fn staging_point(&self, node: &Node) -> Result<PathBuf> {
        let hash: String = Sha256::digest(&self.handle).iter().map(|byte| format!("{byte:02x}")).collect();
        self.staging_point_in(node, &format!("{}/{hash}", self.driver))
    }

    /// Creates the staging mount point in the layout of kubelets before 1.24.
    pub fn old_staging_point(&self, node: &Node) -> Result<PathBuf> {
        self.staging_point_in(node, &format!("pv/{}", self.name))
    }

    /// Returns the JSON with which the agent names this volume.
    pub fn json(&self) -> Value {
        json!({"name": self.name, "plugin": "csi", "driver": self.driver, "handle": self.handle})
    }

    fn staging_point_in(&self, node: &Node, below: &str) -> Result<PathBuf> {
        let directory = node.mkdir(node.kubelet_root.join("plugins/kubernetes.io/csi").join(below))?;
        describe(node, &directory, &json!({"volumeHandle": self.handle, "driverName": self.driver}))?;
        node.mkdir(directory.join("globalmount"))
    }
}

/// A new pod with a CSI volume, on whose mount point nothing is mounted yet.
#[derive(Clone, Debug)]
pub struct PodVolume {
    pub pod: Pod,
    pub volume: Volume,
    pub path: PathBuf,
}

impl PodVolume {
    pub fn create(node: &Node) -> Result<PodVolume> {
        PodVolume::of(node, &Volume::random())
    }

    /// Creates a pod and a volume with a tmpfs mounted.
    pub fn in_memory(node: &Node) -> Result<PodVolume> {
        let site = PodVolume::create(node)?;
        node.init().run(call::mount_tmpfs(&site.path))?;
        Ok(site)
    }

    /// Creates a pod and a volume with FUSE mounted.
    pub fn on_fuse(node: &Node) -> Result<(PodVolume, Fuse)> {
        let site = PodVolume::create(node)?;
        let fuse = Fuse::mount(node, &site.path)?;
        Ok((site, fuse))
    }

    /// Creates a pod and a volume with a disk mounted.
    pub fn on_disk(node: &Node, disk: &Disk) -> Result<PodVolume> {
        let site = PodVolume::create(node)?;
        disk.mount(node, &site.path)?;
        Ok(site)
    }

    /// Returns the expected diagnosis when `culprit` has put this volume in a bad state.
    pub fn warning(&self, cause: &str, culprit: &Actor) -> Value {
        json!({"cause": cause, "severity": "warning", "culprit": culprit.json(), "pods": [self.pod.json()]})
    }

    /// Returns the expected diagnosis when a call on this volume keeps failing.
    pub fn retry_loop(&self, cause: &str, culprit: Value) -> Value {
        json!({
            "cause": cause,
            "severity": "critical",
            "culprit": culprit,
            "pods": [self.pod.json()],
            "evidence": [{"kind": "retries"}],
        })
    }

    pub fn of(node: &Node, volume: &Volume) -> Result<PodVolume> {
        let pod = Pod::create(node)?;
        Ok(PodVolume { path: pod.mount_point(node, volume)?, pod, volume: volume.clone() })
    }
}

fn describe(node: &Node, directory: &Path, data: &Value) -> Result<()> {
    Ok(fs::write(node.outside(directory.join("vol_data.json")), data.to_string())?)
}
