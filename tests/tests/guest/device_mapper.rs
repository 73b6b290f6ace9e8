//! A disk whose requests are accepted and never complete, as when every path to it has failed.

use std::path::Path;

use anyhow::Result;
use mountwatch_tests::pattern::require_mention;
use mountwatch_tests::{Action, Agent, Disk, Node, PodVolume, Scene, call, names, syscall};
use serde_json::json;

use crate::{guest_node, shared};

/// Stacks a device-mapper device on a disk, and gives it with the mapping's name.
pub fn map(node: &Node, below: &Disk) -> Result<(Disk, String)> {
    let mapping = names::random("path");
    let sectors = node.read(format!("/sys/block/{}/size", below.name))?;
    let table = format!("0 {} linear {} 0", sectors.trim(), below.device.display());
    node.run(&["modprobe", "--all", "dm_mod", "ext4"])?;
    let remove = Action::run(&["dmsetup", "--noudevsync", "remove", "--deferred", &mapping]);
    node.defer(Action::run(&["dmsetup", "--noudevsync", "resume", &mapping]).times(1).then(remove))?;
    node.run(&["dmsetup", "--noudevsync", "create", &mapping, "--table", &table])?;
    let minor = node.run(&["dmsetup", "info", "--columns", "--noheadings", "-o", "minor", &mapping])?;
    let name = format!("dm-{}", minor.trim());
    Ok((Disk { device: Path::new("/dev").join(&name), name }, mapping))
}

fn mapped_disk(node: &Node) -> Result<(Disk, String)> {
    map(node, &Disk::in_memory(node)?)
}

#[test]
fn smoke_a_suspended_disk_is_stalled() -> Result<()> {
    shared::scene(suspend_a_disk)
}

fn suspend_a_disk(scene: &mut Scene) -> Result<()> {
    scene.disk_twin(&mapped_disk(&scene.node)?.0)?;
    let (node, (disk, mapping)) = (&scene.node, mapped_disk(&scene.node)?);
    let (site, app) = (PodVolume::on_disk(node, &disk)?, node.actor("database")?);
    let file = app.run(call::create(&site.path.join("log")))?;

    node.run(&["dmsetup", "--noudevsync", "suspend", "--nolockfs", "--noflush", &mapping])?;
    app.hang(call::write(file, 4096).then(call::fsync(file)), "ext4_sync_file")?;

    let incident = scene.diagnose(
        "suspended",
        json!({
            "cause": "device-stalled",
            "severity": "critical",
            "progressing": false,
            "culprit": {"device": disk.name},
            "pods": [site.pod.json()],
            "victims": [{"pid": app.pid, "syscall": "fsync"}],
        }),
    )?;
    scene.node.run(&["dmsetup", "--noudevsync", "resume", &mapping])?;
    app.finish()?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn a_disk_that_fails_what_it_held_has_not_recovered() -> Result<()> {
    let node = guest_node()?;
    let ((disk, mapping), agent) = (mapped_disk(&node)?, Agent::run(&node)?);
    let (site, app, logger) =
        (PodVolume::on_disk(&node, &disk)?, node.actor("database")?, node.actor("logger")?);
    let [file, log] = [(&app, "data"), (&logger, "log")]
        .map(|(actor, name)| actor.run(call::create(&site.path.join(name))));
    let (file, log) = (file?, log?);
    node.run(&["dmsetup", "--noudevsync", "suspend", "--nolockfs", "--noflush", &mapping])?;
    app.hang(call::write(file, 4096).then(call::fsync(file)), "ext4_sync_file")?;
    // This returns 0 whatever becomes of the data.
    logger.hang(call::write(log, 4096).then(syscall!(libc::SYS_sync)), "sync")?;
    let incident =
        agent.expect_incident(json!({"cause": "device-stalled", "victims": [app.json(), logger.json()]}))?;

    let sectors = node.read(format!("/sys/block/{}/size", disk.name))?;
    node.run(&["dmsetup", "load", &mapping, "--table", &format!("0 {} error", sectors.trim())])?;
    node.run(&["dmsetup", "--noudevsync", "resume", "--nolockfs", "--noflush", &mapping])?;
    assert_eq!(app.outcome()?, Err(libc::EIO));
    logger.finish()?;

    require_mention(&agent.expect_doubt(&incident)?["summary"], "fsync ended with EIO")
}
