//! One daemon that serves many volumes is one incident.

use anyhow::Result;
use mountwatch_tests::{Actor, Fuse, PodVolume, Scene, call, names};
use serde_json::{Value, json};

const CONNECTIONS: usize = 300;

fn stage() -> Result<(Scene, Actor, Vec<PodVolume>)> {
    let mut scene = Scene::start()?;
    scene.fuse_twin()?;
    let (mut daemon, mut sites) = (scene.node.actor(&names::random("fused"))?, Vec::new());
    for _ in 0..CONNECTIONS {
        let site = PodVolume::create(&scene.node)?;
        daemon = Fuse::mount_by(&scene.node, daemon, &site.path)?.daemon;
        sites.push(site);
    }
    Ok((scene, daemon, sites))
}

fn blame(cause: &str, daemon: &Actor, sites: &[PodVolume]) -> Value {
    let pods: Vec<_> = sites.iter().map(|site| json!({"uid": site.pod.uid})).collect();
    json!({"cause": cause, "culprit": daemon.json(), "pods": pods})
}

#[test]
fn a_stopped_daemon_is_one_incident_with_all_its_pods() -> Result<()> {
    let (mut scene, daemon, sites) = stage()?;
    let app = scene.node.actor("app")?;

    daemon.stop()?;
    sites.iter().try_for_each(|site| app.run(call::statfs(&site.path).on_threads(1)).map(drop))?;
    app.wait_threads_blocked_in(CONNECTIONS, Fuse::WAIT)?;

    let incident = scene.diagnose("many-connections", blame("fuse-daemon-stopped", &daemon, &sites))?;
    daemon.resume()?;
    scene.node.wait_for_proc(app.pid, "status", "Threads:\t1\n")?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn a_killed_daemon_is_one_incident_with_all_its_pods() -> Result<()> {
    let (mut scene, daemon, sites) = stage()?;
    let kubelet = scene.node.actor("kubelet")?;

    daemon.kill()?;
    sites.iter().try_for_each(|site| kubelet.fail(call::statfs(&site.path), libc::ENOTCONN))?;

    let incident = scene.diagnose("many-connections", blame("fuse-daemon-gone", &daemon, &sites))?;
    sites.iter().try_for_each(|site| kubelet.run(call::umount(&site.path, 0)).map(drop))?;
    scene.agent.expect_recovery(&incident).map(drop)
}
