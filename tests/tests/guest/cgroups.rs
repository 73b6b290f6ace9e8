//! Cgroups name a process's pod, and can freeze a daemon, kill it or cap a driver's threads.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use mountwatch_tests::pattern::{require_mention, with};
use mountwatch_tests::{Agent, Fuse, Hang, Node, Pod, PodVolume, Process, call, names, wait};
use serde_json::json;

use crate::{guest_node, guest_scene};

const UNIFIED: &str = "/sys/fs/cgroup";

fn join(node: &Node, process: &Process, cgroup: &Path) -> Result<()> {
    Ok(fs::write(node.outside(node.mkdir(cgroup)?.join("cgroup.procs")), process.outer_pid.to_string())?)
}

/// Moves the process into a container of a new pod, and gives the pod and the container's cgroup.
pub fn put_in_pod(node: &Node, process: &Process) -> Result<(Pod, PathBuf)> {
    let (pod, mut cgroup) = (Pod::create(node)?, PathBuf::from(UNIFIED));
    for level in ["kubepods", "burstable", &format!("pod{}", pod.uid), &names::hex(64)] {
        fs::write(cgroup.join("cgroup.subtree_control"), "+cpu +memory +pids")?;
        cgroup = node.mkdir(cgroup.join(level))?;
    }
    join(node, process, &cgroup)?;
    Ok((pod, cgroup))
}

#[test]
fn every_form_of_cgroup_names_the_callers_pod() -> Result<()> {
    let node = guest_node()?;
    let (agent, site) = (Agent::run(&node)?, PodVolume::create(&node)?);
    let legacy = node.directory("cgroup-v1")?;
    node.init().run(call::mount("cgroup", &legacy, "cgroup", 0, "freezer"))?;
    let expect_caller = |hierarchy: &Path, form: &str, uid: &str| -> Result<_> {
        let (pod, caller) =
            (Pod::named(&node, "storage", &names::random("csi"), uid)?, node.actor("caller")?);
        let cgroup =
            form.replace("U_D", &uid.replace('-', "_")).replace("UID", uid).replace("CTR", &names::hex(64));
        join(&node, &caller, &hierarchy.join(&cgroup))?;
        caller.run(call::mount_tmpfs(&site.path))?;
        let fields = json!({"pid": caller.pid, "caller_pod": pod.json(), "pod": site.pod.json()});
        Ok((cgroup, agent.expect_operation("mount", fields)?))
    };

    for form in [
        "kubepods/besteffort/podUID/CTR",
        "kubepods/podUID/CTR",
        "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podU_D.slice/cri-containerd-CTR.scope",
        "kubepods.slice/kubepods-podU_D.slice/crio-CTR.scope",
        "kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-podU_D.slice/docker-CTR.scope",
        "system.slice/containerd.service/kubepods-burstable-podU_D.slice:cri-containerd:CTR",
        "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-podU_D.slice/cri-containerd-CTR.scope",
    ] {
        let (cgroup, operation) = expect_caller(Path::new(UNIFIED), form, &names::uuid())?;
        assert_eq!(operation["cgroup"], format!("/{cgroup}"));
    }
    expect_caller(Path::new(UNIFIED), "kubepods/besteffort/podUID/CTR", &names::hex(32))?;
    expect_caller(&legacy, "kubepods/burstable/podUID/CTR", &names::uuid())?;

    let service = node.actor("service")?;
    join(&node, &service, &Path::new(UNIFIED).join("system.slice/podman.service"))?;
    service.run(call::mount_tmpfs(&site.path))?;
    agent.expect_operation("mount", json!({"pid": service.pid, "caller_pod": null})).map(drop)
}

#[test]
fn a_frozen_daemon_is_named_with_its_pod_and_so_are_its_victims() -> Result<()> {
    const PIDS_MAX: usize = 53;
    let mut scene = guest_scene()?;
    let twin = scene.fuse_twin()?;
    let (node, driver, app) = (&scene.node, scene.node.actor("csi-driver")?, scene.node.actor("app")?);
    put_in_pod(node, &twin.daemon)?;
    let (site, fuse) = PodVolume::on_fuse(node)?;
    let ((daemon_pod, container), (app_pod, _)) = (put_in_pod(node, &fuse.daemon)?, put_in_pod(node, &app)?);
    // Kubelet limits the pod, not the container.
    fs::write(put_in_pod(node, &driver)?.1.with_file_name("pids.max"), PIDS_MAX.to_string())?;

    fs::write(container.join("cgroup.freeze"), "1")?;
    wait::until("the cgroup is frozen", || {
        Ok(node.read(container.join("cgroup.events"))?.contains("frozen 1"))
    })?;
    app.hang(call::stat(&site.path), Fuse::WAIT)?;
    driver.fail(call::statfs(&site.path).on_threads(PIDS_MAX), libc::EAGAIN)?;

    let incident = scene.diagnose(
        "frozen-cgroup",
        json!({
            "cause": "fuse-daemon-stopped",
            "culprit": {"pid": fuse.daemon.pid, "pod": daemon_pod.json()},
            "pods": [site.pod.json(), app_pod.json()],
            "evidence": [{"kind": "process-state"}, {"kind": "pids-limit"}],
        }),
    )?;
    require_mention(&incident["evidence"], PIDS_MAX)?;
    require_mention(&incident["remedy"], "cgroup.freeze")?;
    fs::write(container.join("cgroup.freeze"), "0")?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn a_daemon_killed_for_memory_is_named_with_its_pod() -> Result<()> {
    let mut scene = guest_scene()?;
    scene.fuse_twin()?;
    let (node, keeper) = (&scene.node, scene.node.actor("csi-driver")?);
    let mut daemon_pod = None;

    let hang = Hang::stage(node, "fuse-daemon-gone", |fuse| {
        let (pod, container) = put_in_pod(node, &fuse.daemon)?;
        daemon_pod = Some(pod.json());
        fuse.share_with(&keeper)?;
        fs::write(container.join("memory.max"), "8M")?;
        fuse.daemon.start(call::read(
            fuse.daemon.run(call::open(Path::new("/dev/zero"), libc::O_RDONLY))?,
            64 << 20,
        ))?;
        assert_eq!(fuse.daemon.wait()?.code, 128 + libc::SIGKILL);
        require_mention(node.read(container.join("memory.events"))?, "oom_kill 1")
    })?;

    let culprit = with(hang.fuse.daemon.json(), json!({"pod": daemon_pod}));
    let incident = scene.diagnose("out-of-memory", with(hang.diagnosis(), json!({"culprit": culprit})))?;
    require_mention(&incident["evidence"], "OOM")
}
