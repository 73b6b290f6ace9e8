//! What must raise no incident, and what the agent must not be able to do.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use mountwatch_tests::kubernetes::{NODE, RELEASE};
use mountwatch_tests::pattern::{require, require_mention};
use mountwatch_tests::settings;
use serde_json::json;

use crate::cluster::{CLUSTER_TIMEOUT_SECONDS, TIMEOUT_SECONDS};
use crate::plugin::subject;
use crate::tenant::{Claim, Tenant, pod_spec, pod_with};
use crate::{drivers, guest};

/// How long a state must last before the agent's silence about it means something.
const QUIET_PERIOD: Duration = Duration::from_secs(CLUSTER_TIMEOUT_SECONDS + 3 * TIMEOUT_SECONDS);

/// A raw block volume that no CSI driver has a part in.
fn local_device(tenant: &Tenant) -> Result<Claim> {
    let file = format!("/run/{}", tenant.namespace);
    let path = guest::run(&format!("truncate --size 1M {file}; losetup --find --show {file}"))?;
    let here = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [NODE]});
    let affinity = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}});
    tenant.claim(|_| json!({"volumeMode": "Block", "local": {"path": path}, "nodeAffinity": affinity}))
}

#[test]
fn the_life_of_a_pod_with_every_common_kind_of_volume_is_no_incident() -> Result<()> {
    let tenant = Tenant::new("news")?;
    let (cluster, claim) = (tenant.cluster, tenant.claim(drivers::disk)?);
    tenant.create("Secret", "keys", json!({"stringData": {"key": "secret"}}))?;
    tenant.create("ConfigMap", "settings", json!({"data": {"colour": "green"}}))?;
    let device = local_device(&tenant)?;
    let sources = json!([{"serviceAccountToken": {"path": "token"}}, {"configMap": {"name": "settings"}}]);
    let volumes = json!([
        {"name": "secret", "secret": {"secretName": "keys"}},
        {"name": "projected", "projected": {"sources": sources}},
        {"name": "settings", "configMap": {"name": "settings"}},
        {"name": "scratch", "emptyDir": {}},
        {"name": "memory", "emptyDir": {"medium": "Memory"}},
        {"name": "disk", "persistentVolumeClaim": {"claimName": claim.name}},
        {"name": "device", "persistentVolumeClaim": {"claimName": device.name}},
        {"name": "unused", "emptyDir": {"medium": "Memory"}},
    ]);
    let whole = ["secret", "projected", "scratch", "memory", "disk"];
    let mut mounts = whole.map(|name| json!({"name": name, "mountPath": format!("/{name}")})).to_vec();
    mounts.push(json!({"name": "disk", "mountPath": "/part", "subPath": "part"}));
    mounts.push(json!({"name": "settings", "mountPath": "/colour", "subPath": "colour"}));
    let devices = json!([{"name": "device", "devicePath": "/dev/raw"}]);
    let container = json!({"name": "app", "volumeMounts": mounts, "volumeDevices": devices});
    let pod = tenant.start_pod("site", pod_spec(container, volumes))?;

    let table = guest::mounts_with(&pod.uid)?.join("\n");
    for kind in ["~secret", "~projected", "~empty-dir", "~csi", "~local-volume", "volume-subpaths"] {
        require_mention(&table, kind)?;
    }
    sleep(QUIET_PERIOD);
    require(&cluster.why(&[&subject(&pod)], 0)?, json!({"incidents": [], "degraded": []}))?;
    let answer = cluster.why(&[&device.subject(), "--live"], 0)?;
    require(&answer, json!({"live": [{"report": {"volume_mounted": true}}]}))?;

    cluster.api.delete(&pod.api_path())?;
    tenant.wait_until_gone(&pod)?;
    sleep(QUIET_PERIOD);
    cluster.require_unblamed(&pod)
}

#[test]
fn a_missing_secret_or_image_is_left_to_kubelet() -> Result<()> {
    let tenant = Tenant::new("forum")?;
    let cluster = tenant.cluster;
    let no_secret = tenant.add_pod("no-secret", pod_with(json!({"secret": {"secretName": "missing"}})))?;
    require_mention(cluster.expect_kubernetes_event(&no_secret, "FailedMount")?, "not found")?;
    let mut spec = tenant.claim(drivers::disk)?.user();
    spec["containers"][0]["image"] = json!("localhost/missing:1");
    let no_image = cluster.in_turn(|| {
        let pod = tenant.add_pod("no-image", spec)?;
        cluster.expect_kubernetes_event(&pod, "ErrImageNeverPull")?;
        Ok(pod)
    })?;

    sleep(QUIET_PERIOD);
    tenant.require_waiting(&no_secret)?;
    for (pod, code) in [(&no_secret, 1), (&no_image, 0)] {
        require(&cluster.why(&[&subject(pod)], code)?, json!({"incidents": []}))?;
        cluster.require_unblamed(pod)?;
        cluster.api.delete(&pod.api_path())?;
    }
    Ok(())
}

#[test]
fn smoke_the_agents_account_cannot_read_secrets() -> Result<()> {
    let tenant = Tenant::new("vault")?;
    let tools = &tenant.cluster.tools;
    tenant.create("Secret", "keys", json!({"stringData": {"key": "secret"}}))?;
    let token = tools.agents_token()?;
    let get = |what: &[&str]| tools.finish("kubectl", &[&["--token", &token, "get"], what].concat());

    ensure!(get(&["pods", "--all-namespaces"])?.code == 0, "the token does not work at all");
    require_mention(get(&["secret", "keys", "--namespace", &tenant.namespace])?.stderr, "Forbidden")?;
    require_mention(get(&["secrets", "--namespace", RELEASE])?.stderr, "Forbidden")
}

#[test]
fn smoke_the_api_server_accepts_the_plain_manifest() -> Result<()> {
    let tenant = Tenant::new("plain")?;
    let manifest = settings::chart()?.with_file_name("mountwatch.yaml").display().to_string();
    let verdicts = tenant.cluster.tools.kubectl(&["apply", "--dry-run=server", "--filename", &manifest])?;
    require_mention(verdicts, "daemonset.apps/mountwatch")
}
