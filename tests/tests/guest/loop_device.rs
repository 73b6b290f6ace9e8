//! The smoke test of loop devices, which also follows an unmount through fentry. `live` has their other tests.

use anyhow::Result;
use mountwatch_tests::pattern::require_mention;
use mountwatch_tests::{Disk, Fuse, PodVolume, call};
use serde_json::json;

use crate::shared;

#[test]
fn smoke_an_unmount_waits_for_the_file_behind_its_disk() -> Result<()> {
    shared::scene(|scene| {
        let node = &scene.node;
        let store = Fuse::mount(node, &node.directory("store")?)?;
        let disk = Disk::on_fuse(node, &store)?;
        let (site, kubelet) = (PodVolume::on_disk(node, &disk)?, node.actor("kubelet")?);

        store.daemon.stop()?;
        kubelet.hang(call::umount(&site.path, 0), "cleanup_mnt")?;

        let stopped = json!({
            "cause": "fuse-daemon-stopped",
            "culprit": store.daemon.json(),
            "pods": [site.pod.json()],
            "victims": [{"pid": kubelet.pid, "syscall": "umount2"}],
        });
        let incident = scene.diagnose("smoke", stopped)?;
        require_mention(&incident["chain"], &disk.name)?;
        store.daemon.resume()?;
        kubelet.finish()?;
        scene.agent.expect_operation("umount2", json!({"target": site.path, "errno": null}))?;
        scene.agent.expect_recovery(&incident).map(drop)
    })
}
