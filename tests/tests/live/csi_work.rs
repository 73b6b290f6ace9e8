//! A driver's children and mount calls belong to the CSI call that they serve, and a deeper cause wins.

use std::fs;
use std::path::Path;
use std::thread::sleep;

use anyhow::Result;
use mountwatch_tests::grpc::{Code, Handling};
use mountwatch_tests::pattern::{require, require_mention};
use mountwatch_tests::{Action, Disk, Driver, Fuse, PodVolume, Scene, call, names, settings};
use serde_json::json;

use crate::csi_stage::{Parties, kubelet_with_twin, renamed};

#[test]
fn a_child_of_any_name_that_keeps_failing_is_quoted_with_its_pod() -> Result<()> {
    const MESSAGE: &str = "could not mount: the metadata engine refused the login";
    let mut scene = Scene::start()?;
    let (kubelet, driver) = (scene.node.actor("kubelet")?, Driver::start(&scene.node)?);
    let (site, twin) = (driver.site(&scene.node)?, driver.site(&scene.node)?);
    scene.twin(&twin.pod);
    // Its arguments name no pod, so only the call can.
    let juicefs = |program| {
        let path = renamed(&scene.node, program, "juicefs")?;
        let command = Action::run(&[&path, Path::new("mount"), Path::new("/jfs/media")]);
        anyhow::Ok(Handling::Perform(Box::new(command), MESSAGE.into()))
    };
    let (working, failing) = (juicefs("/bin/true")?, juicefs("/bin/false")?);
    driver.handle(&twin.pod.uid, working.clone())?;
    driver.handle(&site.pod.uid, failing)?;
    kubelet.run(driver.attempt(&driver.publish(&twin)))?;

    kubelet.keep_failing(driver.attempt(&driver.publish(&site)), Code::Internal.errno())?;

    let diagnosis =
        json!({"cause": "helper-failed", "culprit": {"comm": "juicefs"}, "pods": [site.pod.json()]});
    let incident = scene.diagnose("driver-child", diagnosis)?;
    require_mention(&incident["summary"], MESSAGE)?;
    scene
        .agent
        .expect(json!({"event": "helper", "comm": "juicefs", "exit_code": 1, "pod": site.pod.json()}))?;
    driver.handle(&site.pod.uid, working)?;
    kubelet.finish()?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn a_fuse_program_that_keeps_failing_on_a_volume_needs_no_driver() -> Result<()> {
    let mut scene = Scene::start()?;
    let (twin, script) = (scene.new_twin()?, scene.node.actor(&names::random("script"))?);
    let node = &scene.node;
    let command = |program, name, words: &[&str], target: &Path| {
        let (program, words) = (renamed(node, program, name)?, words.iter().map(Path::new));
        anyhow::Ok(Action::run(&[&*program].into_iter().chain(words).chain([target]).collect::<Vec<_>>()))
    };
    let repeat = |command: Action, exit_code| {
        assert_eq!(script.run(command.clone())?, exit_code);
        script.run(command.every(settings::retry_pause()).on_threads(1))
    };
    let fail = |name, words| {
        let site = PodVolume::create(node)?;
        repeat(command("/bin/false", name, words, &site.path)?, 1)?;
        anyhow::Ok(json!({"cause": "helper-failed", "culprit": {"comm": name}, "pods": [site.pod.json()]}))
    };

    // A probe that fails on a volume mounts nothing.
    repeat(command("/bin/false", "test", &["-s"], &twin.path)?, 1)?;
    let (rclone, sshfs) =
        (fail("rclone", &["mount", "store:bucket"])?, fail("sshfs", &["files.example:/srv"])?);

    scene.diagnose_all("no-driver", [&rclone, &sshfs]).map(drop)
}

#[test]
fn a_helper_that_names_only_a_device_gets_the_calls_pod() -> Result<()> {
    let parties = Parties::start()?;
    let Parties { agent, driver, node, .. } = &parties;
    let (staged, published, disk) = (parties.site()?, parties.site()?, Disk::in_memory(node)?);
    let on_disk =
        |program, flag| Handling::perform(Action::run(&[program, flag, &*disk.device.to_string_lossy()]));
    driver.handle("NodeStageVolume", on_disk("mkfs.ext4", "-Fq"))?;
    driver.handle("NodePublishVolume", on_disk("fsck.ext4", "-a"))?;

    parties.call(&driver.stage(&staged.volume, &staged.volume.staging_point(node)?))?;
    parties.call(&driver.publish(&published))?;

    let format = agent.expect(json!({"event": "helper", "comm": "mkfs.ext4"}))?;
    require(&format, json!({"pods": [staged.pod.json()], "volume": {"handle": staged.volume.handle}}))?;
    let check = agent.expect(json!({"event": "helper", "comm": "fsck.ext4"}))?;
    require(&check, json!({"pod": published.pod.json(), "volume": published.volume.json()}))?;
    parties.expect_call(&published, json!({"trace_id": check["trace_id"]})).map(drop)
}

#[test]
fn with_overlapping_calls_only_a_helpers_own_arguments_name_a_pod() -> Result<()> {
    let parties = Parties::start()?;
    let Parties { agent, driver, kubelet, node } = &parties;
    let (waiting, checked, mounted) = (parties.site()?, parties.site()?, parties.site()?);
    let disk = Disk::in_memory(node)?;
    // A helper with no volume is printed only if it fails, as this one does on the missing superblock.
    let check = Action::run(&["fsck.ext4", "-n", "-b", "3", &disk.device.to_string_lossy()]);
    let mount = Action::run(&["mount", "-t", "tmpfs", "tmpfs", &mounted.path.to_string_lossy()]);
    driver.handle(&waiting.pod.uid, Handling::Hang)?;
    driver.handle(&checked.pod.uid, Handling::perform(check))?;
    driver.handle(&mounted.pod.uid, Handling::perform(mount))?;
    kubelet.run(driver.publish(&waiting).action().on_threads(1))?;
    driver.wait_for_handlers(1)?;

    kubelet.fail(driver.publish(&checked).action(), Code::Internal.errno())?;
    parties.call(&driver.publish(&mounted))?;

    parties.expect_call(&checked, json!({"code": "Internal"}))?;
    require(
        &agent.expect(json!({"event": "helper", "comm": "fsck.ext4"}))?,
        json!({"pod": null, "pods": []}),
    )?;
    require(&agent.expect(json!({"event": "helper", "comm": "mount"}))?, json!({"pod": mounted.pod.json()}))
}

#[test]
fn a_call_whose_child_is_at_work_is_only_info() -> Result<()> {
    let mut scene = Scene::start()?;
    let (kubelet, driver) = (kubelet_with_twin(&mut scene)?, Driver::start(&scene.node)?);

    for name in ["mkfs.ext4", "zero-fill"] {
        let (site, done) = (driver.site(&scene.node)?, scene.node.directory("work")?.join("done"));
        let (program, script) = (renamed(&scene.node, "/bin/sh", name)?, "until [ -e $0 ]; do :; done");
        let work = Action::run(&[&program, Path::new("-c"), Path::new(script), &done]);
        driver.handle(&site.pod.uid, Handling::perform(work))?;

        kubelet.start(driver.attempt(&driver.publish(&site)))?;

        let diagnosis = json!({"severity": "info", "culprit": {"comm": name}, "pods": [site.pod.json()]});
        let incident = scene.expect(diagnosis)?;
        sleep(settings::timeout());
        scene.confirm(&format!("call-{name}"), &incident)?;
        fs::write(scene.node.outside(&done), "")?;
        kubelet.finish()?;
        scene.agent.expect_recovery(&incident)?;
        for record in scene.agent.events(json!({"event": "incident", "pods": [site.pod.json()]}))? {
            require(&record, json!({"id": incident["id"], "severity": "info"}))?;
        }
    }
    Ok(())
}

#[test]
fn a_drivers_mount_on_a_stopped_daemon_is_one_incident_with_the_waiting_pod() -> Result<()> {
    let mut scene = Scene::start()?;
    let (kubelet, driver) = (kubelet_with_twin(&mut scene)?, Driver::start(&scene.node)?);
    let node = &scene.node;
    // Neither the filesystem nor the mount's target is below the kubelet root, so only the call names the pod.
    let (site, fuse) = (driver.site(node)?, Fuse::mount(node, &node.directory("store")?)?);
    let mount = call::bind(&fuse.path.join("dir"), &node.directory("private")?);
    driver.handle(&site.pod.uid, Handling::perform(mount))?;
    fuse.daemon.stop()?;

    kubelet.start(driver.attempt(&driver.publish(&site)))?;
    driver.wait_blocked_in(Fuse::WAIT)?;

    let incident = scene.expect(json!({
        "cause": "fuse-daemon-stopped",
        "culprit": fuse.daemon.json(),
        "pods": [site.pod.json()],
        "blocked": ["driver"],
    }))?;
    sleep(settings::timeout());
    scene.confirm("csi-call", &incident)?;
    require_mention(&incident, "NodePublishVolume")?;
    fuse.daemon.resume()?;
    kubelet.finish()?;
    scene.agent.expect_recovery(&incident)?;
    scene.agent.expect_none(json!({"event": "incident", "cause": "driver-unresponsive"}))
}

#[test]
fn a_format_beside_overlapping_calls_is_only_info() -> Result<()> {
    let parties = Parties::start()?;
    let Parties { agent, driver, kubelet, node } = &parties;
    let (waiting, formatted) = (parties.site()?, parties.site()?);
    let format = [&renamed(node, "/bin/sh", "mkfs.ext4")?, Path::new("-c"), Path::new("while :; do :; done")];
    driver.handle(&waiting.pod.uid, Handling::Hang)?;
    driver.handle(&formatted.pod.uid, Handling::perform(Action::run(&format)))?;
    kubelet.run(driver.publish(&waiting).action().on_threads(1))?;
    driver.wait_for_handlers(1)?;

    kubelet.start(driver.publish(&formatted).action())?;

    agent
        .expect_incident(json!({"cause": "helper-running", "culprit": {"comm": "mkfs.ext4"}, "pods": []}))?;
    agent.expect_incident(json!({"cause": "driver-unresponsive", "severity": "info"}))?;
    agent.expect_quiet()
}

#[test]
fn a_thread_that_hangs_on_another_volume_does_not_take_the_calls_pod() -> Result<()> {
    let parties = Parties::start()?;
    let Parties { agent, driver, kubelet, node } = &parties;
    let (site, (other, fuse)) = (parties.site()?, PodVolume::on_fuse(node)?);
    driver.handle(&site.pod.uid, Handling::Hang)?;
    kubelet.start(driver.publish(&site).action())?;
    driver.wait_for_handlers(1)?;

    fuse.daemon.stop()?;
    driver.run(call::statfs(&other.path).on_threads(1))?;

    agent.expect_incident(json!({"cause": "fuse-daemon-stopped", "pods": [other.pod.json()]}))?;
    agent.expect_incident(json!({"cause": "driver-unresponsive", "pods": [site.pod.json()]}))?;
    sleep(settings::timeout());
    agent.expect_none(json!({"cause": "fuse-daemon-stopped", "pods": [site.pod.json()]}))
}
