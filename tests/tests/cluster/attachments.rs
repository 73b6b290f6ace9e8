//! A pod waits because its disk is attached to another node, which exists only as API objects.

use anyhow::{Result, ensure};
use mountwatch_tests::kubernetes::NODE;
use mountwatch_tests::kubernetes::paths::{ATTACHMENTS, attachment_path};
use mountwatch_tests::pattern::{elements, require, require_mention, with};
use mountwatch_tests::{Pod, names};
use serde_json::{Value, json};

use crate::drivers::{self, DISK, Obstacle};
use crate::plugin::subject;
use crate::tenant::{Claim, Tenant};

const VERDICTS: [&str; 3] = ["in-use-there", "dangling", "unverified"];
const AZURE_GROUP: &str = "/subscriptions/0000/resourceGroups/nodes/providers/Microsoft.Compute";

/// Writes what the other node's kubelet would.
struct OtherNode<'a> {
    tenant: &'a Tenant,
    name: String,
}

impl<'a> OtherNode<'a> {
    fn join(tenant: &'a Tenant) -> Result<OtherNode<'a>> {
        let name = names::random("node");
        let annotations = json!({"volumes.kubernetes.io/controller-managed-attach-detach": "true"});
        let metadata = json!({"name": name, "annotations": annotations});
        tenant.cluster.api.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata}))?;
        let node = OtherNode { tenant, name };
        node.report(json!({"conditions": [{"type": "Ready", "status": "True"}]}))?;
        Ok(node)
    }

    fn report(&self, status: Value) -> Result<()> {
        let path = format!("/api/v1/nodes/{}/status", self.name);
        self.tenant.cluster.api.patch(&path, json!({"status": status})).map(drop)
    }

    /// Puts a pod there. Gives it, and the VolumeAttachment that the real controller makes for it.
    fn use_disk(&self, claim: &Claim) -> Result<(Pod, String)> {
        let api = &self.tenant.cluster.api;
        let pod = self.tenant.add_pod("old", with(claim.user(), json!({"nodeName": self.name})))?;
        let attachment =
            api.expect(ATTACHMENTS, json!({"spec": {"nodeName": self.name}, "status": {"attached": true}}))?;
        let volume = format!("kubernetes.io/csi/{DISK}^{}", claim.volume);
        let attached = json!({"volumesAttached": [{"name": volume}]});
        api.expect("/api/v1/nodes", json!({"metadata": {"name": self.name}, "status": attached}))?;
        self.report(json!({"volumesInUse": [volume]}))?;
        Ok((pod, attachment_path(&attachment)))
    }

    fn release_disk(&self, pod: &Pod) -> Result<()> {
        self.tenant.cluster.api.force_delete(pod)?;
        self.report(json!({"volumesInUse": null}))
    }
}

/// Requires an incident that is `info` with no Event at first, and a Warning later.
fn expect_attached_to(tenant: &Tenant, pod: &Pod, claim: &Claim, node: &str, verdict: &str) -> Result<Value> {
    let cluster = tenant.cluster;
    let diagnosis = json!({
        "cause": "attached-elsewhere",
        "culprit": {"node": node},
        "pods": [pod.json()],
        "volumes": [claim.json()],
        "evidence": [{"kind": verdict}],
    });
    let early = cluster.diagnose(&subject(pod), with(diagnosis.clone(), json!({"severity": "info"})))?;
    ensure!(cluster.events_about(&pod.uid)?.is_empty(), "an Event while the wait is normal");
    require_mention(cluster.expect_warning(pod, "AttachedElsewhere")?, node)?;
    let late = cluster
        .diagnose(&subject(pod), with(diagnosis, json!({"id": early["id"], "severity": "critical"})))?;

    let verdicts =
        elements(&late["evidence"]).iter().filter(|note| VERDICTS.iter().any(|kind| note["kind"] == *kind));
    ensure!(verdicts.count() == 1, "more than one verdict: {late:#}");
    tenant.require_waiting(pod)?;
    Ok(late)
}

