//! Mounts that all succeed and leave the node's table wrong: too many of them, or of the wrong directory.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use mountwatch_tests::pattern::{elements, evidence, forbid_mention, require_mention};
use mountwatch_tests::{Action, Fuse, Node, PodVolume, Scene, call, names};
use serde_json::{Value, json};

/// What is left of a diagnosis when nobody saw the calls.
fn without_history(diagnosis: &Value) -> Value {
    json!({"cause": diagnosis["cause"], "severity": diagnosis["severity"], "pods": diagnosis["pods"]})
}

/// Stages the volume, and gives the action that publishes it.
fn stage(node: &Node, site: &PodVolume) -> Result<Action> {
    let staged = Fuse::mount(node, &site.volume.staging_point(node)?)?;
    Ok(call::bind(&staged.path, &site.path))
}

#[test]
fn mounts_pile_up_on_one_target_and_double_in_one_volume() -> Result<()> {
    const HEALTHY_LAYERS: u64 = 8;
    const DOUBLINGS: u32 = 8;
    let mut scene = Scene::start()?;
    let (recovered, crowded) = (scene.new_twin()?, scene.new_twin()?);
    let node = &scene.node;
    node.init().run(stage(node, &recovered)?.times(HEALTHY_LAYERS))?;
    let distinct =
        (0..300).map(|number| crowded.pod.directory(node, &format!("volumes/kubernetes.io~secret/{number}")));
    let distinct = distinct.map(|path| Ok(call::mount_tmpfs(&path?))).collect::<Result<_>>()?;
    node.init().run(Action::Sequence(distinct))?;
    let (stacked, doubled) = (PodVolume::create(node)?, PodVolume::in_memory(node)?);
    let (stacker, copier) = (node.actor(&names::random("csi"))?, node.actor(&names::random("copier"))?);

    let publish = stage(node, &stacked)?;
    node.init().run(publish.clone().times(HEALTHY_LAYERS))?;
    stacker.run(publish)?;
    node.double_mounts(&copier, &doubled.path, DOUBLINGS)?;
    let layers =
        [&recovered, &stacked].map(|site| node.init().mounts_on(&site.path).map(|layers| layers.len()).ok());
    assert_eq!(layers, [Some(8), Some(9)]);
    assert_eq!(node.read("/proc/1/mountinfo")?.matches(&doubled.pod.uid).count(), 1 << DOUBLINGS);

    let diagnoses =
        [stacked.warning("stacked-mounts", &stacker), doubled.warning("mount-explosion", &copier)];
    let [stack, explosion] = scene.diagnose_all("table", diagnoses.each_ref())?;
    for remedy in elements(&stack["remedy"]) {
        forbid_mention(&remedy["command"], "umount")?;
    }
    require_mention(evidence(&explosion, "mount-count"), scene.node.read("/proc/sys/fs/mount-max")?.trim())?;
    require_mention(evidence(&explosion, "most-copied"), &doubled.pod.uid)?;
    scene.confirm_without_agent(&diagnoses.each_ref().map(without_history))?;

    stacker.run(call::umount(&stacked.path, 0))?;
    copier.run(call::umount(&doubled.path, libc::MNT_DETACH))?;
    [stack, explosion].iter().try_for_each(|incident| scene.agent.expect_recovery(incident).map(drop))
}

/// Whether what is written under `path`, as the test opens it, lands in the kubelet root's own filesystem.
fn is_bare(node: &Node, path: &Path) -> Result<bool> {
    Ok(fs::metadata(path)?.dev() == fs::metadata(node.outside(&node.kubelet_root))?.dev())
}

#[test]
fn a_pod_is_given_the_bare_directory() -> Result<()> {
    let mut scene = Scene::start()?;
    let [host_path, never_mounted, in_order] = [scene.new_twin()?, scene.new_twin()?, scene.new_twin()?];
    let node = &scene.node;
    let (driver, runc) = (node.actor(&names::random("csi"))?, node.container("runc", libc::MS_PRIVATE)?);
    driver.run(call::bind(&node.directory("host-path")?, &host_path.path))?;
    driver.run(call::bind(&never_mounted.volume.staging_point(node)?, &never_mounted.path))?;
    driver.run(stage(node, &in_order)?)?;
    let publish_bare = |before: &dyn Fn(&Path) -> Result<()>| -> Result<_> {
        let site = PodVolume::create(node)?;
        let staging = site.volume.staging_point(node)?;
        before(&staging)?;
        driver.run(call::bind(&staging, &site.path))?;
        Ok((site, staging))
    };

    let (failed, _) = publish_bare(&|staging| {
        driver.fail(call::mount("/dev/null", staging, "ext4", 0, ""), libc::ENOTBLK)
    })?;
    let (removed, _) = publish_bare(&|staging| {
        Fuse::mount(node, staging)?;
        driver.run(call::umount(staging, 0)).map(drop)
    })?;
    let (early, staging) = publish_bare(&|_| Ok(()))?;
    Fuse::mount(node, &staging)?;
    let (started_early, data) = (PodVolume::create(node)?, node.directory("rootfs-data")?);
    runc.run(call::bind(&started_early.path, &data))?;
    Fuse::mount(node, &started_early.path)?;
    for site in [&failed, &removed, &early] {
        assert!(is_bare(node, &node.outside(&site.path))?);
    }
    assert!(is_bare(node, &runc.proc("root").join(data.strip_prefix("/")?))?);

    let diagnoses = [(&early, &driver), (&started_early, &runc), (&failed, &driver), (&removed, &driver)]
        .map(|(site, binder)| site.warning("wrong-directory", binder));
    let [published_early, ..] = scene.diagnose_all("bare", diagnoses.each_ref())?;
    scene.confirm_without_agent(&[without_history(&diagnoses[0]), without_history(&diagnoses[1])])?;

    driver.run(call::umount(&early.path, 0).then(call::bind(&staging, &early.path)))?;
    scene.agent.expect_recovery(&published_early).map(drop)
}
