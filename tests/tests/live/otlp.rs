//! Traces reach an OTLP receiver with the right shape, and a stuck call shows while it is still stuck.

use std::collections::BTreeSet;

use anyhow::Result;
use mountwatch_tests::otlp::Receiver;
use mountwatch_tests::pattern::{require, require_mention};
use mountwatch_tests::{Agent, Fuse, Launch, Node, PodVolume, call, settings};
use serde_json::json;

fn exporting_agent(node: &Node, receiver: &Receiver) -> Result<Agent> {
    Launch::new(node, &["run", "--show-traces"])
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &receiver.endpoint)
        .start()
}

#[test]
fn a_stuck_span_arrives_during_the_hang_and_the_real_span_after_it() -> Result<()> {
    let (node, receiver) = (Node::start()?, Receiver::start()?);
    let (agent, driver) = (exporting_agent(&node, &receiver)?, node.actor("csi-driver")?);
    let PodVolume { pod, volume, path } = PodVolume::create(&node)?;
    let fuse = Fuse::mount(&node, &volume.staging_point(&node)?)?;
    let owners = json!({
        "k8s.pod.uid": pod.uid,
        "k8s.pod.name": pod.name,
        "k8s.namespace.name": pod.namespace,
        "k8s.volume.name": volume.name,
        "container.csi.plugin.name": volume.driver,
        "container.csi.volume.id": volume.handle,
    });
    fuse.daemon.stop()?;
    driver.hang(call::bind(&fuse.path.join("dir"), &path), Fuse::WAIT)?;

    let incident = agent.expect_incident(json!({"cause": "fuse-daemon-stopped"}))?;
    let stuck =
        receiver.expect(json!({"name": "stuck", "attributes": {"mountwatch.cause": incident["cause"]}}))?;
    require(&stuck, json!({"attributes": owners, "failed": true}))?;
    require(&stuck["attributes"], json!({"mountwatch.incident.id": incident["id"]}))?;
    require(&stuck["resource"], json!({"service.name": "mountwatch", "k8s.node.name": incident["node"]}))?;
    require_mention(&stuck["attributes"]["code.stacktrace"], Fuse::WAIT)?;
    require(&incident, json!({"trace_ids": [stuck["trace_id"]]}))?;
    driver.wait_blocked_in(Fuse::WAIT)?;

    fuse.daemon.resume()?;
    agent.expect_recovery(&incident)?;
    agent.expect_operation("mount", json!({"pid": driver.pid, "trace_id": stuck["trace_id"]}))?;
    let mount = receiver.expect(json!({"name": "mount", "attributes": {"process.pid": driver.pid}}))?;
    require(&mount, json!({"trace_id": stuck["trace_id"], "attributes": owners, "failed": false}))?;
    let [start, end] = ["start_ns", "end_ns"].map(|time| mount[time].as_f64().unwrap_or_default());
    assert!((end - start) / 1e6 >= settings::timeout_ms(), "{mount}");

    agent.terminate()?;
    let root = receiver
        .expect(json!({"name": "volume set-up", "trace_id": stuck["trace_id"], "parent_id": null}))?;
    assert_eq!(mount["parent_id"], root["span_id"]);
    receiver.expect(json!({"name": "incident", "attributes": {"mountwatch.incident.id": incident["id"]}}))?;
    agent.expect(
        json!({"event": "trace", "trace_id": stuck["trace_id"], "spans": [{"span_id": mount["span_id"]}]}),
    )?;
    let spans = receiver.spans();
    let ids: BTreeSet<_> = spans.iter().map(|span| span["span_id"].as_str()).collect();
    assert_eq!(ids.len(), spans.len(), "a span was sent twice: {spans:#?}");
    Ok(())
}

#[test]
fn a_helper_parents_its_calls_and_tear_down_is_a_trace_of_its_own() -> Result<()> {
    let (node, receiver) = (Node::start()?, Receiver::start()?);
    let (agent, site) = (exporting_agent(&node, &receiver)?, PodVolume::create(&node)?);
    let target = site.path.to_string_lossy();

    let helper = node.exec(&["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", &target])?;
    helper.succeed()?;
    let holder = node.actor("holder")?;
    holder.run(call::chdir(&site.path))?;
    node.init().fail(call::umount(&site.path, 0), libc::EBUSY)?;
    holder.kill()?;
    node.run(&["umount", &target])?;

    let arguments = json!(["tmpfs", target]);
    agent.expect(json!({"event": "helper", "pid": helper.pid, "args": arguments, "pod": site.pod.json()}))?;
    agent
        .expect(json!({"event": "helper", "comm": "umount", "exit_code": 0, "volume": site.volume.json()}))?;
    agent.terminate()?;
    let set_up =
        receiver.expect(json!({"name": "volume set-up", "attributes": {"k8s.pod.uid": site.pod.uid}}))?;
    let parent = receiver.expect(json!({"name": "mount", "parent_id": set_up["span_id"]}))?;
    receiver.expect(json!({"parent_id": parent["span_id"], "attributes": {"process.pid": helper.pid}}))?;
    let tear_down = receiver.expect(json!({"name": "volume tear-down"}))?;
    assert_ne!(tear_down["trace_id"], set_up["trace_id"]);
    let busy = receiver.expect(json!({"name": "umount2", "attributes": {"error.type": "EBUSY"}}))?;
    require(&busy, json!({"trace_id": tear_down["trace_id"], "failed": true}))
}
