//! A CSI driver that belongs to one scenario, which can therefore break it.

use anyhow::Result;
use mountwatch_tests::{Pod, names, wait};
use serde_json::{Value, json};

use crate::drivers::{self, NAMESPACE};
use crate::guest;
use crate::tenant::{Claim, Tenant, pods_of};

pub struct OwnDriver<'a> {
    tenant: &'a Tenant,
    pub name: String,
    pub pod: Pod,
    objects: [String; 2],
}

pub fn random_name() -> String {
    format!("{}.csi.example.com", names::random("store"))
}

impl<'a> OwnDriver<'a> {
    /// Its volumes need no attach.
    pub fn install(tenant: &'a Tenant) -> Result<OwnDriver<'a>> {
        OwnDriver::install_as(tenant, random_name(), false)
    }

    pub fn install_as(tenant: &'a Tenant, name: String, attaches: bool) -> Result<OwnDriver<'a>> {
        let cluster = tenant.cluster;
        cluster.in_turn(|| {
            let objects = drivers::deploy(cluster, "disk", &name, attaches)?;
            drivers::wait_registered(cluster, &name)?;
            let pod = cluster.ready_pod(&pods_of(NAMESPACE, &name))?;
            Ok(OwnDriver { tenant, name, pod, objects })
        })
    }

    /// `more` has further fields of the volume's source.
    pub fn claim(&self, more: Value) -> Result<Claim> {
        self.tenant.claim(|volume| drivers::source(&self.name, volume, more))
    }

    /// A command that prints the driver's PID on the node.
    pub fn finder(&self) -> String {
        format!("pgrep --full '^/bin/csi-driver disk {}'", self.name)
    }

    /// How the agent names it as a culprit.
    pub fn json(&self) -> Value {
        json!({"driver": self.name, "pod": self.pod.json(), "container": "driver"})
    }

    /// Has the DaemonSet start a new pod, which spares the wait for kubelet's next restart.
    pub fn replace_pod(&self) -> Result<()> {
        self.tenant.remove(&[&self.pod])?;
        self.tenant.cluster.ready_pod(&pods_of(NAMESPACE, &self.name)).map(drop)
    }

    /// Removes the pods that use the driver, and then the driver.
    pub fn uninstall(self, users: &[&Pod]) -> Result<()> {
        self.tenant.remove(users)?;
        let staged = format!("/csi/{}/", self.name);
        wait::slowly("the volumes are unstaged", || {
            Ok(guest::mounts_with(&staged)?.is_empty().then_some(()))
        })?;
        self.objects.iter().try_for_each(|path| self.tenant.cluster.api.delete(path))
    }
}
