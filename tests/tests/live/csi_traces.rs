//! A CSI call is the parent span of the work that it causes, and shows while it is still stuck.

use std::path::Path;
use std::thread::sleep;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use mountwatch_tests::grpc::{Code, Handling};
use mountwatch_tests::otlp::Receiver;
use mountwatch_tests::pattern::{elements, matches, require};
use mountwatch_tests::{Action, Fuse, Launch, call, settings};
use serde_json::{Value, json};

use crate::csi_stage::{Parties, publish_in_memory};

const PUBLISH: &str = "csi.v1.Node/NodePublishVolume";
const SPAN_KIND_CLIENT: i32 = 3;

fn exporting_to(receiver: &Receiver) -> Result<Parties> {
    Parties::around(|node| {
        Launch::new(node, &["run"]).env("OTEL_EXPORTER_OTLP_ENDPOINT", &receiver.endpoint).start()
    })
}

/// Requires a span of each name, each the child of the one before, from the trace's root down.
fn require_lineage(trace: &Value, names: &[&str]) -> Result<()> {
    let mut parent = &Value::Null;
    for name in names {
        let wanted = json!({"name": name, "parent_id": parent});
        let span = elements(&trace["spans"]).iter().find(|span| matches(span, &wanted));
        parent = &span.with_context(|| format!("no {name} in {names:?}: {trace:#}"))?["span_id"];
    }
    Ok(())
}

#[test]
fn a_call_parents_its_helpers_syscalls_and_fuse_requests() -> Result<()> {
    let parties = Parties::launch(&["run", "--show-traces"])?;
    let Parties { agent, driver, kubelet, node } = &parties;
    let (direct, helped) = (parties.site()?, parties.site()?);
    let fuse = Fuse::mount(node, &node.directory("store")?)?;
    let staging = helped.volume.staging_point(node)?;
    let mount = |target: &Path| Action::run(&["mount", "-t", "tmpfs", "tmpfs", &target.to_string_lossy()]);
    driver.handle(&direct.pod.uid, Handling::perform(call::bind(&fuse.path.join("dir"), &direct.path)))?;
    driver.handle(&helped.pod.uid, Handling::perform(mount(&helped.path)))?;
    driver.handle("NodeStageVolume", Handling::perform(call::mount_tmpfs(&staging)))?;

    kubelet.run(driver.attempt(&driver.stage(&helped.volume, &staging)))?;
    kubelet.run(driver.attempt(&driver.publish(&helped)))?;
    fuse.daemon.stop()?;
    kubelet.start(driver.attempt(&driver.publish(&direct)))?;
    let incident = agent.expect_incident(json!({"cause": "fuse-daemon-stopped"}))?;
    fuse.daemon.resume()?;
    kubelet.finish()?;
    agent.expect_recovery(&incident)?;

    let (direct, helped) =
        (parties.expect_call(&direct, json!({}))?, parties.expect_call(&helped, json!({}))?);
    agent.terminate()?;
    let trace_of = |call: &Value| agent.expect(json!({"event": "trace", "trace_id": call["trace_id"]}));
    require_lineage(&trace_of(&direct)?, &["volume set-up", PUBLISH, "mount", "FUSE LOOKUP"])?;
    let helped = trace_of(&helped)?;
    require_lineage(&helped, &["volume set-up", "csi.v1.Node/NodeStageVolume", "mount"])?;
    require_lineage(&helped, &["volume set-up", PUBLISH, "mount", "mount"])?;
    agent.expect_none(json!({"event": "trace", "spans": [{"name": "csi.v1.Node/NodeGetCapabilities"}]}))
}

#[test]
fn a_stuck_span_arrives_while_the_call_hangs_and_the_call_after_it() -> Result<()> {
    let receiver = Receiver::start()?;
    let parties = exporting_to(&receiver)?;
    let Parties { agent, driver, kubelet, .. } = &parties;
    let site = parties.site()?;
    driver.handle(&site.pod.uid, Handling::Hang)?;

    kubelet.start(driver.attempt(&driver.publish(&site)))?;

    let blamed = json!({"mountwatch.cause": "driver-unresponsive", "k8s.pod.uid": site.pod.uid});
    let stuck = receiver.expect(json!({"name": "stuck", "attributes": blamed}))?;
    driver.wait_for_handlers(1)?;
    driver.handle(&site.pod.uid, Handling::Fail(Code::Internal, "gave up".into()))?;
    assert_eq!(kubelet.outcome()?, Err(Code::Internal.errno()));
    driver.handle(&site.pod.uid, Handling::Succeed)?;
    parties.call(&driver.publish(&site))?;
    parties.expect_call(&site, json!({"code": "OK", "trace_id": stuck["trace_id"]}))?;
    agent.terminate()?;

    let root = receiver.expect(json!({"name": "volume set-up", "trace_id": stuck["trace_id"]}))?;
    let span_with = |code| {
        let span =
            receiver.expect(json!({"name": PUBLISH, "attributes": {"rpc.response.status_code": code}}))?;
        require(
            &span,
            json!({"kind": SPAN_KIND_CLIENT, "parent_id": root["span_id"], "failed": code != "OK"}),
        )?;
        let rpc = json!({"rpc.system.name": "grpc", "rpc.method": PUBLISH, "server.address": driver.socket});
        require(&span["attributes"], rpc)?;
        require(
            &span["attributes"],
            json!({"k8s.pod.uid": site.pod.uid, "container.csi.plugin.name": driver.name}),
        )?;
        anyhow::Ok(span)
    };
    assert_eq!(span_with("INTERNAL")?["span_id"], stuck["parent_id"]);
    span_with("OK").map(drop)
}

#[test]
fn the_start_of_the_container_is_not_counted_as_set_up() -> Result<()> {
    let receiver = Receiver::start()?;
    let Parties { agent, driver, kubelet, node } = &exporting_to(&receiver)?;
    let (site, runc) = (publish_in_memory(node, kubelet, driver)?, node.container("runc", libc::MS_PRIVATE)?);
    // The pause keeps the two ends apart by more than the clocks can differ.
    sleep(settings::timeout() / 2);
    let between = SystemTime::now().duration_since(UNIX_EPOCH)?;
    sleep(settings::timeout() / 2);

    runc.run(call::bind(&site.path, &node.directory("rootfs")?))?;

    agent.expect_operation("mount", json!({"pid": runc.pid, "source": site.path}))?;
    agent.terminate()?;
    let publish = receiver.expect(json!({"name": PUBLISH}))?;
    let root = receiver.expect(json!({"name": "volume set-up", "span_id": publish["parent_id"]}))?;
    let set_up_until = root["end_ns"].as_u64().context("the span has no end")?;
    assert!(publish["end_ns"].as_u64() <= Some(set_up_until), "{root}\n{publish}");
    assert!(u128::from(set_up_until) < between.as_nanos(), "it ends after {between:?}: {root}");
    Ok(())
}
