//! Incidents that were reported from real clusters and never explained there, staged whole.

use std::path::{Path, PathBuf};

use anyhow::Result;
use mountwatch_tests::pattern::{evidence, forbid_mention, require_mention};
use mountwatch_tests::{
    Action, Driver, Fuse, Hang, Node, Opcode, Pod, PodVolume, Reaction, Scene, call, names, settings, syscall,
};
use serde_json::json;

/// Two JuiceFS volumes hang. The driver's `mount -o bind` and volume statistics time out, and zombies pile up.
#[test]
fn a_driver_has_threads_and_helpers_blocked_on_two_hung_volumes() -> Result<()> {
    const STATISTICS_CALLS: usize = 6;
    let mut scene = Scene::start()?;
    scene.fuse_twin()?;
    let node = &scene.node;
    let driver = Driver::serve(node, node.actor("juicefs-csi")?, "csi.juicefs.com")?.actor;
    let mut diagnoses = Vec::new();

    for _ in 0..2 {
        let running = PodVolume::create(node)?;
        let starting = PodVolume::of(node, &running.volume)?;
        // JuiceFS mounts outside the kubelet root, so only the helper's arguments name the new pod.
        let fuse = Fuse::mount_by(node, node.actor("juicefs")?, &node.directory("jfs")?)?;
        let source = fuse.path.join("dir");
        driver.run(call::bind(&source, &running.path))?;
        for opcode in [Opcode::Lookup, Opcode::Getattr, Opcode::Statfs] {
            fuse.react(opcode, Reaction::Hang)?;
        }

        driver.run(call::statfs(&running.path).on_threads(STATISTICS_CALLS))?;
        let [source, target] = [&source, &starting.path].map(|path| path.to_string_lossy());
        let helper = driver.run(Action::spawn(&["mount", "-o", "bind", &source, &target]))?;
        node.wait_for_proc(helper, "stack", Fuse::WAIT)?;
        node.wait_for_proc(driver.run(Action::spawn(&["true"]))?, "status", "zombie")?;
        diagnoses.push(json!({
            "cause": "fuse-daemon-unresponsive",
            "severity": "critical",
            "culprit": fuse.daemon.json(),
            "pods": [running.pod.json(), starting.pod.json()],
            "victim_count": STATISTICS_CALLS + 1,
            "victims": [{"pid": helper, "comm": "mount"}, {"pid": driver.pid, "syscall": "statfs"}],
            "blocked": ["driver"],
            "evidence": [{"kind": "zombies"}],
        }));
    }

    let first = scene.expect(diagnoses[0].clone())?;
    let second = scene.diagnose("two-volumes", diagnoses[1].clone())?;
    assert_ne!(first["id"], second["id"]);
    forbid_mention(&first["pods"], &second["pods"][0]["uid"])?;
    require_mention(&second["evidence"], &driver.name)
}

/// A filesystem is mounted from inside the driver's container. Pod starts time out and the node flaps.
#[test]
fn the_runtime_blocks_on_a_filesystem_mounted_in_the_drivers_container() -> Result<()> {
    let mut scene = Scene::start()?;
    scene.fuse_twin()?;
    let (node, site) = (&scene.node, PodVolume::create(&scene.node)?);
    node.share_kubelet_root()?;
    let [driver, runc] = [node.actor(&names::random("csi"))?, node.actor("runc")?];
    driver.run(call::unshare(libc::CLONE_NEWNS))?;
    let fuse = Fuse::mount_by(node, driver, &site.path)?;
    runc.run(call::unshare(libc::CLONE_NEWNS).then(call::make_private()))?;
    runc.run(call::bind(&site.path, &node.directory("rootfs")?))?;
    let (containerd, kubelet) = (node.actor("containerd")?, node.actor("kubelet")?);

    fuse.react(Opcode::Getattr, Reaction::Hang)?;
    for process in [&runc, &containerd, &kubelet] {
        process.hang(call::stat(&site.path), Fuse::WAIT)?;
    }

    let diagnosis = json!({
        "cause": "fuse-daemon-unresponsive",
        "severity": "critical",
        "culprit": fuse.daemon.json(),
        "pods": [site.pod.json()],
        "volumes": [site.volume.json()],
        "victims": [runc.json(), containerd.json(), kubelet.json()],
        "blocked": ["runtime", "kubelet"],
    });
    scene.diagnose("runtime", diagnosis).map(drop)
}

