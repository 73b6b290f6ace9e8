//! The names that only the API knows.

use anyhow::{Result, ensure};
use mountwatch_tests::pattern::{require, with};
use mountwatch_tests::{Fuse, Hang, PodVolume, call};
use serde_json::json;

use crate::site::Site;

#[test]
fn smoke_a_deleted_pod_keeps_its_name_while_its_mount_lingers() -> Result<()> {
    let site = Site::start("names")?;
    let (api, tenant) = (&site.control_plane.api, site.add_tenant(|_| ())?);
    let agent = site.start_agent()?;
    // Once another pod is named, the agent has listed them all.
    let witness = site.add_tenant(|_| ())?;
    let _witness_hang = site.hang(&witness)?;
    agent.expect_incident(witness.names())?;

    api.force_delete(&tenant.site.pod)?;
    ensure!(api.find(&tenant.site.pod.api_path())?.is_none(), "the pod is still in the API");
    // And once a later pod is named, it has heard of the deletion.
    let later = site.add_tenant(|_| ())?;
    let _later_hang = site.hang(&later)?;
    agent.expect_incident(later.names())?;

    let _hang = site.hang(&tenant)?;
    agent.expect_incident(with(tenant.names(), json!({"cause": "fuse-daemon-stopped"}))).map(drop)
}

/// This is the node that a pod elsewhere waits for, and what `kubectl mountwatch why --live` asks it.
#[test]
fn a_volume_that_is_only_staged_is_found_by_its_name() -> Result<()> {
    let site = Site::start("staged")?;
    let (tenant, twin) = (site.add_tenant(|_| ())?, site.add_tenant(|_| ())?);
    for gone in [&tenant, &twin] {
        site.node.init().run(call::umount(&gone.site.path, 0))?;
        std::fs::remove_dir_all(site.node.outside(gone.site.pod.directory(&site.node, "")?))?;
        site.control_plane.api.force_delete(&gone.site.pod)?;
    }
    let path = tenant.site.volume.staging_point(&site.node)?;
    let fuse = Fuse::mount(&site.node, &path)?;
    let _hang = Hang::stopped_on(&site.node, PodVolume { path, ..tenant.site.clone() }, fuse)?;
    let agent = site.start_agent()?;
    agent.expect_incident(json!({"cause": "fuse-daemon-stopped", "pods": [], "volumes": [{"pv": null}]}))?;

    let ask = |of: &PodVolume| agent.why(&site.node).argument(format!("pv/{}", of.volume.name));
    let incident = json!({"cause": "fuse-daemon-stopped", "volumes": tenant.names()["volumes"]});
    require(&ask(&tenant.site).answer(1)?, json!({"volume_mounted": true, "incidents": [incident]}))?;
    require(&ask(&twin.site).answer(2)?, json!({"volume_mounted": false, "incidents": []}))
}
