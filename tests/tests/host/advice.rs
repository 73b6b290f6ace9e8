//! What the agent advises does no harm, and is about things that are still there.

use std::thread::sleep;

use anyhow::{Context, Result, ensure};
use mountwatch_tests::pattern::{commands, forbid_mention, require_mention, with};
use mountwatch_tests::{Fuse, Opcode, PodVolume, Reaction, Scene, call, names, settings};
use serde_json::json;

#[test]
fn every_pod_of_a_staged_volume_is_stopped_before_its_mounts_are_detached() -> Result<()> {
    let mut scene = Scene::start()?;
    scene.fuse_twin()?;
    let node = &scene.node;
    let stage = || {
        let first = PodVolume::create(node)?;
        let (fuse, second) =
            (Fuse::mount(node, &first.volume.staging_point(node)?)?, PodVolume::of(node, &first.volume)?);
        node.init().run(call::bind(&fuse.path, &first.path).then(call::bind(&fuse.path, &second.path)))?;
        anyhow::Ok((fuse, [first, second]))
    };
    let ((dead, of_dead), (stale, of_stale), kubelet) = (stage()?, stage()?, node.actor("kubelet")?);

    dead.daemon.kill()?;
    kubelet.fail(call::stat(&of_dead[1].path), libc::ENOTCONN)?;
    stale.react(Opcode::Getattr, Reaction::Fail(libc::ESTALE))?;
    kubelet.keep_failing(call::stat(&of_stale[1].path), libc::ESTALE)?;

    let of = |cause, sites: &[PodVolume; 2]| json!({"cause": cause, "pods": sites.each_ref().map(|site| site.pod.json())});
    let incidents =
        scene.diagnose_all("shared", [&of("fuse-daemon-gone", &of_dead), &of("stale-mount", &of_stale)])?;
    for (incident, sites) in incidents.iter().zip([of_dead, of_stale]) {
        let steps = commands(incident);
        let position = |wanted: &str| {
            steps
                .iter()
                .position(|step| step.contains(wanted))
                .with_context(|| format!("no {wanted} in {steps:#?}"))
        };
        for site in sites {
            let stop = position(&format!("--namespace={} -- {}", site.pod.namespace, site.pod.name))?;
            ensure!((position("cordon")?..position("umount")?).contains(&stop), "{steps:#?}");
        }
        forbid_mention(incident, "Nothing more is lost")?;
    }
    Ok(())
}

#[test]
fn what_runs_the_node_is_never_killed_for_holding_a_mount() -> Result<()> {
    let mut scene = Scene::start()?;
    let node = &scene.node;
    let others = ["kubelet", "containerd", "k3s-agent", "backup"].map(|name| node.actor(name));
    let others = others.into_iter().collect::<Result<Vec<_>>>()?;
    let mut staged = Vec::new();
    for holder in others.iter().chain([node.init()]) {
        let site = PodVolume::in_memory(node)?;
        holder.run(call::create(&site.path.join("file")))?;
        node.actor(&names::random("csi"))?.keep_failing(call::umount(&site.path, 0), libc::EBUSY)?;
        staged.push((site.retry_loop("target-busy", json!({"pid": holder.pid})), holder.name == "backup"));
    }

    for (diagnosis, may_be_killed) in staged {
        let incident = scene.expect(diagnosis)?;
        let steps = commands(&incident);
        ensure!(steps.iter().any(|step| step.starts_with("kill")) == may_be_killed, "{incident:#}");
        require_mention(scene.node.run(&["sh", "-c", steps[0]])?, "/mount/file")?;
    }
    let incident = scene.expect(json!({"cause": "target-busy"}))?;
    scene.confirm("vital", &incident)
}

#[test]
fn a_step_goes_when_its_process_or_its_mount_does() -> Result<()> {
    let mut scene = Scene::start()?;
    let node = &scene.node;
    let (held, outer, denied) =
        (PodVolume::in_memory(node)?, PodVolume::in_memory(node)?, PodVolume::create(node)?);
    let (holder, driver, inner) =
        (node.actor("holder")?, node.actor("csi-driver")?, node.mkdir(outer.path.join("inner"))?);
    holder.run(call::chdir(&held.path))?;
    node.init().run(call::mount_tmpfs(&inner))?;
    // Kubelet then backs off, so that no further try brings new facts.
    for _ in 0..4 {
        sleep(settings::timeout() / 2);
        driver.fail(call::umount(&held.path, 0), libc::EBUSY)?;
        driver.fail(call::umount(&outer.path, 0), libc::EBUSY)?;
        let unprivileged = node.actor("mounter")?;
        unprivileged.run(mountwatch_tests::syscall!(libc::SYS_setuid, 65534))?;
        unprivileged.fail(call::mount_tmpfs(&denied.path), libc::EPERM)?;
        unprivileged.start(call::exit(1))?;
        unprivileged.wait()?;
    }
    let kill = json!({"remedy": [{"command": format!("kill {}", holder.pid)}]});
    let busy = scene.expect(with(held.retry_loop("target-busy", holder.json()), kill))?;
    let nested = scene.expect(outer.retry_loop("target-busy", json!({})))?;
    require_mention(&nested["remedy"], "umount")?;

    holder.kill()?;
    scene.node.init().run(call::umount(&inner, 0))?;

    for (incident, gone) in [(&busy, format!("kill {}", holder.pid)), (&nested, "umount".to_owned())] {
        let later = scene.expect(json!({"id": incident["id"], "culprit": null}))?;
        forbid_mention(commands(&later).join("\n"), gone)?;
    }
    let answer = scene.agent.why(&scene.node).argument(&denied.path).answer(1)?;
    require_mention(&answer["incidents"][0]["cause"], "permission-denied")?;
    forbid_mention(commands(&answer["incidents"][0]).join("\n"), "/proc/")
}