/// The same, where the driver's container lacks Bidirectional propagation, so the node never sees the mount.
#[test]
fn the_runtime_blocks_on_a_mount_that_never_left_the_drivers_container() -> Result<()> {
    let mut scene = Scene::start()?;
    scene.node.share_kubelet_root()?;
    scene.fuse_twin()?;
    let (node, site) = (&scene.node, PodVolume::create(&scene.node)?);
    let fuse = Fuse::mount_by(node, node.container(&names::random("csi"), libc::MS_SLAVE)?, &site.path)?;
    assert_eq!(node.mounted_minor(&site.path)?, None);
    let (runc, containerd) = (node.actor("runc")?, node.actor("containerd")?);
    // As for a probe that is run in the driver's container.
    let container = PathBuf::from(format!("/proc/{}", fuse.daemon.pid));
    let namespace = runc.run(call::open(&container.join("ns/mnt"), libc::O_RDONLY))?;
    runc.run(syscall!(libc::SYS_setns, namespace, libc::CLONE_NEWNS))?;

    fuse.react(Opcode::Getattr, Reaction::Hang)?;
    runc.hang(call::stat(&site.path), Fuse::WAIT)?;
    containerd.hang(call::stat(&container.join("root").join(site.path.strip_prefix("/")?)), Fuse::WAIT)?;

    let blocked = json!({
        "cause": "fuse-daemon-unresponsive",
        "severity": "critical",
        "culprit": fuse.daemon.json(),
        "pods": [site.pod.json()],
        "victims": [runc.json(), containerd.json()],
        "blocked": ["runtime"],
    });
    let unseen = site.warning("not-propagated", &fuse.daemon);
    let [_, unseen] = scene.diagnose_all("drivers-container", [&blocked, &unseen])?;
    require_mention(evidence(&unseen, "propagation"), scene.node.kubelet_root.display())
}

/// After a reboot a pod stays Terminating, because kubelet keeps unmounting an NFS volume that is not mounted.
#[test]
fn kubelet_keeps_unmounting_a_directory_since_before_the_agent_started() -> Result<()> {
    const UMOUNT_FAILED: i64 = 32;
    let node = Node::start()?;
    let (kubelet, volume) = (node.actor("kubelet")?, names::random("share"));
    let (pod, twin) = (Pod::create(&node)?, Pod::create(&node)?);
    let below = format!("volumes/kubernetes.io~nfs/{volume}");
    let (path, twins_path) = (pod.directory(&node, &below)?, twin.directory(&node, &below)?);
    let umount = |path: &Path| Action::run(&[Path::new("umount"), path]);
    kubelet.run(call::mount_tmpfs(&twins_path))?;
    kubelet.fail(call::umount(&path, 0), libc::EINVAL)?;
    assert_eq!(kubelet.run(umount(&path))?, UMOUNT_FAILED);
    kubelet.run(umount(&path).every(settings::retry_pause()).on_threads(1))?;

    let mut scene = Scene::on(node, Hang::stopped)?;
    scene.twin(&twin);
    assert_eq!(kubelet.run(umount(&twins_path))?, 0);

    let diagnosis = json!({
        "cause": "not-mounted",
        "severity": "critical",
        "culprit": {"comm": "umount"},
        "pods": [pod.json()],
        "volumes": [{"name": volume}],
        "evidence": [{"kind": "retries"}],
    });
    let incident = scene.diagnose("after-reboot", diagnosis)?;
    require_mention(evidence(&incident, "last-unmount"), "saw no unmount")?;
    scene.agent.expect_none(json!({"event": "incident", "cause": "helper-failed"}))
}
