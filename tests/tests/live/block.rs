//! Waits on block filesystems, and chains that lead through them to a root elsewhere.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use mountwatch_tests::action::Argument;
use mountwatch_tests::pattern::require_mention;
use mountwatch_tests::{Disk, Fuse, Hang, Node, Opcode, PodVolume, Reaction, Scene, call, settings, syscall};
use serde_json::json;

fn disk_on_fuse(node: &Node) -> Result<(Fuse, Disk, PodVolume)> {
    let fuse = Fuse::mount(node, &node.directory("store")?)?;
    let disk = Disk::on_fuse(node, &fuse)?;
    let site = PodVolume::on_disk(node, &disk)?;
    Ok((fuse, disk, site))
}

/// Dirties every other block of a new file, so that each is written back by a request of its own.
fn leave_dirty(node: &Node, volume: &Path, blocks: u64) -> Result<()> {
    let app = node.actor("app")?;
    let file = app.run(call::create(&volume.join("data")))?;
    app.run(syscall!(libc::SYS_fallocate, file, 0, 0, blocks * 2 * 4096))?;
    app.run(
        call::write(file, 4096).then(syscall!(libc::SYS_lseek, file, 4096, libc::SEEK_CUR)).times(blocks),
    )?;
    app.kill()
}

#[test]
fn an_unmount_lasts_until_its_teardown_ends_and_is_followed_through_the_loop_device() -> Result<()> {
    let mut scene = Scene::beside(Hang::unanswered)?;
    scene.disk_twin(&Disk::in_memory(&scene.node)?)?;
    let ((fuse, disk, site), kubelet) = (disk_on_fuse(&scene.node)?, scene.node.actor("kubelet")?);
    leave_dirty(&scene.node, &site.path, 16)?;

    fuse.daemon.stop()?;
    kubelet.hang(call::umount(&site.path, 0), "cleanup_mnt")?;
    let blocked = Instant::now();
    assert_eq!(scene.node.mounted_minor(&site.path)?, None, "the syscall itself is over");

    let incident = scene.diagnose(
        "teardown",
        json!({
            "cause": "fuse-daemon-stopped",
            "severity": "critical",
            "culprit": fuse.daemon.json(),
            "pods": [site.pod.json()],
            "victims": [{"pid": kubelet.pid, "syscall": "umount2"}],
            "blocked": ["kubelet"],
        }),
    )?;
    require_mention(&incident["chain"], &disk.name)?;
    scene.agent.expect_none(json!({"event": "operation", "pid": kubelet.pid}))?;

    let stalled_ms = blocked.elapsed().as_millis() as f64;
    fuse.daemon.resume()?;
    kubelet.finish()?;
    let fields = json!({"target": site.path, "fstype": "ext4", "errno": null});
    let unmount = scene.agent.expect_operation("umount2", fields)?;
    assert!(unmount["duration_ms"].as_f64() >= Some(stalled_ms), "stalled for {stalled_ms} ms: {unmount}");
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn writeback_that_progresses_is_only_slow() -> Result<()> {
    let mut scene = Scene::start()?;
    scene.disk_twin(&Disk::in_memory(&scene.node)?)?;
    let ((fuse, disk, site), kubelet) = (disk_on_fuse(&scene.node)?, scene.node.actor("kubelet")?);
    fuse.react(Opcode::Write, Reaction::delay(Duration::from_millis(20) * settings::slowdown()))?;
    leave_dirty(&scene.node, &site.path, 1000)?;

    kubelet.hang(call::umount(&site.path, 0), "sync_filesystem")?;

    let incident = scene.diagnose(
        "unmount",
        json!({
            "cause": "slow-writeback",
            "severity": "info",
            "progressing": true,
            "culprit": {"device": disk.name},
            "pods": [site.pod.json()],
            "evidence": [{"kind": "progress"}],
        }),
    )?;
    fuse.react(Opcode::Write, Reaction::Serve)?;
    kubelet.finish()?;
    scene.agent.expect_recovery(&incident)?;
    scene.agent.expect_none(json!({"id": incident["id"], "severity": "critical"}))
}

#[test]
fn a_frozen_filesystem_is_named_also_from_a_disk_stacked_on_it() -> Result<()> {
    let mut scene = Scene::start()?;
    scene.disk_twin(&Disk::in_memory(&scene.node)?)?;
    let (node, disk) = (&scene.node, Disk::in_memory(&scene.node)?);
    let site = PodVolume::on_disk(node, &disk)?;
    let stacked = PodVolume::on_disk(node, &Disk::in_directory(node, &site.path)?)?;
    let (writer, upper_writer) = (node.actor("writer")?, node.actor("upper-writer")?);
    let file = upper_writer.run(call::create(&stacked.path.join("data")))?;

    let thaw = disk.freeze(node, &site.path)?;
    writer.hang(call::mkdir(&site.path.join("new")), "percpu_rwsem_wait")?;
    upper_writer.hang(call::write(file, 4096).then(call::fsync(file)), "ext4_sync_file")?;

    let incident = scene.diagnose(
        "stacked",
        json!({
            "cause": "filesystem-frozen",
            "severity": "info",
            "culprit": {"device": disk.name},
            "pods": [site.pod.json(), stacked.pod.json()],
            "victims": [writer.json(), upper_writer.json()],
        }),
    )?;
    require_mention(&incident["remedy"], "fsfreeze")?;
    scene.node.init().run(thaw)?;
    writer.finish()?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn a_filesystem_that_has_shut_down_is_stale() -> Result<()> {
    const EXT4_IOC_SHUTDOWN: u32 = 0x8004_587d;
    const WITHOUT_FLUSHING: u32 = 2;
    let mut scene = Scene::start()?;
    scene.disk_twin(&Disk::in_memory(&scene.node)?)?;
    let (disk, app) = (Disk::in_memory(&scene.node)?, scene.node.actor("app")?);
    let site = PodVolume::on_disk(&scene.node, &disk)?;

    let root = app.run(call::open(&site.path, libc::O_RDONLY))?;
    let manner = Argument::Bytes(WITHOUT_FLUSHING.to_ne_bytes().into());
    app.run(syscall!(libc::SYS_ioctl, root, EXT4_IOC_SHUTDOWN, manner))?;
    app.fail(call::create(&site.path.join("data")), libc::EIO)?;

    let stale = json!({"cause": "stale-mount", "culprit": {"device": disk.name}, "pods": [site.pod.json()]});
    let incident = scene.diagnose("shut-down", stale)?;
    app.run(call::close(root).then(call::umount(&site.path, 0)))?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn a_wait_on_an_overlay_leads_to_the_layer_that_hangs() -> Result<()> {
    let mut scene = Scene::beside(Hang::unanswered)?;
    let overlay = |node: &Node| -> Result<(PodVolume, Fuse)> {
        let (site, fuse) = (PodVolume::create(node)?, Fuse::mount(node, &node.directory("layer")?)?);
        let layers = format!("lowerdir={}:{}", node.directory("top")?.display(), fuse.path.display());
        node.init().run(call::mount("overlay", &site.path, "overlay", 0, &layers))?;
        Ok((site, fuse))
    };
    let ((twin, _), (site, fuse)) = (overlay(&scene.node)?, overlay(&scene.node)?);
    scene.busy_twin(&twin.pod, |_| Ok(call::stat(&twin.path.join("file"))))?;
    let app = scene.node.actor("app")?;

    fuse.daemon.stop()?;
    app.hang(call::stat(&site.path.join("file")), Fuse::WAIT)?;
    app.wait_blocked_in("ovl_lookup")?;

    let diagnosis =
        json!({"cause": "fuse-daemon-stopped", "culprit": fuse.daemon.json(), "pods": [site.pod.json()]});
    require_mention(&scene.diagnose("overlay", diagnosis)?["chain"], "overlay")
}
