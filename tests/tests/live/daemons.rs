//! FUSE daemons that others wrote are diagnosed like our own.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use mountwatch_tests::{Fuse, Hang, Node, PodVolume, Scene, call};
use serde_json::json;

/// Runs a program that mounts a new pod's volume and goes into the background. Gives the daemon's PID.
fn mount_with(node: &Node, program: &str, source: &Path, options: &str) -> Result<(PodVolume, u32)> {
    let site = PodVolume::create(node)?;
    let earlier = node.ids_in("/proc")?;
    let [source, target] = [source, &site.path].map(|path| path.to_string_lossy());
    node.run(&[program, "-o", options, &source, &target])?;
    Fuse::abort_at_end(node, &site.path)?;
    let is_daemon =
        |pid: &u32| node.read(format!("/proc/{pid}/comm")).is_ok_and(|comm| comm.trim() == program);
    let daemon = node.ids_in("/proc")?.into_iter().filter(|pid| !earlier.contains(pid)).find(is_daemon);
    Ok((site, daemon.with_context(|| format!("{program} left no daemon"))?))
}

fn stop_then_kill(
    program: &str,
    twin_options: &str,
    source: impl Fn(&Node) -> Result<PathBuf>,
) -> Result<()> {
    let mut scene = Scene::beside(Hang::unanswered)?;
    let source = source(&scene.node)?;
    let (twin, _) = mount_with(&scene.node, program, &source, twin_options)?;
    scene.busy_twin(&twin.pod, |_| Ok(call::statfs(&twin.path)))?;
    let (site, daemon) = mount_with(&scene.node, program, &source, "ro")?;
    let kubelet = scene.node.actor("kubelet")?;
    kubelet.run(call::statfs(&site.path))?;
    let blame = |cause| json!({"cause": cause, "culprit": {"pid": daemon, "comm": program}, "pods": [site.pod.json()]});

    scene.node.init().run(call::kill(daemon, libc::SIGSTOP))?;
    for thread in scene.node.ids_in(&format!("/proc/{daemon}/task"))? {
        scene.node.wait_for_proc(thread, "status", "State:\tT")?;
    }
    kubelet.hang(call::statfs(&site.path), Fuse::WAIT)?;
    scene.diagnose(program, blame("fuse-daemon-stopped"))?;

    scene.node.init().run(call::kill(daemon, libc::SIGKILL))?;
    assert!(kubelet.finish().is_err());
    kubelet.fail(call::statfs(&site.path), libc::ENOTCONN)?;
    scene.expect(blame("fuse-daemon-gone"))?;
    scene.agent.expect_none(json!({"event": "incident", "cause": "helper-running"}))
}

/// With `auto_unmount`, the twin also has a `fusermount` that lives as long as its mount.
#[test]
fn bindfs() -> Result<()> {
    stop_then_kill("bindfs", "auto_unmount", |node| node.directory("source"))
}

#[test]
fn squashfuse() -> Result<()> {
    stop_then_kill("squashfuse", "ro", |node| {
        let (content, image) = (node.directory("content")?, node.directory("image")?.join("squashfs"));
        fs::write(node.outside(content.join("file")), "text")?;
        node.run(&[Path::new("mksquashfs"), &content, &image, Path::new("-mem"), Path::new("64M")])?;
        Ok(image)
    })
}
