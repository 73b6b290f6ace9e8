//! The agent keeps apart who is at fault and who only suffers, also after a mount has left the node.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::thread::sleep;

use anyhow::{Result, ensure};
use mountwatch_tests::pattern::{commands, forbid_mention, require, require_mention, with};
use mountwatch_tests::{
    Disk, Fuse, Hang, Node, Opcode, PodVolume, Reaction, Scene, call, names, settings, wait,
};
use serde_json::json;

/// Mounts sshfs on a server that it runs as its child, in place of ssh. Gives the server's PID.
fn mount_sshfs(node: &Node, target: &Path) -> Result<u32> {
    let home = node.directory("ssh")?;
    let (script, pid_file) = (home.join("connect"), home.join("pid"));
    // A file written by this process could still be open for writing in another test's child.
    let text = format!("#!/bin/sh\necho $$ >{}\nexec /usr/lib/openssh/sftp-server\n", pid_file.display());
    node.run(&["sh", "-c", r#"printf %s "$0" >"$1""#, &text, &script.to_string_lossy()])?;
    fs::set_permissions(node.outside(&script), fs::Permissions::from_mode(0o755))?;
    let (source, option) =
        (format!("server:{}", home.display()), format!("ssh_command={}", script.display()));
    node.run(&["sshfs", "-o", &option, &source, &target.to_string_lossy()])?;
    Fuse::abort_at_end(node, target)?;
    node.init().run(call::statfs(target))?;
    Ok(node.read(pid_file)?.trim().parse()?)
}

#[test]
fn a_container_whose_sshfs_has_unmounted_itself_is_a_victim() -> Result<()> {
    let mut scene = Scene::start()?;
    scene.node.share_kubelet_root()?;
    let (twin, site) = (scene.new_twin()?, PodVolume::create(&scene.node)?);
    let node = &scene.node;
    mount_sshfs(node, &twin.path)?;
    let server = mount_sshfs(node, &site.path)?;
    let (app, data) = (node.container(&names::random("app"), libc::MS_SLAVE)?, node.directory("data")?);
    app.run(call::bind(&site.path, &data).then(call::statfs(&data)))?;

    node.init().run(call::kill(server, libc::SIGKILL))?;
    wait::until("sshfs unmounts itself", || Ok(node.mounted_minor(&site.path)?.is_none()))?;
    wait::until("the container's calls fail", || {
        app.start(call::statfs(&data))?;
        Ok(app.outcome()? == Err(libc::ENOTCONN))
    })?;

    let gone = json!({"cause": "fuse-daemon-gone", "culprit": {"comm": "sshfs"}, "pods": [site.pod.json()], "victims": [app.json()]});
    let incident = scene.diagnose("sshfs", gone)?;
    ensure!(
        commands(&incident).iter().all(|step| !step.starts_with("kill") && !step.starts_with("umount")),
        "{incident:#}"
    );
    scene.agent.expect_none(json!({"cause": "namespace-leak"}))?;
    app.kill()?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn a_daemon_that_has_read_init_is_starting_and_stuck() -> Result<()> {
    let mut scene = Scene::start()?;
    scene.fuse_twin()?;
    let (node, site) = (&scene.node, PodVolume::create(&scene.node)?);
    let fuse = Fuse::mount_unserved(node, node.actor(&names::random("fused"))?, &site.path)?;
    let app = node.actor("app")?;
    fuse.react(Opcode::Init, Reaction::Hang)?;
    fuse.start_reading()?;
    wait::until("the daemon has read INIT", || Ok(fuse.requests(Some(Opcode::Init))? == 1))?;

    app.hang(call::stat(&site.path), "fuse_get")?;

    let stuck =
        json!({"cause": "fuse-never-initialized", "culprit": fuse.daemon.json(), "pods": [site.pod.json()]});
    let incident = scene.diagnose("starting", stuck)?;
    require_mention(&incident["summary"], "is starting, and is stuck")?;
    forbid_mention(&incident, "No daemon")?;
    require_mention(&incident["remedy"][0]["advice"], "back end")?;
    fuse.react(Opcode::Init, Reaction::Serve)?;
    app.finish()?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn a_hang_keeps_its_pod_when_the_mount_is_detached() -> Result<()> {
    let mut scene = Scene::start()?;
    scene.fuse_twin()?;
    let node = &scene.node;
    let (site, fuse) = PodVolume::on_fuse(node)?;
    sleep(settings::timeout());
    // The agent has seen the first in the mount table. The second comes and goes while it is not looking.
    scene.agent.stop()?;
    let hangs = [Hang::stopped_on(node, site, fuse)?, Hang::stopped(node)?];
    for hang in &hangs {
        node.init().run(call::umount(&hang.site.path, libc::MNT_DETACH))?;
        hang.victim.wait_blocked_in(Fuse::WAIT)?;
    }
    scene.agent.resume()?;

    let incidents = scene.diagnose_all("detached", [&hangs[0].diagnosis(), &hangs[1].diagnosis()])?;
    for (hang, incident) in hangs.iter().zip(incidents) {
        require(&incident, json!({"volumes": [hang.site.volume.json()]}))?;
        hang.release()?;
        scene.agent.expect_recovery(&incident)?;
    }
    Ok(())
}

#[test]
fn a_leak_names_the_process_whose_descriptor_keeps_the_namespace() -> Result<()> {
    let mut scene = Scene::start()?;
    scene.disk_twin(&Disk::in_memory(&scene.node)?)?;
    let node = &scene.node;
    let site = PodVolume::on_disk(node, &Disk::in_memory(node)?)?;
    let (passing, keeper) =
        (node.container("passing", libc::MS_PRIVATE)?, node.actor(&names::random("scanner"))?);
    let namespace =
        keeper.run(call::open(Path::new(&format!("/proc/{}/ns/mnt", passing.pid)), libc::O_RDONLY))?;
    node.actor("bystander")?.run(call::open(Path::new("/proc/self/ns/mnt"), libc::O_RDONLY))?;
    passing.kill()?;

    node.init().run(call::umount(&site.path, 0))?;

    let incident = scene.diagnose(
        "descriptor",
        with(site.warning("namespace-leak", &keeper), json!({"holders": [keeper.json()]})),
    )?;
    require_mention(
        &incident["summary"],
        format!("a mount namespace that {} (pid {}) keeps open", keeper.name, keeper.pid),
    )?;
    forbid_mention(&incident, "bystander")?;
    keeper.run(call::close(namespace))?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn a_path_is_judged_as_it_was_at_the_call() -> Result<()> {
    let mut scene = Scene::start()?;
    let (site, source) = (PodVolume::create(&scene.node)?, scene.node.directory("disks")?.join("absent"));
    let (remove, target) = (libc::AT_REMOVEDIR, &site.path);
    let try_once = call::mkdir(target).times(1).then(call::bind(&source, target).times(1));
    let tidy = mountwatch_tests::syscall!(libc::SYS_unlinkat, libc::AT_FDCWD, target, remove);

    scene.node.actor("csi-driver")?.start(try_once.then(tidy).every(settings::retry_pause()))?;

    let incident =
        scene.diagnose("target-removed", site.retry_loop("path-missing", json!({"comm": "csi-driver"})))?;
    require_mention(&incident["summary"], format!("{} does not exist", source.display()))
}
