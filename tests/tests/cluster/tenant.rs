//! A scenario's own namespace, and the claims, pods and workloads in it.

use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use anyhow::{Result, ensure};
use mountwatch_tests::kubernetes::NODE;
use mountwatch_tests::pattern::{require, with};
use mountwatch_tests::{Pod, names, wait};
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::guest;

/// Each scenario holds this to read. One that disturbs the whole node holds it to write.
static SHARED_NODE: RwLock<()> = RwLock::new(());

pub struct Tenant {
    pub cluster: &'static Cluster,
    pub namespace: String,
    share: Option<RwLockReadGuard<'static, ()>>,
}

/// A claim, and the PersistentVolume that it is bound to.
pub struct Claim {
    pub name: String,
    pub volume: String,
    pub class: String,
    namespace: String,
}

impl Claim {
    /// How the agent names it.
    pub fn json(&self) -> Value {
        json!({"pv": self.volume, "pvc": self.name, "pvc_namespace": self.namespace, "storage_class": self.class})
    }

    pub fn subject(&self) -> String {
        format!("pvc/{}/{}", self.namespace, self.name)
    }

    /// The spec of a pod that mounts this on `/data`.
    pub fn user(&self) -> Value {
        pod_with(json!({"persistentVolumeClaim": {"claimName": self.name}}))
    }
}

/// The spec of a pod that mounts this volume on `/data`, and sleeps.
pub fn pod_with(volume: Value) -> Value {
    let container = json!({"name": "app", "volumeMounts": [{"name": "data", "mountPath": "/data"}]});
    pod_spec(container, json!([with(json!({"name": "data"}), volume)]))
}

pub fn pod_spec(container: Value, volumes: Value) -> Value {
    json!({
        "nodeName": NODE,
        "hostNetwork": true,
        "dnsPolicy": "Default",
        "automountServiceAccountToken": false,
        "terminationGracePeriodSeconds": 1,
        "containers": [with(json!({"image": "localhost/test-tools:1", "imagePullPolicy": "Never"}), container)],
        "volumes": volumes,
    })
}

/// A workload of one pod, which has the label `app`.
pub fn workload(kind: &str, namespace: &str, name: &str, spec: Value) -> Value {
    let labels = json!({"app": name});
    json!({
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"namespace": namespace, "name": name},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}},
    })
}

pub fn pods_of(namespace: &str, workload: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/pods?labelSelector=app={workload}")
}

impl Tenant {
    pub fn new(prefix: &str) -> Result<Tenant> {
        let share = Some(SHARED_NODE.read().unwrap_or_else(PoisonError::into_inner));
        Ok(Tenant { share, ..Tenant::in_namespace(Cluster::get()?, prefix)? })
    }

    /// Another namespace for the same scenario.
    pub fn neighbour(&self, prefix: &str) -> Result<Tenant> {
        Tenant::in_namespace(self.cluster, prefix)
    }

    fn in_namespace(cluster: &'static Cluster, prefix: &str) -> Result<Tenant> {
        let namespace = names::random(prefix);
        cluster.api.add_namespace(&namespace)?;
        Ok(Tenant { cluster, namespace, share: None })
    }

    /// Waits for the other scenarios to end.
    pub fn have_node_alone(&mut self) -> RwLockWriteGuard<'static, ()> {
        self.share = None;
        SHARED_NODE.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn create(&self, kind: &str, name: &str, fields: Value) -> Result<Value> {
        let metadata = json!({"namespace": self.namespace, "name": name, "labels": {"app": name}});
        self.cluster.api.apply(&with(json!({"apiVersion": "v1", "kind": kind, "metadata": metadata}), fields))
    }

    /// Provisions a volume from `source`, which is given the volume's name, and has Kubernetes bind a claim to it.
    pub fn claim(&self, source: impl FnOnce(&str) -> Value) -> Result<Claim> {
        let (name, class) = (names::random("data"), names::random("class"));
        let (volume, size) = (format!("pvc-{}", names::uuid()), json!({"storage": "1Gi"}));
        let source = source(&volume);
        let mode = source["volumeMode"].as_str().unwrap_or("Filesystem");
        let common = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": class, "volumeMode": mode});
        self.cluster.api.apply(&json!({
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": volume},
            "spec": with(with(common.clone(), json!({"capacity": size})), source),
        }))?;
        let spec = with(common, json!({"resources": {"requests": size}}));
        self.create("PersistentVolumeClaim", &name, json!({"spec": spec}))?;
        let claims = format!("/api/v1/namespaces/{}/persistentvolumeclaims", self.namespace);
        self.cluster
            .api
            .expect(&claims, json!({"spec": {"volumeName": volume}, "status": {"phase": "Bound"}}))?;
        Ok(Claim { name, volume, class, namespace: self.namespace.clone() })
    }

    /// Creates a pod that may never start.
    pub fn add_pod(&self, prefix: &str, spec: Value) -> Result<Pod> {
        Ok(Pod::from_object(&self.create("Pod", &names::random(prefix), json!({"spec": spec}))?))
    }

    pub fn start_pod(&self, prefix: &str, spec: Value) -> Result<Pod> {
        self.cluster.in_turn(|| self.ready_pod(&self.add_pod(prefix, spec)?.name))
    }

    /// Creates a workload, and gives its pod once that is ready.
    pub fn start_workload(&self, kind: &str, name: &str, spec: Value) -> Result<Pod> {
        self.cluster.in_turn(|| {
            self.cluster.api.apply(&workload(kind, &self.namespace, name, spec))?;
            self.ready_pod(name)
        })
    }

    pub fn ready_pod(&self, app: &str) -> Result<Pod> {
        self.cluster.ready_pod(&pods_of(&self.namespace, app))
    }

    pub fn wait_until_gone(&self, pod: &Pod) -> Result<()> {
        wait::slowly(&format!("{} is gone", pod.name), || {
            let found = self.cluster.api.find(&pod.api_path())?;
            Ok(found.is_none_or(|found| found["metadata"]["uid"] != pod.uid).then_some(()))
        })
    }

    /// Deletes the pods, and waits until they are gone.
    pub fn remove(&self, pods: &[&Pod]) -> Result<()> {
        pods.iter().try_for_each(|pod| self.cluster.api.delete(&pod.api_path()))?;
        pods.iter().try_for_each(|pod| self.wait_until_gone(pod))
    }

    pub fn require_waiting(&self, pod: &Pod) -> Result<()> {
        let state = json!({"waiting": {"reason": "ContainerCreating"}});
        require(
            &self.cluster.api.get(&pod.api_path())?["status"],
            json!({"containerStatuses": [{"state": state}]}),
        )
    }

    /// Requires that the pod is deleted and its containers have ended, and yet it is still there.
    pub fn require_stuck_terminating(&self, pod: &Pod) -> Result<()> {
        let object = self.cluster.api.get(&pod.api_path())?;
        ensure!(object["metadata"]["deletionTimestamp"].is_string(), "not deleted: {object:#}");
        let running =
            guest::run(&format!("cat /sys/fs/cgroup/kubepods/*/pod{}/*/cgroup.procs || true", pod.uid))?;
        ensure!(
            !running.lines().any(|line| line.parse::<u32>().is_ok()),
            "{} still runs {running}",
            pod.name
        );
        Ok(())
    }
}
