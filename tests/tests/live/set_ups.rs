//! A FUSE client that mounts and gives up before it serves is a failing set-up.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use mountwatch_tests::pattern::require_mention;
use mountwatch_tests::{Action, Fuse, Launch, Node, PodVolume, Scene, call, settings};
use serde_json::{Value, json};

const SERVE: &str = "exec /usr/lib/openssh/sftp-server";
/// This is what ssh does when the server refuses its key.
const REFUSE: &str = "echo 'Permission denied (publickey).' >&2; exit 255";

fn script(node: &Node, name: &str, body: &str) -> Result<PathBuf> {
    let path = node.directory("script")?.join(name);
    // A file written by this process could still be open for writing in another test's child.
    node.run(&["sh", "-c", r#"printf '#!/bin/sh\n%s\n' "$0" >"$1""#, body, &path.to_string_lossy()])?;
    fs::set_permissions(node.outside(&path), fs::Permissions::from_mode(0o755))?;
    Ok(path)
}

/// Runs the real sshfs through `program`, with a script in place of ssh.
fn sshfs(node: &Node, program: &[&str], ssh: &str, target: &Path) -> Result<Action> {
    let option = format!("ssh_command={}", script(node, "connect", ssh)?.display());
    // `mount.fuse3` takes the client's name from the source, and executes that client.
    let client = if program == ["mount.fuse3"] { "sshfs#" } else { "" };
    let source = format!("{client}server:{}", node.directory("export")?.display());
    let target = target.to_string_lossy();
    Ok(Action::run(&[program, &[&source, &target, "-o", &option]].concat()))
}

fn failing(site: &PodVolume) -> Value {
    json!({"cause": "helper-failed", "severity": "critical", "pods": [site.pod.json()]})
}

fn require_no_good_try(scene: &Scene, site: &PodVolume) -> Result<()> {
    let tries = scene.agent.events(json!({"event": "helper", "pod": site.pod.json()}))?;
    let has_failed = |each: &&Value| each["never_served"] == true || each["exit_code"].as_u64() > Some(0);
    let good = tries.iter().filter(|each| each["comm"] != "umount").find(|each| !has_failed(each));
    ensure!(tries.len() >= 3 && good.is_none(), "a try is reported as good: {good:#?}");
    Ok(())
}

#[test]
fn sshfs_with_a_bad_key_is_a_failing_set_up_until_it_serves() -> Result<()> {
    const MOUNT: &[&str] = &["mount", "-t", "fuse.sshfs"];
    let mut scene = Scene::start()?;
    let (twin, node) = (scene.new_twin()?, &scene.node);
    let (site, driver) = (PodVolume::create(node)?, node.actor("csi-driver")?);
    let printer = Launch::new(node, &["run"]).text().start()?;
    for _ in 0..4 {
        assert_eq!(driver.run(sshfs(node, MOUNT, SERVE, &twin.path)?)?, 0);
        driver.run(call::statfs(&twin.path).then(Action::Sleep(settings::timeout() / 2)))?;
        assert_eq!(driver.run(Action::run(&[Path::new("fusermount3"), Path::new("-u"), &twin.path]))?, 0);
    }

    let refused = sshfs(node, MOUNT, REFUSE, &site.path)?;
    driver.run(refused.then(Action::Sleep(settings::retry_pause())).times(8))?;

    let incident = scene.diagnose("sshfs", failing(&site))?;
    require_mention(&incident["summary"], "before it served")?;
    require_no_good_try(&scene, &site)?;
    printer.expect_text("helper-failed")?;
    let text = printer.terminate()?.stdout;
    let is_try = |line: &&str| line.contains(" helper ") && line.contains(&site.pod.uid);
    ensure!(
        !text.lines().filter(is_try).any(|line| line.contains(" ok ")),
        "a try is printed as ok:\n{text}"
    );
    scene.agent.expect(json!({"event": "helper", "exit_code": 0, "pod": twin.pod.json()}))?;
    scene.agent.expect_none(json!({"event": "helper", "never_served": true, "pod": twin.pod.json()}))?;

    assert_eq!(driver.run(sshfs(&scene.node, MOUNT, SERVE, &site.path)?)?, 0);
    Fuse::abort_at_end(&scene.node, &site.path)?;
    driver.run(call::statfs(&site.path))?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn a_client_that_fails_slowly_or_in_the_background_is_a_failing_set_up() -> Result<()> {
    let mut scene = Scene::start()?;
    let (twin, node) = (scene.new_twin()?, &scene.node);
    let sites = [PodVolume::create(node)?, PodVolume::create(node)?, PodVolume::create(node)?];
    let [direct, wrapped, forked] = &sites;
    let slowly = format!("sleep 2; {REFUSE}");
    // Its child keeps the connection for a while, and never reads it.
    let forking = r#"exec 3<>/dev/fuse
        mount -ci -t fuse.storefs -o fd=3,rootmode=40000,user_id=0,group_id=0 store "$1"
        (sleep 1; umount -cil "$1") &"#;
    let forking = Action::run(&[&script(node, "mount.storefs", forking)?, &forked.path]);
    for attempt in [
        sshfs(node, &["sshfs"], &slowly, &direct.path)?,
        sshfs(node, &["mount.fuse3"], &slowly, &wrapped.path)?,
        forking.then(Action::Sleep(settings::timeout() * 2)),
    ] {
        node.actor("csi-driver")?.start(attempt.times(3))?;
    }
    let slow_but_good = sshfs(node, &["sshfs"], &format!("sleep 2; {SERVE}"), &twin.path)?;
    assert_eq!(node.actor("csi-driver")?.run(slow_but_good)?, 0);
    Fuse::abort_at_end(node, &twin.path)?;

    scene.diagnose_all("background", [&failing(forked), &failing(direct), &failing(wrapped)])?;
    sites.iter().try_for_each(|site| require_no_good_try(&scene, site))?;
    scene.agent.expect(json!({"event": "helper", "exit_code": 0, "pod": twin.pod.json()}))?;
    scene.agent.expect_none(json!({"event": "helper", "never_served": true, "pod": twin.pod.json()}))
}
