//! NFS mounts whose server has stopped, whose export has gone, or whose way to the server has.

use std::fs;

use anyhow::Result;
use mountwatch_tests::pattern::require_mention;
use mountwatch_tests::{PodVolume, Scene, call, settings};
use serde_json::json;

use crate::guest_scene;
use crate::nfs_server::NfsServer;

const RPC_WAIT: &str = "rpc_wait_bit_killable";

fn nfs_volume(scene: &Scene) -> Result<(NfsServer, PodVolume)> {
    let (driver, site) = (scene.node.actor("csi-driver")?, PodVolume::create(&scene.node)?);
    Ok((NfsServer::mount(&scene.node, &driver, &site.path)?, site))
}

fn scene_with_nfs_twin() -> Result<Scene> {
    let mut scene = guest_scene()?;
    let (_, twin) = nfs_volume(&scene)?;
    scene.busy_twin(&twin.pod, |_| Ok(call::statfs(&twin.path)))?;
    Ok(scene)
}

#[test]
fn a_stopped_server_blocks_kubelet_and_the_runtime() -> Result<()> {
    let mut scene = scene_with_nfs_twin()?;
    let (server, site) = nfs_volume(&scene)?;
    let (kubelet, runc) = (scene.node.actor("kubelet")?, scene.node.actor("runc")?);

    server.stop()?;
    kubelet.hang(call::statfs(&site.path), RPC_WAIT)?;
    runc.hang(call::stat(&site.path), RPC_WAIT)?;

    let incident = scene.diagnose(
        "stopped",
        json!({
            "cause": "server-unreachable",
            "severity": "critical",
            "culprit": {"server": server.address},
            "pods": [site.pod.json()],
            "victims": [{"pid": kubelet.pid, "syscall": "statfs"}, runc.json()],
            "blocked": ["kubelet", "runtime"],
        }),
    )?;
    server.resume()?;
    kubelet.finish()?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn a_directory_removed_on_the_server_leaves_a_stale_mount() -> Result<()> {
    let mut scene = scene_with_nfs_twin()?;
    let ((server, site), kubelet) = (nfs_volume(&scene)?, scene.node.actor("kubelet")?);

    fs::remove_dir(scene.node.outside(&server.share))?;
    kubelet.fail(call::stat(&site.path), libc::ESTALE)?;
    kubelet.start(call::stat(&site.path).every(settings::retry_pause()))?;

    let stale =
        json!({"cause": "stale-mount", "culprit": {"server": server.address}, "pods": [site.pod.json()]});
    scene.diagnose("nfs", stale).map(drop)
}

#[test]
fn a_mount_made_in_a_pods_network_dies_with_that_pod() -> Result<()> {
    let mut scene = scene_with_nfs_twin()?;
    let (node, site) = (&scene.node, PodVolume::create(&scene.node)?);
    let (driver, kubelet) = (node.actor("csi-driver")?, node.actor("kubelet")?);
    driver.run(call::unshare(libc::CLONE_NEWNET))?;
    let server = NfsServer::mount(node, &driver, &site.path)?;

    // The network plugin removes the pod's interface, while the server stays healthy.
    server.unplug()?;
    driver.kill()?;
    kubelet.hang(call::statfs(&site.path), RPC_WAIT)?;

    let orphaned = json!({"cause": "server-unreachable", "pods": [site.pod.json()], "evidence": [{"kind": "network-namespace"}]});
    require_mention(&scene.diagnose("lost-network", orphaned)?["summary"], "network namespace")
}
