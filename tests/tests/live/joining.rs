//! Retries that follow from another fault belong to that fault's incident.

use std::thread::sleep;

use anyhow::Result;
use mountwatch_tests::pattern::{elements, require, with};
use mountwatch_tests::{Fuse, Hang, PodVolume, Scene, call, names, settings};
use serde_json::{Value, json};

/// Waits until the incident has gained retries, and requires that it has kept its own evidence.
fn expect_joined(scene: &mut Scene, incident: &Value, site: &PodVolume) -> Result<Value> {
    let fault = json!({"id": incident["id"], "cause": incident["cause"]});
    let joined = scene.expect(with(site.retry_loop("", incident["culprit"].clone()), fault))?;
    for evidence in elements(&incident["evidence"]) {
        require(&joined, json!({"evidence": [{"kind": evidence["kind"]}]}))?;
    }
    Ok(joined)
}

#[test]
fn failures_join_the_fault_that_causes_them() -> Result<()> {
    let mut scene = Scene::start()?;
    scene.fuse_twin()?;
    let node = &scene.node;
    let (hang, starting) = (Hang::unanswered(node)?, PodVolume::create(node)?);
    let dead = Fuse::mount(node, &starting.volume.staging_point(node)?)?;
    let (publisher, unpublisher) = (node.actor(&names::random("csi"))?, node.actor(&names::random("csi"))?);
    dead.daemon.kill()?;
    let gone = json!({"cause": "fuse-daemon-gone", "severity": "warning", "culprit": dead.daemon.json()});
    let (gone, hung) = (scene.expect(gone)?, scene.expect(hang.diagnosis())?);

    publisher.keep_failing(call::bind(&dead.path.join("dir"), &starting.path), libc::ENOTCONN)?;
    unpublisher.keep_failing(call::umount(&hang.site.path, 0), libc::EBUSY)?;

    let gone = expect_joined(&mut scene, &gone, &starting)?;
    expect_joined(&mut scene, &hung, &hang.site)?;
    scene.confirm("joined", &gone)?;
    hang.release()?;
    unpublisher.finish()?;
    scene.agent.expect_recovery(&hung).map(drop)
}

/// As a probe with a timeout of its own: no single wait is long enough to be an incident.
#[test]
fn a_waiter_that_is_killed_and_started_again() -> Result<()> {
    let mut scene = Scene::beside(Hang::unanswered)?;
    scene.fuse_twin()?;
    let ((site, fuse), name) = (PodVolume::on_fuse(&scene.node)?, names::random("probe"));
    fuse.daemon.stop()?;

    for _ in 0..5 {
        let probe = scene.node.actor(&name)?;
        probe.hang(call::statfs(&site.path), Fuse::WAIT)?;
        sleep(settings::timeout() * 2 / 5);
        probe.kill()?;
    }

    let incident =
        scene.diagnose("killed-waiters", site.retry_loop("fuse-daemon-stopped", fuse.daemon.json()))?;
    scene.agent.expect_none(json!({"id": incident["id"], "state": "closed"}))?;
    fuse.daemon.resume()?;
    scene.node.actor(&name)?.run(call::statfs(&site.path))?;
    scene.agent.expect_recovery(&incident).map(drop)
}
