//! Mounts and unmounts that succeed in one mount namespace and never reach another.

use std::collections::VecDeque;
use std::thread::sleep;
use std::time::Instant;

use anyhow::{Result, ensure};
use mountwatch_tests::pattern::{evidence, require, require_mention, with};
use mountwatch_tests::{Actor, Agent, Disk, Launch, Node, PodVolume, Scene, call, names, settings};
use serde_json::json;

/// Has a driver whose container has this propagation mount a disk on the volume.
fn mount_in_container(node: &Node, site: &PodVolume, propagation: u64) -> Result<Actor> {
    let driver = node.container(&names::random("csi"), propagation)?;
    driver.run(Disk::in_memory(node)?.mounting(&site.path))?;
    assert_eq!(node.mounted_minor(&site.path)?.is_some(), propagation == libc::MS_SHARED);
    Ok(driver)
}

#[test]
fn a_copy_keeps_a_disk_alive_and_a_mount_stays_in_its_container() -> Result<()> {
    let mut scene = Scene::start()?;
    scene.node.share_kubelet_root()?;
    let [propagated, still_staged, in_memory] = [scene.new_twin()?, scene.new_twin()?, scene.new_twin()?];
    let node = &scene.node;
    let [private, slave] = [PodVolume::create(node)?, PodVolume::create(node)?];
    // First, so that these containers take no private copy of what is mounted later.
    let private_driver = mount_in_container(node, &private, libc::MS_PRIVATE)?;
    let slave_driver = mount_in_container(node, &slave, libc::MS_SLAVE)?;
    mount_in_container(node, &propagated, libc::MS_SHARED)?;

    let (leaked, staging) =
        (PodVolume::on_disk(node, &Disk::in_memory(node)?)?, still_staged.volume.staging_point(node)?);
    Disk::in_memory(node)?.mount(node, &staging)?;
    node.init().run(call::bind(&staging, &still_staged.path).then(call::mount_tmpfs(&in_memory.path)))?;
    let shipper = node.container(&names::random("shipper"), libc::MS_PRIVATE)?;
    for site in [&leaked, &still_staged, &in_memory] {
        node.init().run(call::umount(&site.path, 0))?;
        assert_eq!((node.mounted_minor(&site.path)?, shipper.mounts_on(&site.path)?.len()), (None, 1));
    }

    let diagnoses = [
        with(leaked.warning("namespace-leak", &shipper), json!({"holders": [shipper.json()]})),
        private.warning("not-propagated", &private_driver),
        slave.warning("not-propagated", &slave_driver),
    ];
    let incidents = scene.diagnose_all("containers", diagnoses.each_ref())?;
    assert_eq!(incidents[0]["holders"][1], json!(null), "{:#}", incidents[0]);
    for unseen in &incidents[1..] {
        require_mention(evidence(unseen, "propagation"), scene.node.kubelet_root.display())?;
    }
    scene.confirm_without_agent(&diagnoses)?;

    shipper.kill()?;
    private_driver.run(call::umount(&private.path, 0))?;
    slave_driver.kill()?;
    incidents.iter().try_for_each(|incident| scene.agent.expect_recovery(incident).map(drop))
}

#[test]
fn a_mount_that_comes_or_goes_between_the_reads_of_two_tables_is_not_blamed() -> Result<()> {
    let node = Node::start()?;
    node.share_kubelet_root()?;
    let private = PodVolume::create(&node)?;
    let private_driver = mount_in_container(&node, &private, libc::MS_PRIVATE)?;
    let drivers = [node.container("csi-one", libc::MS_SHARED)?, node.container("csi-two", libc::MS_SHARED)?];
    let _receiver = node.container("exporter", libc::MS_SLAVE)?;
    node.crowd_mount_table()?;
    // Their tables are crowded too, so that one look cannot read them all.
    let _bystanders = (0..16).map(|_| node.container("app", libc::MS_PRIVATE)).collect::<Result<Vec<_>>>()?;
    let agent = Agent::run(&node)?;

    let (start, mut mounted) = (Instant::now(), VecDeque::new());
    for driver in drivers.iter().cycle().take_while(|_| start.elapsed() < settings::quiet_period() * 3) {
        let path = PodVolume::create(&node)?.path;
        driver.run(call::mount_tmpfs(&path))?;
        mounted.push_back(path);
        if mounted.len() > drivers.len() {
            mounted.pop_front().map(|oldest| driver.run(call::umount(&oldest, 0))).transpose()?;
        }
        sleep(settings::retry_pause() / 10);
    }

    let diagnosis = private.warning("not-propagated", &private_driver);
    let incident = agent.expect_incident(diagnosis.clone())?;
    agent.expect_none(json!({"event": "incident", "cause": "namespace-leak"}))?;
    for found in agent.events(json!({"event": "incident", "cause": "not-propagated"}))? {
        ensure!(found["id"] == incident["id"], "a false alarm: {found:#}");
    }
    require(&Launch::new(&node, &["why"]).answer(1)?, json!({"source": "self", "incidents": [diagnosis]}))
}
