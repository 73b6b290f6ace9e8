//! A volume restored from a snapshot has its original's XFS UUID. Formatting XFS is too slow for emulation.

use std::fs::File;

use anyhow::Result;
use mountwatch_tests::pattern::{evidence, require_mention};
use mountwatch_tests::{Action, Disk, Node, PodVolume, Scene, call, names};
use serde_json::json;

/// The least that mkfs.xfs accepts.
const IMAGE_BYTES: u64 = 300 << 20;

/// Gives a new disk with this UUID, and the action that mounts it on the volume.
fn xfs_disk(node: &Node, uuid: &str, site: &PodVolume) -> Result<(Disk, Action)> {
    let image = node.directory("disk")?.join("image");
    File::create(node.outside(&image))?.set_len(IMAGE_BYTES)?;
    node.run(&["mkfs.xfs", "-q", "-m", &format!("uuid={uuid}"), &image.to_string_lossy()])?;
    let disk = Disk::attach(node, &image)?;
    let mounting = call::mount(&disk.device, &site.path, "xfs", 0, "");
    Ok((disk, mounting))
}

#[test]
fn a_duplicate_uuid_is_rejected() -> Result<()> {
    let mut scene = Scene::start()?;
    let (original, uuid) = (scene.new_twin()?, names::uuid());
    let (node, restored) = (&scene.node, PodVolume::create(&scene.node)?);
    let driver = node.actor(&names::random("csi"))?;
    driver.run(xfs_disk(node, &uuid, &original)?.1)?;
    let (copy, mounting) = xfs_disk(node, &uuid, &restored)?;

    driver.keep_failing(mounting, libc::EINVAL)?;

    let rejected = restored.retry_loop("filesystem-rejected", json!({"device": copy.name}));
    let incident = scene.diagnose("duplicate-uuid", rejected)?;
    require_mention(evidence(&incident, "kernel-log"), format!("duplicate UUID {uuid}"))?;
    scene.node.init().run(call::umount(&original.path, 0))?;
    driver.finish()?;
    scene.agent.expect_recovery(&incident).map(drop)
}
