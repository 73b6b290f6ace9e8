//! Kubelet's calls for a healthy volume, in the agent's log and in its traces.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mountwatch_tests::kubernetes::paths::ATTACHMENTS;
use mountwatch_tests::pattern::{matches, require, with};
use mountwatch_tests::{Pod, wait};
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::drivers::{self, ATTACH, DISK, Obstacle, PUBLISH, STAGE, UNPUBLISH, UNSTAGE};
use crate::guest;
use crate::tenant::{Claim, Tenant};

const ATTACH_DELAY: Duration = Duration::from_secs(4);
const FILES: usize = 12_000;
const GROUP: u32 = 4321;

/// Waits for the call's record, and gives its span.
fn expect_call(cluster: &Cluster, pod: &Pod, claim: &Claim, method: &str) -> Result<Value> {
    let volume = json!({"name": claim.volume, "handle": claim.volume});
    let call = cluster.expect_record(json!({"event": "csi_call", "method": method, "volume": volume}))?;
    // A staged volume may have several pods, and has none by the time that it is unstaged.
    let owner = match method {
        STAGE => json!({"pods": [pod.json()]}),
        UNSTAGE => json!({}),
        _ => json!({"pod": pod.json()}),
    };
    require(&call, with(json!({"driver": DISK, "code": "OK"}), owner))?;
    let name = format!("csi.v1.Node/{method}");
    expect_span(cluster, json!({"trace_id": call["trace_id"], "name": name, "failed": false}))
}

fn expect_span(cluster: &Cluster, fields: Value) -> Result<Value> {
    let find = |fields: &Value| -> Vec<_> {
        cluster.collector.spans().into_iter().filter(|span| matches(span, fields)).collect()
    };
    wait::slowly(&format!("there is a span like {fields}"), || Ok(find(&fields).pop()))
        .with_context(|| format!("the trace has {:#}", json!(find(&json!({"trace_id": fields["trace_id"]})))))
}

fn time(span: &Value, which: &str) -> Result<Duration> {
    span[which].as_u64().map(Duration::from_nanos).with_context(|| format!("no {which} in {span}"))
}

#[test]
fn smoke_each_call_for_a_volume_is_logged_and_is_the_parent_of_its_helper() -> Result<()> {
    let tenant = Tenant::new("cafe")?;
    let (cluster, claim) = (tenant.cluster, tenant.claim(drivers::disk)?);
    let pod = tenant.start_pod("menu", claim.user())?;
    tenant.remove(&[&pod])?;

    for (method, helper) in [(STAGE, "mount"), (PUBLISH, "mount"), (UNPUBLISH, "umount"), (UNSTAGE, "umount")]
    {
        let call = expect_call(cluster, &pod, &claim, method)?;
        expect_span(
            cluster,
            json!({"trace_id": call["trace_id"], "parent_id": call["span_id"], "name": helper}),
        )?;
    }
    cluster.require_unblamed(&pod)
}

#[test]
fn a_set_up_shows_where_its_time_went_and_ends_before_the_container_starts() -> Result<()> {
    let tenant = Tenant::new("archive")?;
    let (cluster, files) = (tenant.cluster, json!({"volumeAttributes": {"files": FILES.to_string()}}));
    let claim = tenant.claim(|volume| drivers::source(DISK, volume, files))?;
    let mut spec = claim.user();
    spec["securityContext"] = json!({"fsGroup": GROUP});
    let pod = cluster.in_turn(|| {
        let obstacle = Obstacle::hold(&claim, ATTACH)?;
        let pod = tenant.add_pod("index", spec)?;
        cluster
            .api
            .expect(ATTACHMENTS, json!({"spec": {"source": {"persistentVolumeName": claim.volume}}}))?;
        sleep(ATTACH_DELAY);
        drop(obstacle);
        tenant.ready_pod(&pod.name)
    })?;
    let owned =
        format!("find /var/lib/kubelet/pods/{}/volumes/*/*/mount -type f -gid {GROUP} | wc -l", pod.uid);
    ensure!(guest::run(&owned)? == FILES.to_string(), "kubelet has not walked the files");

    let (stage, publish) =
        (expect_call(cluster, &pod, &claim, STAGE)?, expect_call(cluster, &pod, &claim, PUBLISH)?);
    let named = |name: &str| expect_span(cluster, json!({"trace_id": publish["trace_id"], "name": name}));
    let (attach, walk, root) = (named("wait for attach")?, named("ownership walk")?, named("volume set-up")?);
    let waited = time(&attach, "end_ns")? - time(&attach, "start_ns")?;
    ensure!(waited > ATTACH_DELAY / 2, "the wait for the attach took only {waited:?}");
    let mut reached = time(&root, "start_ns")?;
    for step in [&attach, &stage, &publish, &walk] {
        require(step, json!({"trace_id": root["trace_id"], "parent_id": root["span_id"]}))?;
        ensure!(
            time(step, "start_ns")? >= reached,
            "out of order: {:#}",
            json!([root, attach, stage, publish, walk])
        );
        reached = time(step, "end_ns")?;
    }

    // Kubelet creates the directory for a container's log before it asks the runtime for the container.
    let birth = format!("stat --format %.9W /var/log/pods/*_{}/app", pod.uid);
    let started = Duration::from_secs_f64(guest::run(&birth)?.parse()?);
    let ended = time(&root, "end_ns")?;
    ensure!(
        (reached..started).contains(&ended),
        "the container began at {started:?}, and the root is {root:#}"
    );
    tenant.remove(&[&pod])?;
    cluster.require_unblamed(&pod)
}
