//! The two CSI drivers: their pods, the control of their calls, and a stand-in for the external attacher.

use std::fs;
use std::path::PathBuf;
use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::Result;
use mountwatch_tests::kubernetes::paths::{ATTACHMENTS, attachment_path};
use mountwatch_tests::kubernetes::{Api, NODE};
use mountwatch_tests::{settings, wait};
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::tenant::{Claim, pod_spec, workload};

/// Its volumes are attached, staged and published.
pub const DISK: &str = "disk.csi.example.com";
/// Its volumes are served by FUSE daemons in pods of their own.
pub const MOUNT_POD: &str = "mount-pod.csi.example.com";
pub const NAMESPACE: &str = "storage";
/// On the node, holds a directory for each FUSE daemon.
pub const DAEMONS: &str = "/var/lib/daemons";

const ATTACH: &str = "ControllerPublishVolume";

pub fn install(cluster: &Cluster) -> Result<()> {
    fs::create_dir_all(control()?)?;
    cluster.api.add_namespace(NAMESPACE)?;
    for (style, name) in [("disk", DISK), ("mount-pod", MOUNT_POD)] {
        cluster.api.apply(&json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "CSIDriver",
            "metadata": {"name": name},
            "spec": {"attachRequired": name == DISK},
        }))?;
        cluster.api.apply(&workload("DaemonSet", NAMESPACE, style, driver_pod(style, name)))?;
    }
    let registered = json!({"spec": {"drivers": [{"name": DISK}, {"name": MOUNT_POD}]}});
    cluster.api.expect("/apis/storage.k8s.io/v1/csinodes", registered)?;

    let api = cluster.api.clone();
    thread::spawn(move || {
        loop {
            attach_what_is_wanted(&api).unwrap_or_else(|error| eprintln!("the attacher: {error:#}"));
            sleep(Duration::from_millis(500));
        }
    });
    Ok(())
}

fn driver_pod(style: &str, name: &str) -> Value {
    let container = json!({
        "name": "driver",
        "command": ["/bin/csi-driver", style, name],
        "securityContext": {"privileged": true},
        "volumeMounts": [
            {"name": "kubelet", "mountPath": "/var/lib/kubelet", "mountPropagation": "Bidirectional"},
            {"name": "sockets", "mountPath": format!("/var/lib/kubelet/plugins/{name}")},
            {"name": "daemons", "mountPath": DAEMONS, "mountPropagation": "HostToContainer"},
            {"name": "control", "mountPath": "/control"},
        ],
    });
    let host =
        |name, path: &str| json!({"name": name, "hostPath": {"path": path, "type": "DirectoryOrCreate"}});
    let volumes = json!([
        host("kubelet", "/var/lib/kubelet"),
        host("sockets", &format!("/var/lib/kubelet/plugins/{name}")),
        host("daemons", DAEMONS),
        host("control", "/stage/out/control"),
    ]);
    let mut spec = pod_spec(container, volumes);
    spec["nodeName"] = Value::Null;
    spec["nodeSelector"] = json!({"kubernetes.io/hostname": NODE});
    spec
}

fn attach_what_is_wanted(api: &Api) -> Result<()> {
    for attachment in api.list(ATTACHMENTS, &json!({"status": {"attached": false}}))? {
        let volume = attachment["spec"]["source"]["persistentVolumeName"].as_str().unwrap_or_default();
        let status = match fs::read_to_string(control_file(volume, ATTACH)?) {
            Ok(refusal) => json!({"attachError": {"message": refusal}}),
            Err(_) => json!({"attached": true, "attachError": null}),
        };
        api.patch(&format!("{}/status", attachment_path(&attachment)), json!({"status": status}))?;
    }
    Ok(())
}

/// The source of a PersistentVolume.
pub fn disk(volume: &str) -> Value {
    json!({"csi": {"driver": DISK, "volumeHandle": volume}})
}

/// Makes one kind of call for a volume wait, or its attach fail, until this is dropped.
pub struct Obstacle(PathBuf);

impl Obstacle {
    pub fn hold(claim: &Claim, method: &str) -> Result<Obstacle> {
        Obstacle::write(claim, method, "")
    }

    pub fn refuse_attach(claim: &Claim, error: &str) -> Result<Obstacle> {
        Obstacle::write(claim, ATTACH, error)
    }

    fn write(claim: &Claim, method: &str, text: &str) -> Result<Obstacle> {
        let file = control_file(&claim.volume, method)?;
        fs::write(&file, text)?;
        Ok(Obstacle(file))
    }
}

impl Drop for Obstacle {
    fn drop(&mut self) {
        fs::remove_file(&self.0).ok();
    }
}

/// Waits until kubelet has made this call for the volume, and the driver has not answered it.
pub fn wait_in_flight(claim: &Claim, method: &str) -> Result<()> {
    wait::slowly(&format!("{method} is in flight"), || {
        Ok(calls(claim)?.ends_with(&format!("{method} began\n")).then_some(()))
    })
}

/// The driver's record of the calls for a volume.
pub fn calls(claim: &Claim) -> Result<String> {
    Ok(fs::read_to_string(control_file(&claim.volume, "calls")?).unwrap_or_default())
}

fn control_file(volume: &str, extension: &str) -> Result<PathBuf> {
    Ok(control()?.join(format!("{volume}.{extension}")))
}

fn control() -> Result<PathBuf> {
    Ok(settings::cluster()?.join("control"))
}
