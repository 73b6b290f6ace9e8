//! An incident does not recover while its pod still lacks the volume.

use anyhow::Result;
use mountwatch_tests::{Agent, Fuse, Pod, Volume, call, names};
use serde_json::{Value, json};

use crate::site::Site;

fn waiting_pod(site: &Site, agent: &Agent) -> Result<(Pod, Volume, Value)> {
    let (volume, claim) = (Volume::random(), names::random("data"));
    let source = json!({"csi": {"driver": volume.driver, "volumeHandle": volume.handle}});
    site.add_volume(json!({"name": volume.name}), source, &claim, "any")?;
    let pod = site.add_waiting_pod(json!({"persistentVolumeClaim": {"claimName": claim}}))?;
    let incident = agent.expect_incident(json!({"cause": "mount-not-attempted", "pods": [pod.json()]}))?;
    Ok((pod, volume, incident))
}

#[test]
fn neither_a_drivers_clean_up_nor_a_pods_failure_is_a_recovery() -> Result<()> {
    let site = Site::start("outcomes")?;
    let (node, agent) = (&site.node, site.launch().argument("--cluster-timeout=2s").start()?);

    let (evicted, _, incident) = waiting_pod(&site, &agent)?;
    let failed = json!({"status": {"phase": "Failed", "reason": "DeadlineExceeded"}});
    site.control_plane.api.patch(&format!("{}/status", evicted.api_path()), failed)?;
    agent.expect_abandonment(&incident)?;

    let (pod, volume, _) = waiting_pod(&site, &agent)?;
    pod.mount_point(node, &volume)?;
    let staging = volume.staging_point(node)?;
    let (fuse, driver) =
        (Fuse::mount_unserved(node, node.actor("daemon")?, &staging)?, node.actor("csi-driver")?);
    driver.hang(call::statfs(&staging), "fuse_")?;
    let incident = agent.expect_incident(json!({"cause": "fuse-never-initialized", "pods": [pod.json()]}))?;

    driver.kill()?;
    node.init().run(call::umount(&staging, libc::MNT_DETACH))?;
    fuse.daemon.kill()?;
    agent.expect_doubt(&incident)?;

    node.init().run(call::mount_tmpfs(&pod.mount_point(node, &volume)?))?;
    agent.expect_recovery(&incident).map(drop)
}
