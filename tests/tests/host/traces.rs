//! One trace covers one volume, traces of one incident are linked, and sampling never drops an incident.

use std::collections::BTreeSet;

use anyhow::Result;
use mountwatch_tests::otlp::Receiver;
use mountwatch_tests::pattern::{matches, require};
use mountwatch_tests::{
    Action, Agent, Disk, Fuse, Launch, Node, Opcode, PodVolume, Reaction, Volume, call, settings,
};
use serde_json::{Value, json};

fn exporting(node: &Node, receiver: &Receiver, sampler: &str) -> Result<Agent> {
    Launch::new(node, &["run"])
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &receiver.endpoint)
        .env("OTEL_TRACES_SAMPLER", sampler)
        .start()
}

/// Stops the agent, and requires that each span has its parent and an ID of its own.
fn whole_trees(agent: &Agent, receiver: &Receiver) -> Result<Vec<Value>> {
    agent.terminate()?;
    let spans = receiver.spans();
    let id = |span: &Value, field: &str| (span["trace_id"].to_string(), span[field].to_string());
    let ids: BTreeSet<_> = spans.iter().map(|span| id(span, "span_id")).collect();
    assert_eq!(ids.len(), spans.len(), "an ID names two spans: {spans:#?}");
    for span in spans.iter().filter(|span| !span["parent_id"].is_null()) {
        assert!(ids.contains(&id(span, "parent_id")), "no parent for {span:#}");
    }
    Ok(spans)
}

#[test]
fn a_set_up_runs_from_the_check_to_the_runtimes_bind_and_a_tear_down_back_to_the_staging() -> Result<()> {
    let (node, receiver, volume) = (Node::start()?, Receiver::start()?, Volume::random());
    let (disk, staging) = (Disk::in_memory(&node)?, volume.staging_point(&node)?);
    let (agent, driver, runtime) =
        (exporting(&node, &receiver, "")?, node.actor("csi-driver")?, node.actor("runc")?);
    let site = PodVolume::of(&node, &volume)?;
    let sub_path = site.pod.directory(&node, &format!("volume-subpaths/{}/app/0", volume.name))?;
    let (inside, scratch) = (node.directory("rootfs")?, node.directory("rootfs")?);

    driver.run(Action::run(&["e2fsck".as_ref(), "-p".as_ref(), disk.device.as_os_str()]))?;
    driver.run(disk.mounting(&staging).then(call::bind(&staging, &site.path)))?;
    node.init().run(call::bind(&site.path.join("lost+found"), &sub_path))?;
    runtime.run(call::bind(&site.path, &inside).then(call::mount_tmpfs(&scratch)))?;
    runtime.fail(call::umount(&node.directory("rootfs")?, 0), libc::EINVAL)?;
    runtime.run(call::umount(&inside, 0))?;
    for path in [&sub_path, &site.path, &staging] {
        driver.run(call::umount(path, 0))?;
    }
    agent.expect_operation("umount2", json!({"target": staging}))?;

    let spans = whole_trees(&agent, &receiver)?;
    let set_up =
        receiver.expect(json!({"name": "volume set-up", "attributes": {"k8s.pod.name": site.pod.name}}))?;
    let tear_down = receiver.expect(json!({"name": "volume tear-down"}))?;
    let on = |name: &str, root: &Value, path| json!({"name": name, "trace_id": root["trace_id"], "attributes": {"mountwatch.target": path}});
    let mut wanted = vec![json!({"name": "e2fsck", "trace_id": set_up["trace_id"]})];
    wanted.extend([&staging, &site.path, &sub_path, &inside].map(|path| on("mount", &set_up, path)));
    wanted.extend([&sub_path, &site.path, &staging].map(|path| on("umount2", &tear_down, path)));
    require(&json!(spans), json!(wanted))?;
    assert_eq!(spans.len(), wanted.len() + 2, "the container's own mounts made spans: {spans:#?}");
    Ok(())
}

