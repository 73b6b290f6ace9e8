//! NFS mounts whose server has stopped, whose export has gone, or whose way to the server has.

use std::fs;

use anyhow::{Result, ensure};
use mountwatch_tests::pattern::{commands, require, require_mention};
use mountwatch_tests::{Agent, PodVolume, Scene, call, settings, wait};
use serde_json::json;

use crate::nfs_server::NfsServer;
use crate::{guest_node, guest_scene, shared};

const RPC_WAIT: &str = "rpc_wait_bit_killable";

fn nfs_volume(scene: &Scene) -> Result<(NfsServer, PodVolume)> {
    let (driver, site) = (scene.node.actor("csi-driver")?, PodVolume::create(&scene.node)?);
    Ok((NfsServer::mount(&scene.node, &driver, &site.path)?, site))
}

fn add_nfs_twin(scene: &mut Scene) -> Result<()> {
    let (_, twin) = nfs_volume(scene)?;
    scene.busy_twin(&twin.pod, |_| Ok(call::statfs(&twin.path)))
}

fn scene_with_nfs_twin() -> Result<Scene> {
    let mut scene = guest_scene()?;
    add_nfs_twin(&mut scene)?;
    Ok(scene)
}

#[test]
fn smoke_a_stopped_server_blocks_kubelet_and_the_runtime() -> Result<()> {
    shared::scene(stop_a_server)
}

fn stop_a_server(scene: &mut Scene) -> Result<()> {
    add_nfs_twin(scene)?;
    let (server, site) = nfs_volume(scene)?;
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
    let test_server = || scene.node.run(&["sh", "-c", commands(&incident)[0]]);
    ensure!(test_server().is_err(), "the first step finds no fault: {incident:#}");
    server.resume()?;
    require_mention(test_server()?, "open")?;
    kubelet.finish()?;
    require(&scene.agent.expect_recovery(&incident)?, json!({"cause": "server-unreachable"}))
}

#[test]
fn a_soft_mount_that_gives_up_has_not_recovered() -> Result<()> {
    let node = guest_node()?;
    let (app, site) = (node.actor("app")?, PodVolume::create(&node)?);
    let server = NfsServer::start(&node, &app, None)?;
    // Version 4.0 has no session to be recovered after the restart.
    server.mount_export(&node, &app, "share", &site.path, "vers=4.0,soft,timeo=30,retrans=1")?;
    let agent = Agent::run(&node)?;

    server.stop()?;
    app.hang(call::statfs(&site.path), RPC_WAIT)?;
    let incident =
        agent.expect_incident(json!({"cause": "server-unreachable", "pods": [site.pod.json()]}))?;
    assert_eq!(app.outcome()?, Err(libc::EIO));

    let quiet = agent.expect_doubt(&incident)?;
    require_mention(&quiet["summary"], "EIO")?;
    server.resume()?;
    wait::for_some("the server answers again", || Ok(app.run(call::statfs(&site.path)).ok()))?;
    let closing = agent.expect_recovery(&incident)?;
    require(&closing, json!({"cause": "server-unreachable", "severity": "critical"}))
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
