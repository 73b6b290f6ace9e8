//! Attaches that the real controller starts, and that the provider refuses.

use std::collections::HashMap;

use anyhow::{Context, Result};
use mountwatch_tests::kubernetes::NODE;
use mountwatch_tests::kubernetes::paths::{ATTACHMENTS, attachment_path};
use mountwatch_tests::pattern::{require_mention, with};
use mountwatch_tests::{Agent, Pod, call, names, wait};
use serde_json::{Value, json};

use crate::site::Site;

const DRIVER: &str = "disk.csi.example.com";
const OWN_MACHINE: &str = "i-0a1";
/// With no digit or hyphen, it could be a word of the error's prose.
const OTHER_NODE: &str = "alpha";

fn start(name: &str) -> Result<(Site, Agent)> {
    let site = Site::start(name)?;
    let annotations = json!({"volumes.kubernetes.io/controller-managed-attach-detach": "true"});
    for (node, machine) in [(NODE, OWN_MACHINE), (OTHER_NODE, "i-0b2")] {
        let (metadata, spec) = (
            json!({"name": node, "annotations": annotations}),
            json!({"providerID": format!("aws:///z/{machine}")}),
        );
        let object = json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec});
        site.control_plane.api.apply(&object)?;
    }
    // For Portworx, the controller asks whether the node's kubelet translates it too.
    let annotations =
        json!({"storage.alpha.kubernetes.io/migrated-plugins": "kubernetes.io/portworx-volume"});
    let (metadata, spec) = (json!({"name": NODE, "annotations": annotations}), json!({"drivers": []}));
    site.control_plane.api.apply(
        &json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": metadata, "spec": spec}),
    )?;
    let agent = site.launch().argument("--cluster-timeout=4s").start()?;
    Ok((site, agent))
}

/// Gives the source by which a pod has a new PersistentVolume.
fn claim(site: &Site, source: Value, metadata: Value) -> Result<Value> {
    let name = names::random("data");
    site.add_volume(with(json!({"name": names::random("pv")}), metadata), source, &name, "disks")?;
    Ok(json!({"persistentVolumeClaim": {"claimName": name}}))
}

/// Starts the controllers, and answers the VolumeAttachments that they make with errors.
fn refuse(site: &Site, count: usize, error: impl Fn(&Value) -> String) -> Result<()> {
    let api = &site.control_plane.api;
    site.control_plane.start_controllers(&site.node)?;
    let attachments = wait::slowly("the controller attaches them all", || {
        Ok(Some(api.list(ATTACHMENTS, &json!({}))?).filter(|all| all.len() == count))
    })?;
    attachments.iter().try_for_each(|attachment| {
        let status = json!({"status": {"attachError": {"message": error(attachment)}}});
        api.patch(&format!("{}/status", attachment_path(attachment)), status).map(drop)
    })
}

/// The agent paces its questions, so many pods take longer than an expectation waits.
fn expect(agent: &Agent, pod: &Pod, fields: Value) -> Result<Value> {
    let wanted = with(json!({"pods": [pod.json()]}), fields);
    wait::slowly(&wanted.to_string(), || Ok(agent.events(wanted.clone())?.pop()))
        .with_context(|| agent.transcript())
}

fn in_tree_kinds() -> [Value; 7] {
    let id = names::random("vol");
    let uri = format!("/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/{id}");
    [
        json!({"awsElasticBlockStore": {"volumeID": format!("aws://eu-west-1a/{id}")}}),
        json!({"azureDisk": {"kind": "Managed", "diskName": id, "diskURI": uri}}),
        json!({"azureFile": {"shareName": id, "secretName": "azure-storage-account-files-secret"}}),
        json!({"cinder": {"volumeID": id}}),
        json!({"gcePersistentDisk": {"pdName": id}}),
        json!({"portworxVolume": {"volumeID": id}}),
        json!({"vsphereVolume": {"volumePath": format!("[store] disks/{id}.vmdk")}}),
    ]
}

