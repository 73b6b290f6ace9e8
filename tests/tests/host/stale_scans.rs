//! The node changes between two steps of one scan, and the agent neither blames what is over nor loses what is not.

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use mountwatch_tests::pattern::forbid_mention;
use mountwatch_tests::{Agent, Disk, Hang, Launch, Node, PodVolume, call, settings, wait};
use serde_json::json;

use crate::held::Held;

/// Leaves room for several looks before a deadline, also on a busy machine.
fn timeout() -> Duration {
    settings::timeout() * 4
}

/// With an incident open, each look lists every thread, and does so once.
fn agent_beside_a_hang(node: &Node) -> Result<(Agent, Hang)> {
    let hang = Hang::stopped(node)?;
    let agent = Launch::new(node, &["run"]).timeout(timeout()).start()?;
    agent.expect_incident(hang.diagnosis())?;
    Ok((agent, hang))
}

#[test]
fn what_ends_in_time_while_a_scan_is_held_up_is_not_blamed() -> Result<()> {
    let node = Node::start()?;
    let (agent, lasting) = agent_beside_a_hang(&node)?;
    let site = PodVolume::create(&node)?;

    let held = Held::thread(&agent, "investigate")?;
    held.after_next_sweep()?;
    let helper = node.actor_with_arguments("mount.storefs", &[Path::new("store"), &site.path])?;
    let passing = Hang::stopped(&node)?;
    // Events arrive in order, so the helper's start has been tracked by now.
    agent.expect_operation("mount", json!({"pod": passing.site.pod.json()}))?;
    held.after_next_sweep()?;
    helper.kill()?;
    passing.release()?;
    sleep(timeout());
    drop(held);

    // A recovery comes from a later look, and so after whatever the held one had to say.
    let incident = agent.expect_incident(lasting.diagnosis())?;
    lasting.release()?;
    agent.expect_recovery(&incident)?;
    let incidents = json!(agent.events(json!({"event": "incident"}))?);
    forbid_mention(&incidents, &site.pod.uid)?;
    forbid_mention(&incidents, &passing.site.pod.uid)
}

#[test]
fn a_namespace_stays_watched_when_its_first_process_exits_just_before_its_table_is_read() -> Result<()> {
    let node = Node::start()?;
    node.share_kubelet_root()?;
    let (agent, _hang) = agent_beside_a_hang(&node)?;
    let (site, driver) = (PodVolume::create(&node)?, node.container("csi-driver", libc::MS_PRIVATE)?);
    let sidecar = node.exec(&["nsenter", "--mount", "--target", &driver.pid.to_string(), "sleep", "600"])?;

    let held = Held::thread(&agent, "investigate")?;
    held.after_next_sweep()?;
    driver.run(call::mount_tmpfs(&site.path))?;
    wait::until("the sidecar has the mount", || Ok(sidecar.mounts_on(&site.path)?.len() == 1))?;
    agent.expect_operation("mount", json!({"pod": site.pod.json()}))?;
    held.after_next_sweep()?;
    driver.kill()?;
    sleep(timeout() / 2);
    drop(held);

    assert_eq!(node.mounted_minor(&site.path)?, None);
    agent.expect_incident(json!({"cause": "not-propagated", "pods": [site.pod.json()]})).map(drop)
}

#[test]
fn a_leak_is_not_dated_from_an_earlier_unmount_of_its_disk() -> Result<()> {
    let node = Node::start()?;
    let (agent, _hang) = agent_beside_a_hang(&node)?;
    let disk = Disk::in_memory(&node)?;
    let site = PodVolume::on_disk(&node, &disk)?;
    node.init().run(call::umount(&site.path, 0))?;
    disk.mount(&node, &site.path)?;
    let shipper = node.container("shipper", libc::MS_PRIVATE)?;
    sleep(timeout());

    // The look finds the disk unmounted before the call that did it has been tracked.
    let held = Held::thread(&agent, "detect")?;
    held.once_idle()?;
    node.init().run(call::umount(&site.path, 0))?;
    assert_eq!((node.mounted_minor(&site.path)?, shipper.mounts_on(&site.path)?.len()), (None, 1));
    let answer = agent.why(&node).timeout(timeout()).answer(1)?;
    assert_eq!(answer["source"], "agent");
    forbid_mention(&answer["incidents"], "namespace-leak")?;
    drop(held);

    agent.expect_incident(site.warning("namespace-leak", &shipper)).map(drop)
}
