//! A staged node with an API server, and pods that exist on both.

use std::path::PathBuf;

use anyhow::{Context, Result};
use mountwatch_tests::kubernetes::{ControlPlane, NODE, isolate_network};
use mountwatch_tests::pattern::with;
use mountwatch_tests::{Agent, Fuse, Hang, Launch, Node, Pod, PodVolume, Volume, call, names, settings};
use serde_json::{Value, json};

pub struct Site {
    pub control_plane: ControlPlane,
    pub node: Node,
    pub namespace: String,
    pub kubeconfig: PathBuf,
}

/// A pod whose volume is mounted, and which only the API can name: it has no log directory.
pub struct Tenant {
    pub site: PodVolume,
    pub claim: String,
    pub class: String,
    pub workload: String,
}

impl Site {
    pub fn start(name: &str) -> Result<Site> {
        isolate_network()?;
        let node = Node::with_lifetime(settings::patience() * 20)?;
        let directory =
            settings::output_directory().context("STAGE_OUT is not set")?.join(format!("api-{name}"));
        let control_plane = ControlPlane::start(&node, &directory)?;
        control_plane.tools.install_chart(&json!({}))?;
        control_plane.api.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE}}))?;
        let namespace = names::random("team");
        control_plane.api.add_namespace(&namespace)?;
        Ok(Site { kubeconfig: control_plane.agents_kubeconfig()?, control_plane, node, namespace })
    }

    pub fn launch(&self) -> Launch<'_> {
        // The tests run side by side, and agents that use fentry disturb each other.
        Launch::new(&self.node, &["run", "--calls=tracepoint", "--node-name", NODE, "--kubeconfig"])
            .argument(&self.kubeconfig)
    }

    pub fn start_agent(&self) -> Result<Agent> {
        self.launch().start()
    }

    /// Writes a PersistentVolume, and a claim that is bound to it.
    pub fn add_volume(&self, metadata: Value, source: Value, claim: &str, class: &str) -> Result<()> {
        let (api, size) = (&self.control_plane.api, json!({"storage": "1Gi"}));
        let common = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": class});
        let claim = json!({"namespace": self.namespace, "name": claim});
        let own = with(json!({"capacity": size, "claimRef": claim}), source);
        let spec = with(common.clone(), own);
        api.apply(
            &json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}),
        )?;
        let spec = with(common, json!({"resources": {"requests": size}, "volumeName": metadata["name"]}));
        api.apply(
            &json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": claim, "spec": spec}),
        )
        .map(drop)
    }

    /// Writes the objects of a running pod of a Deployment, with `shape` applied to the pod's.
    pub fn add_tenant(&self, shape: impl FnOnce(&mut Value)) -> Result<Tenant> {
        let (api, volume) = (&self.control_plane.api, Volume::random());
        let [claim, class, workload] = ["data", "class", "shop"].map(names::random);
        let source = json!({"csi": {"driver": volume.driver, "volumeHandle": volume.handle}});
        self.add_volume(json!({"name": volume.name}), source, &claim, &class)?;

        let mut object = self.pod_object(&workload, json!({"persistentVolumeClaim": {"claimName": claim}}));
        let hash = names::hex(10);
        let name = format!("{workload}-{hash}");
        object["metadata"]["labels"] = json!({"pod-template-hash": hash});
        object["metadata"]["ownerReferences"] = json!([
            {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": names::uuid(), "controller": true}
        ]);
        shape(&mut object);
        let pod = Pod::from_object(&api.apply(&object)?);
        let path = pod.mount_point(&self.node, &volume)?;
        self.node.init().run(call::mount_tmpfs(&path))?;
        api.patch(&format!("{}/status", pod.api_path()), json!({"status": running(&object)}))?;
        Ok(Tenant { site: PodVolume { pod, volume, path }, claim, class, workload })
    }

    pub fn put_on_fuse(&self, tenant: &Tenant) -> Result<Fuse> {
        self.node.init().run(call::umount(&tenant.site.path, 0))?;
        Fuse::mount(&self.node, &tenant.site.path)
    }

    /// Replaces the tenant's volume with one whose FUSE daemon is stopped, and has a process hang on it.
    pub fn hang(&self, tenant: &Tenant) -> Result<Hang> {
        Hang::stopped_on(&self.node, tenant.site.clone(), self.put_on_fuse(tenant)?)
    }

    /// Writes a pod that has this volume, and that no kubelet starts.
    pub fn add_waiting_pod(&self, volume: Value) -> Result<Pod> {
        Ok(Pod::from_object(&self.control_plane.api.apply(&self.pod_object("next", volume))?))
    }

    fn pod_object(&self, prefix: &str, volume: Value) -> Value {
        let mounts = json!([{"name": "data", "mountPath": "/data"}]);
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"namespace": self.namespace, "name": names::random(prefix)},
            "spec": {
                "nodeName": NODE,
                "containers": [{"name": "app", "image": "localhost/app:1", "volumeMounts": mounts}],
                "volumes": [with(json!({"name": "data"}), volume)],
            },
        })
    }
}

impl Tenant {
    /// What an incident says of this pod when the API answers.
    pub fn names(&self) -> Value {
        let workload = json!({"workload": {"kind": "Deployment", "name": self.workload}});
        json!({
            "pods": [with(self.site.pod.json(), workload)],
            "volumes": [{"pv": self.site.volume.name, "pvc": self.claim, "storage_class": self.class}],
        })
    }
}

/// The status that kubelet would write.
fn running(pod: &Value) -> Value {
    let since = "2025-01-01T00:00:00Z";
    let conditions = ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"]
        .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": since}));
    let status = |container: &Value| {
        json!({
            "name": container["name"],
            "image": container["image"],
            "imageID": format!("localhost/app@sha256:{}", names::hex(64)),
            "containerID": format!("containerd://{}", names::hex(64)),
            "ready": true,
            "restartCount": 0,
            "state": {"running": {"startedAt": since}},
        })
    };
    let containers: Vec<_> = pod["spec"]["containers"].as_array().into_iter().flatten().map(status).collect();
    json!({"phase": "Running", "startTime": since, "conditions": conditions, "containerStatuses": containers})
}
