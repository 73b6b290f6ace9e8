//! Holders that only a whole machine can have: a swap file, a device-mapper device, and a process in a pod.

use anyhow::Result;
use mountwatch_tests::pattern::{require_mention, with};
use mountwatch_tests::{Action, Disk, Node, PodVolume, call, names, syscall};
use serde_json::json;

use crate::cgroups::put_in_pod;
use crate::{device_mapper, guest_scene};

/// Swaps to a file on the volume, and gives the action that ends this.
fn swap_on(node: &Node, site: &PodVolume) -> Result<Action> {
    let file = site.path.join("swap");
    let prepare = r#"umask 077; head -c 1M /dev/zero >"$0"; mkswap "$0""#;
    node.run(&["sh", "-ec", prepare, &file.to_string_lossy()])?;
    let swap_off = syscall!(libc::SYS_swapoff, &file);
    node.defer(swap_off.clone())?;
    node.init().run(syscall!(libc::SYS_swapon, &file, 0))?;
    Ok(swap_off)
}

#[test]
fn swap_a_stacked_device_and_another_pod_are_named() -> Result<()> {
    let mut scene = guest_scene()?;
    scene.disk_twin(&device_mapper::map(&scene.node, &Disk::in_memory(&scene.node)?)?.0)?;
    let node = &scene.node;
    let driver = || node.actor(&names::random("csi"));
    let (swapping, shared) =
        (PodVolume::on_disk(node, &Disk::in_memory(node)?)?, PodVolume::in_memory(node)?);
    let swap_off = swap_on(node, &swapping)?;
    let backup = node.actor(&names::random("backup"))?;
    let holder = with(backup.json(), json!({"pod": put_in_pod(node, &backup)?.0.json()}));
    backup.run(call::chdir(&shared.path))?;
    let (path, starting) = (Disk::in_memory(node)?, PodVolume::create(node)?);
    let (multipath, _) = device_mapper::map(node, &path)?;

    let unmounter = driver()?;
    unmounter.keep_failing(call::umount(&swapping.path, 0), libc::EBUSY)?;
    driver()?.keep_failing(call::umount(&shared.path, 0), libc::EBUSY)?;
    driver()?.keep_failing(path.mounting(&starting.path), libc::EBUSY)?;

    let by_swap = with(swapping.retry_loop("target-busy", json!(null)), json!({"holders": [{"pid": null}]}));
    let by_pod = with(shared.retry_loop("target-busy", holder.clone()), json!({"holders": [holder]}));
    let by_device = starting.retry_loop("device-claimed", json!({"device": multipath.name}));
    let [by_swap, ..] = scene.diagnose_all("machine", [&by_swap, &by_pod, &by_device])?;
    require_mention(&by_swap["holders"][0]["how"], "swap")?;
    scene.node.init().run(swap_off)?;
    unmounter.finish()?;
    scene.agent.expect_recovery(&by_swap).map(drop)
}
