//! Incidents that were reported from real clusters and never explained there, staged whole.

use anyhow::Result;
use mountwatch_tests::pattern::{forbid_mention, require_mention};
use mountwatch_tests::{Action, Fuse, Opcode, PodVolume, Reaction, Scene, call, names};
use serde_json::json;

/// Two JuiceFS volumes hang. The driver's `mount -o bind` and volume statistics time out, and zombies pile up.
#[test]
fn a_driver_strands_threads_and_helpers_on_two_hung_volumes() -> Result<()> {
    const STATISTICS_CALLS: usize = 6;
    let mut scene = Scene::start()?;
    scene.fuse_twin()?;
    let (node, driver) = (&scene.node, scene.node.actor("juicefs-csi")?);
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
    node.init().run(call::mount("", &node.kubelet_root, "", libc::MS_SHARED, ""))?;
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
