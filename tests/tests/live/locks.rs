//! Waits that no filesystem is to blame for: a kernel lock with an owner, and a wait with no known cause.

use anyhow::Result;
use mountwatch_tests::action::Argument;
use mountwatch_tests::{Actor, PodVolume, Scene, call, names, syscall};
use serde_json::json;

#[test]
fn a_mount_that_waits_for_a_lock_blames_the_locks_owner() -> Result<()> {
    let mut scene = Scene::start()?;
    let (site, twin) = (PodVolume::create(&scene.node)?, PodVolume::create(&scene.node)?);
    scene.busy_twin(&twin.pod, |worker| {
        Ok(call::list(worker.run(call::open(&twin.path, libc::O_RDONLY))?, Argument::Buffer(4096)))
    })?;
    let (owner, driver) = (scene.node.actor(&names::random("lister"))?, scene.node.actor("csi-driver")?);
    driver.run(call::mount_tmpfs(&twin.path))?;

    // Listing a directory holds its lock while the entries are copied out.
    let directory = owner.run(call::open(&site.path, libc::O_RDONLY))?;
    owner.hang(call::list(directory, owner.map_stuck_page()?.into()), Actor::PAGE_WAIT)?;
    driver.hang(call::mount_tmpfs(&site.path), "lock_mount")?;

    let incident = scene.diagnose(
        "directory",
        json!({"cause": "lock-contention", "culprit": owner.json(), "pods": [site.pod.json()], "victims": [driver.json()]}),
    )?;
    owner.kill()?;
    driver.finish()?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn a_wait_without_evidence_is_unknown_and_blames_nobody() -> Result<()> {
    let mut scene = Scene::start()?;
    let twin = PodVolume::in_memory(&scene.node)?;
    scene.twin(&twin.pod);
    let (site, driver) = (PodVolume::create(&scene.node)?, scene.node.actor("csi-driver")?);

    let options = driver.map_stuck_page()?;
    driver.hang(syscall!(libc::SYS_mount, "tmpfs", &site.path, "tmpfs", 0, options), Actor::PAGE_WAIT)?;

    let victim = json!({"pid": driver.pid, "syscall": "mount", "stack": [Actor::PAGE_WAIT]});
    let unknown =
        json!({"cause": "unknown", "culprit": null, "pods": [site.pod.json()], "victims": [victim]});
    let incident = scene.diagnose("page-fault", unknown)?;
    driver.kill()?;
    scene.agent.expect_doubt(&incident)?;
    scene.node.init().run(call::mount_tmpfs(&site.path))?;
    let closed = scene.agent.expect_recovery(&incident)?;
    assert_eq!(closed["cause"], "unknown");
    Ok(())
}
