//! The attach methods that are second choice on a kernel that allows everything do the same job when forced.

use anyhow::Result;
use mountwatch_tests::pattern::require;
use mountwatch_tests::{Disk, Fuse, Hang, Launch, PodVolume, call, settings};
use serde_json::json;

use crate::guest_node;

#[test]
fn tracepoints_follow_a_teardown_and_kprobes_pair_requests() -> Result<()> {
    let node = guest_node()?;
    let agent = Launch::new(&node, &["run", "--calls", "tracepoint", "--fuse", "kprobe"]).start()?;
    agent.expect(
        json!({"event": "ready", "probes": {"calls": "tracepoint", "fuse": "kprobe"}, "degraded": []}),
    )?;
    assert_eq!(
        node.mounted_minor("/sys/kernel/tracing".as_ref())?,
        None,
        "the agent left tracefs on the node"
    );
    let store = Fuse::mount(&node, &node.directory("store")?)?;
    let (site, kubelet) =
        (PodVolume::on_disk(&node, &Disk::on_fuse(&node, &store)?)?, node.actor("kubelet")?);

    let hang = Hang::unanswered(&node)?;
    store.daemon.stop()?;
    kubelet.hang(call::umount(&site.path, 0), "cleanup_mnt")?;

    agent.expect_incident(hang.diagnosis())?;
    agent.expect_incident(json!({"culprit": store.daemon.json(), "pods": [site.pod.json()]}))?;
    let statfs = json!([{"opcode": "STATFS", "count": 1}]);
    let requests = json!({"connection": hang.fuse.connection, "in_flight": statfs, "latency": statfs});
    require(&agent.why(&node).answer(1)?, json!({"fuse": [requests]}))?;
    store.daemon.resume()?;
    let unmount = agent.expect_operation("umount2", json!({"target": site.path, "errno": null}))?;
    assert!(unmount["duration_ms"].as_f64() >= Some(settings::timeout_ms()), "{unmount}");
    Ok(())
}