#[test]
fn a_disk_that_is_in_use_on_another_node_is_waited_for() -> Result<()> {
    let tenant = Tenant::new("wiki")?;
    let (cluster, claim, other) = (tenant.cluster, tenant.claim(drivers::disk)?, OtherNode::join(&tenant)?);
    let (old, _) = other.use_disk(&claim)?;

    let pod = tenant.add_pod("new", claim.user())?;
    require_mention(cluster.expect_kubernetes_event(&pod, "FailedAttachVolume")?, "Multi-Attach")?;
    let incident = expect_attached_to(&tenant, &pod, &claim, &other.name, "in-use-there")?;
    // The other node has no agent to ask, which must not go unsaid.
    let answer = cluster.why(&[&subject(&pod), "--live"], 1)?;
    require(&answer, json!({"live": [{"node": NODE, "report": {"incidents": [{"id": incident["id"]}]}}]}))?;
    let unasked =
        elements(&answer["live"]).iter().any(|live| live["node"] == other.name && live["error"].is_string());
    ensure!(unasked, "nothing is said of the other node: {answer:#}");

    other.release_disk(&old)?;
    tenant.ready_pod(&pod.name)?;
    cluster.expect_recovery(&incident)
}

#[test]
fn a_disk_whose_detach_fails_is_dangling() -> Result<()> {
    let tenant = Tenant::new("crm")?;
    let (cluster, claim, other) = (tenant.cluster, tenant.claim(drivers::disk)?, OtherNode::join(&tenant)?);
    let (old, attachment) = other.use_disk(&claim)?;

    // An attacher keeps its finalizer on an attachment until the detach succeeds.
    cluster.api.patch(
        &attachment,
        json!({"metadata": {"finalizers": ["external-attacher/disk-csi-example-com"]}}),
    )?;
    other.release_disk(&old)?;
    let failure =
        json!({"detachError": {"message": "rpc error: code = Internal desc = the update of the VM failed"}});
    cluster.api.patch(&format!("{attachment}/status"), json!({"status": failure}))?;
    // After a failed detach the controller no longer holds the attach back. The provider does, and names no node.
    let _refusal = Obstacle::refuse_attach(&claim, "rpc error: code = Internal desc = the disk is busy")?;
    let pod = tenant.add_pod("new", claim.user())?;
    cluster.expect_kubernetes_event(&pod, "FailedAttachVolume")?;
    require(&cluster.api.get(&attachment)?, json!({"status": {"attached": true}}))?;

    let incident = expect_attached_to(&tenant, &pod, &claim, &other.name, "dangling")?;
    cluster.save_snapshot(&incident, "failed-detach")?;
    cluster.api.delete(&pod.api_path())?;
    cluster.expect_closing(&incident, "abandoned")
}

/// No object says where the disk is. Only the error of each attempt to attach it does.
fn attach_fails_naming(tenant: &Tenant, machine: &str, verdict: &str) -> Result<()> {
    let (cluster, claim) = (tenant.cluster, tenant.claim(drivers::disk)?);
    let error = format!(
        "rpc error: code = Internal desc = disk({AZURE_GROUP}/disks/{}) already attached to \
         node({AZURE_GROUP}/virtualMachines/{machine}), could not be attached to node({NODE})",
        claim.volume
    );
    let _refusal = Obstacle::refuse_attach(&claim, &error)?;
    let pod = tenant.add_pod("new", claim.user())?;
    require_mention(cluster.expect_kubernetes_event(&pod, "FailedAttachVolume")?, machine)?;

    let incident = expect_attached_to(tenant, &pod, &claim, machine, verdict)?;
    require(&incident, json!({"evidence": [{"kind": "attach-error"}]}))?;
    cluster.api.delete(&pod.api_path())?;
    cluster.expect_closing(&incident, "abandoned")
}

#[test]
fn an_attach_error_alone_names_a_node_that_does_not_use_the_disk() -> Result<()> {
    let tenant = Tenant::new("erp")?;
    attach_fails_naming(&tenant, &OtherNode::join(&tenant)?.name, "dangling")
}

#[test]
fn an_attach_error_alone_names_a_machine_that_is_no_node() -> Result<()> {
    attach_fails_naming(&Tenant::new("blog")?, &names::random("vm"), "unverified")
}
