//! A pod arrives while its volume is being unstaged.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mountwatch_tests::call;
use mountwatch_tests::kubernetes::NODE;
use mountwatch_tests::pattern::require;
use serde_json::json;

use crate::site::Site;

#[test]
fn a_race_is_recognised_though_the_mount_table_was_behind_when_the_pod_arrived() -> Result<()> {
    let site = Site::start("race")?;
    let (api, node, driver) = (&site.control_plane.api, &site.node, site.node.actor("csi-driver")?);
    let (racing, twin) = (site.add_tenant(|_| ())?, site.add_tenant(|_| ())?);
    let mut stagings = Vec::new();
    for volume in [&racing.site.volume, &twin.site.volume] {
        let (metadata, spec) = (json!({"name": volume.driver}), json!({"attachRequired": false}));
        api.apply(&json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSIDriver", "metadata": metadata, "spec": spec}))?;
        let staging = volume.staging_point(node)?;
        driver.run(call::mount_tmpfs(&staging))?;
        stagings.push(staging);
    }
    node.crowd_mount_table()?;
    let agent = site.launch().argument("--cluster-timeout=4s").start()?;

    // The twin's unstaging is over before its successor comes.
    driver.run(call::umount(&twin.site.path, 0))?;
    driver.run(call::umount(&stagings[1], 0))?;
    std::fs::remove_dir_all(node.outside(stagings[1].with_file_name("")))?;
    agent.why(node).finish()?;
    driver.run(call::umount(&racing.site.path, 0))?;
    let mut waits = Vec::new();
    for (tenant, cause) in [(&racing, "unmount-mount-race"), (&twin, "mount-not-attempted")] {
        let source = json!({"persistentVolumeClaim": {"claimName": tenant.claim}});
        waits.push((site.add_waiting_pod(source)?, cause));
    }

    for (pod, cause) in &waits {
        agent.expect_incident(json!({"cause": cause, "pods": [pod.json()]}))?;
    }
    agent.expect_none(json!({"cause": "unmount-mount-race", "pods": [waits[1].0.json()]}))
}

#[test]
fn a_pod_whose_volume_had_to_be_attached_again_gets_its_whole_timeout_after_that() -> Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(6);
    let site = Site::start("reattach")?;
    let (api, driver, old) =
        (&site.control_plane.api, site.node.actor("csi-driver")?, site.add_tenant(|_| ())?);
    let (volume, staging) = (&old.site.volume, old.site.volume.staging_point(&site.node)?);
    driver.run(call::mount_tmpfs(&staging))?;
    let agent = site.launch().argument(format!("--cluster-timeout={}s", TIMEOUT.as_secs())).start()?;

    driver.run(call::umount(&old.site.path, 0))?;
    let pod = site.add_waiting_pod(json!({"persistentVolumeClaim": {"claimName": old.claim}}))?;
    driver.run(call::umount(&staging, 0))?;
    require(&agent.expect_incident(json!({"pods": [pod.json()]}))?, json!({"severity": "info"}))?;

    let name = format!("kubernetes.io/csi/{}^{}", volume.driver, volume.handle);
    let attached = Instant::now();
    let status = json!({"status": {"volumesAttached": [{"name": name, "devicePath": ""}]}});
    api.patch(&format!("/api/v1/nodes/{NODE}/status"), status)?;
    let (time, _) = agent.expect_timed(json!({"cause": "unmount-mount-race", "pods": [pod.json()]}))?;
    ensure!(time - attached > TIMEOUT / 2, "it was blamed {:?} after the attach", time - attached);
    Ok(())
}
