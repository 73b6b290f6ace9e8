//! The CSI drivers: their pods, the control of their calls, and a stand-in for the external attacher.

use std::fs;
use std::path::PathBuf;
use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::Result;
use mountwatch_tests::kubernetes::paths::{ATTACHMENTS, attachment_path};
use mountwatch_tests::kubernetes::{Api, NODE, path_of};
use mountwatch_tests::pattern::with;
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
pub const REGISTRY: &str = "/var/lib/kubelet/plugins_registry";

pub const ATTACH: &str = "ControllerPublishVolume";
pub const STAGE: &str = "NodeStageVolume";
pub const PUBLISH: &str = "NodePublishVolume";
pub const UNPUBLISH: &str = "NodeUnpublishVolume";
pub const UNSTAGE: &str = "NodeUnstageVolume";

const CSI_NODES: &str = "/apis/storage.k8s.io/v1/csinodes";
const CSI_DRIVERS: &str = "/apis/storage.k8s.io/v1/csidrivers";

pub fn install(cluster: &Cluster) -> Result<()> {
    fs::create_dir_all(control()?)?;
    cluster.api.add_namespace(NAMESPACE)?;
    deploy(cluster, "disk", DISK, true)?;
    deploy(cluster, "mount-pod", MOUNT_POD, false)?;
    [DISK, MOUNT_POD].iter().try_for_each(|name| wait_registered(cluster, name))?;

    let api = cluster.api.clone();
    thread::spawn(move || {
        loop {
            attach_what_is_wanted(&api).unwrap_or_else(|error| eprintln!("the attacher: {error:#}"));
            sleep(Duration::from_millis(500));
        }
    });
    Ok(())
}

/// Creates the CSIDriver, and a DaemonSet of the same name. Gives their API paths.
pub fn deploy(cluster: &Cluster, style: &str, name: &str, attaches: bool) -> Result<[String; 2]> {
    let driver = json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "CSIDriver",
        "metadata": {"name": name},
        "spec": {"attachRequired": attaches, "fsGroupPolicy": "File"},
    });
    let objects = [driver, workload("DaemonSet", NAMESPACE, name, driver_pod(style, name))];
    objects.iter().try_for_each(|object| cluster.api.apply(object).map(drop))?;
    Ok(objects.each_ref().map(path_of))
}

pub fn wait_registered(cluster: &Cluster, name: &str) -> Result<()> {
    cluster.api.expect(CSI_NODES, json!({"spec": {"drivers": [{"name": name}]}})).map(drop)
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
        host("registry", REGISTRY),
        host("daemons", DAEMONS),
        host("control", "/stage/out/control"),
    ]);
    let mut spec = pod_spec(container, volumes);
    let registrar = json!({
        "name": "registrar",
        "command": ["/bin/csi-driver", "registrar", name],
        "securityContext": {},
        "volumeMounts": [
            {"name": "registry", "mountPath": REGISTRY},
            {"name": "sockets", "mountPath": format!("/var/lib/kubelet/plugins/{name}")},
        ],
    });
    let driver = spec["containers"][0].take();
    spec["containers"] = json!([driver, with(driver.clone(), registrar)]);
    spec["nodeName"] = Value::Null;
    spec["nodeSelector"] = json!({"kubernetes.io/hostname": NODE});
    spec
}

fn attach_what_is_wanted(api: &Api) -> Result<()> {
    for attachment in api.list(ATTACHMENTS, &json!({"status": {"attached": false}}))? {
        // A driver that is not installed has no attacher either.
        if api.list(CSI_DRIVERS, &json!({"metadata": {"name": attachment["spec"]["attacher"]}}))?.is_empty() {
            continue;
        }
        let volume = attachment["spec"]["source"]["persistentVolumeName"].as_str().unwrap_or_default();
        let status = match fs::read_to_string(control_file(volume, ATTACH)?) {
            Ok(order) if order.is_empty() => continue,
            Ok(refusal) => json!({"attachError": {"message": refusal}}),
            Err(_) => json!({"attached": true, "attachError": null}),
        };
        api.patch(&format!("{}/status", attachment_path(&attachment)), json!({"status": status}))?;
    }
    Ok(())
}

/// The source of a PersistentVolume.
pub fn disk(volume: &str) -> Value {
    source(DISK, volume, json!({}))
}

pub fn source(driver: &str, volume: &str, more: Value) -> Value {
    json!({"csi": with(json!({"driver": driver, "volumeHandle": volume}), more)})
}

/// Makes a driver misbehave until this is dropped.
pub struct Obstacle(PathBuf);

impl Obstacle {
    pub fn hold(claim: &Claim, method: &str) -> Result<Obstacle> {
        Obstacle::write(&claim.volume, method, "")
    }

    pub fn fail(claim: &Claim, method: &str, error: &str) -> Result<Obstacle> {
        Obstacle::write(&claim.volume, method, &format!("fail {error}"))
    }

    /// The driver claims success, and does nothing.
    pub fn skip(claim: &Claim, method: &str) -> Result<Obstacle> {
        Obstacle::write(&claim.volume, method, "skip")
    }

    pub fn refuse_attach(claim: &Claim, error: &str) -> Result<Obstacle> {
        Obstacle::write(&claim.volume, ATTACH, error)
    }

    pub fn crash_at_start(driver: &str, exit_code: u8) -> Result<Obstacle> {
        Obstacle::write(driver, "crash", &exit_code.to_string())
    }

    fn write(name: &str, extension: &str, text: &str) -> Result<Obstacle> {
        let file = control_file(name, extension)?;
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

fn control_file(name: &str, extension: &str) -> Result<PathBuf> {
    Ok(control()?.join(format!("{name}.{extension}")))
}

fn control() -> Result<PathBuf> {
    Ok(settings::cluster()?.join("control"))
}