#[test]
fn a_slow_call_has_the_fuse_requests_that_it_waited_for_and_a_quick_one_has_none() -> Result<()> {
    let (node, receiver) = (Node::start()?, Receiver::start()?);
    let (agent, driver) = (exporting(&node, &receiver, "")?, node.actor("csi-driver")?);
    let (slow, quick) = (PodVolume::create(&node)?, PodVolume::create(&node)?);
    let [slow_fuse, quick_fuse] =
        [&slow, &quick].map(|site| Fuse::mount(&node, &site.volume.staging_point(&node)?));
    let (slow_fuse, quick_fuse) = (slow_fuse?, quick_fuse?);
    slow_fuse.react(Opcode::Lookup, Reaction::delay(settings::timeout() * 5 / 4))?;
    driver.run(call::bind(&quick_fuse.path.join("dir"), &quick.path))?;
    driver.run(call::bind(&slow_fuse.path.join("dir"), &slow.path))?;

    let mount = receiver.expect(json!({"name": "mount", "attributes": {"mountwatch.target": slow.path}}))?;
    let lookup = receiver.expect(json!({"name": "FUSE LOOKUP", "parent_id": mount["span_id"]}))?;
    let time = |span: &Value, end: &str| span[end].as_f64().unwrap_or_default() / 1e6;
    assert!(time(&lookup, "end_ns") - time(&lookup, "start_ns") >= settings::timeout_ms(), "{lookup}");
    let of_quick = json!({"name": "FUSE LOOKUP", "attributes": {"k8s.pod.uid": quick.pod.uid}});
    assert!(!whole_trees(&agent, &receiver)?.iter().any(|span| matches(span, &of_quick)));
    Ok(())
}

#[test]
fn with_sampling_off_an_incident_has_its_whole_linked_traces_and_a_healthy_volume_none() -> Result<()> {
    let (node, receiver, volume) = (Node::start()?, Receiver::start()?, Volume::random());
    let agent = exporting(&node, &receiver, "always_off")?;
    let healthy = PodVolume::in_memory(&node)?;
    let fuse = Fuse::mount(&node, &volume.staging_point(&node)?)?;
    let sites = [PodVolume::of(&node, &volume)?, PodVolume::of(&node, &volume)?];
    let drivers = [node.actor("csi-driver")?, node.actor("csi-driver")?];
    fuse.daemon.stop()?;
    drivers[0].hang(call::bind(&fuse.path.join("dir"), &sites[0].path), Fuse::WAIT)?;
    drivers[1].start(call::bind(&fuse.path.join("dir"), &sites[1].path))?;

    let incident = agent.expect_incident(json!({"cause": "fuse-daemon-stopped", "victim_count": 2}))?;
    let stuck = |site: &PodVolume, links: Value| {
        receiver
            .expect(json!({"name": "stuck", "attributes": {"k8s.pod.name": site.pod.name}, "links": links}))
    };
    let first = stuck(&sites[0], json!([{}]))?;
    let second = stuck(&sites[1], json!([{"trace_id": first["trace_id"]}]))?;
    assert_ne!(first["trace_id"], second["trace_id"]);
    fuse.daemon.resume()?;
    agent.expect_recovery(&incident)?;

    let spans = whole_trees(&agent, &receiver)?;
    let staged = json!({"name": "mount", "attributes": {"mountwatch.target": fuse.path}});
    require(
        &json!(spans),
        json!([staged, {"parent_id": null, "links": [{"trace_id": second["trace_id"]}]}]),
    )?;
    assert!(!json!(spans).to_string().contains(&healthy.pod.uid), "{spans:#?}");
    Ok(())
}

#[test]
fn a_retry_loop_and_its_verdict_are_in_one_trace() -> Result<()> {
    let (node, receiver) = (Node::start()?, Receiver::start()?);
    let (agent, site) = (exporting(&node, &receiver, "")?, PodVolume::create(&node)?);
    let kubelet = node.actor("retrier")?;
    kubelet.keep_failing(call::umount(&site.path, 0), libc::EINVAL)?;

    let stuck =
        receiver.expect(json!({"name": "stuck", "attributes": {"mountwatch.cause": "not-mounted"}}))?;
    receiver.expect(json!({"name": "umount2", "trace_id": stuck["trace_id"], "failed": true}))?;
    whole_trees(&agent, &receiver)?;
    receiver.expect(json!({"name": "volume tear-down", "trace_id": stuck["trace_id"]})).map(drop)
}