/// The name of a VolumeAttachment is a hash of driver and handle, so the agent finds the error only if it translates
/// a volume exactly as Kubernetes does.
#[test]
fn every_in_tree_kind_is_followed_under_the_names_that_kubernetes_gives_it() -> Result<()> {
    let (site, agent) = start("in-tree")?;
    let in_zones = |zones: &str| {
        let annotations = json!({"kubernetes.io/azure-file-resource-group": "files"});
        json!({"labels": {"topology.kubernetes.io/zone": zones}, "annotations": annotations})
    };
    let regional = json!({"gcePersistentDisk": {"pdName": names::random("vol")}});
    let mut sources = vec![claim(&site, regional, in_zones("us-east1-b__us-east1-c"))?];
    for (persistent, inline) in in_tree_kinds().into_iter().zip(in_tree_kinds()) {
        sources.extend([claim(&site, persistent, in_zones("us-east1-b"))?, inline]);
    }
    let pods = sources.into_iter().map(|source| site.add_waiting_pod(source)).collect::<Result<Vec<_>>>()?;
    refuse(&site, pods.len(), |_| {
        format!("the volume is currently attached to different node {OTHER_NODE}")
    })?;

    let diagnosis = json!({
        "cause": "attached-elsewhere",
        "culprit": {"node": OTHER_NODE},
        "evidence": [{"kind": "attach-error"}, {"kind": "kubelet-message"}],
    });
    let incidents =
        pods.iter().map(|pod| expect(&agent, pod, diagnosis.clone())).collect::<Result<Vec<_>>>()?;

    // Kubelet names a volume's directory as the controller's message names the volume.
    for pod in &pods {
        let events = format!("/api/v1/namespaces/{}/events", pod.namespace);
        let event = site.control_plane.api.expect(&events, json!({"involvedObject": pod.json()}))?;
        let name = event["message"].as_str().and_then(|text| text.split('"').nth(1)).context("no name")?;
        let below = format!("volumes/kubernetes.io~csi/{}/mount", name.replace('/', "~"));
        site.node.init().run(call::mount_tmpfs(&pod.directory(&site.node, &below)?))?;
    }
    incidents.iter().try_for_each(|incident| agent.expect_recovery(incident).map(drop))
}

#[test]
fn an_attach_error_blames_only_another_machine() -> Result<()> {
    let (site, agent) = start("attach-errors")?;
    let mut errors = HashMap::new();
    let mut stage = |holder: &str| {
        let volume = names::random("pv");
        errors.insert(json!(volume), format!("vol-1 is already attached to {holder}"));
        let source = json!({"csi": {"driver": DRIVER, "volumeHandle": volume}});
        site.add_waiting_pod(claim(&site, source, json!({"name": volume}))?)
    };
    let own = [stage(&format!("node({NODE})"))?, stage(&format!("instance \"{OWN_MACHINE}\""))?];
    let (prose, machine) = (stage("an instance status code: 400")?, stage("instance \"i-0b2\"")?);
    refuse(&site, errors.len(), |attachment| {
        errors[&attachment["spec"]["source"]["persistentVolumeName"]].clone()
    })?;

    let with_error = |cause: &str, culprit: Value| json!({"cause": cause, "culprit": culprit, "evidence": [{"kind": "attach-error"}]});
    let incident = expect(&agent, &machine, with_error("attached-elsewhere", json!({"node": "i-0b2"})))?;
    let command = incident["remedy"][0]["command"].as_str().context("no remedy")?;
    let kubectl = site.control_plane.tools.command("kubectl")?;
    let mut shell = std::process::Command::new("/bin/sh");
    shell.envs(kubectl.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let found = shell.args(["-c", &format!("PATH=$PATH:/usr/bin:/bin; {command}")]).output()?;
    require_mention(String::from_utf8(found.stdout)?, OTHER_NODE)?;

    expect(&agent, &prose, with_error("attached-elsewhere", Value::Null))?;
    for pod in &own {
        expect(&agent, pod, with_error("mount-not-attempted", json!({"driver": DRIVER})))?;
        agent.expect_none(json!({"cause": "attached-elsewhere", "pods": [pod.json()]}))?;
    }
    Ok(())
}
