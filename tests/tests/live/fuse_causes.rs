//! Each way in which a FUSE daemon fails is told from the others, and pinned on the right process.

use anyhow::Result;
use mountwatch_tests::pattern::{require, require_mention, with};
use mountwatch_tests::{
    Fuse, Hang, Opcode, PodVolume, Reaction, Scene, Signal, call, names, settings, syscall,
};
use serde_json::json;

fn scene_with_twin() -> Result<Scene> {
    let mut scene = Scene::start()?;
    scene.fuse_twin()?;
    Ok(scene)
}

#[test]
fn a_daemon_stopped_by_a_signal_or_a_debugger() -> Result<()> {
    let mut scene = Scene::beside(Hang::unanswered)?;
    scene.fuse_twin()?;
    let (node, debugger) = (&scene.node, scene.node.actor("gdb")?);
    let signalled = Hang::stopped(node)?;
    let debugged = Hang::stage(node, "fuse-daemon-stopped", |fuse| {
        for thread in node.ids_in(&format!("/proc/{}/task", fuse.daemon.pid))? {
            for request in [libc::PTRACE_SEIZE, libc::PTRACE_INTERRUPT] {
                debugger.run(syscall!(libc::SYS_ptrace, request, thread, 0, 0))?;
            }
        }
        fuse.daemon.wait_threads_blocked_in(2, "ptrace_stop")
    })?;

    require_mention(&scene.expect(debugged.diagnosis())?["evidence"], debugger.pid)?;
    let evidence = json!({"evidence": [{"kind": "process-state"}], "progressing": false});
    let incident = scene.diagnose("signal", with(signalled.diagnosis(), evidence))?;

    let cure = format!("kill -CONT {}", signalled.fuse.daemon.pid);
    require(&incident, json!({"remedy": [{"command": cure, "where": incident["node"]}]}))?;
    scene.node.run(&["sh", "-c", &cure])?;
    signalled.victim.finish()?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn an_unresponsive_daemon_is_the_one_that_serves_and_not_the_one_that_mounted() -> Result<()> {
    let mut scene = Scene::start()?;
    scene.fuse_twin()?.react(Opcode::Statfs, Reaction::delay(settings::retry_pause()))?;
    let (node, site) = (&scene.node, PodVolume::create(&scene.node)?);
    let mut fuse = Fuse::mount_unserved(node, node.actor("csi-driver")?, &site.path)?;
    fuse.pass_to(node.actor(&names::random("sidecar"))?)?;
    fuse.serve()?;
    fuse.share_with(&node.actor("bystander")?)?;
    let app = node.actor("app")?;

    fuse.react(Opcode::Getattr, Reaction::Hang)?;
    app.hang(call::stat(&site.path), Fuse::WAIT)?;

    let incident = scene.diagnose(
        "sidecar",
        json!({
            "cause": "fuse-daemon-unresponsive",
            "severity": "critical",
            "culprit": fuse.daemon.json(),
            "pods": [site.pod.json()],
            "victims": [app.json()],
            "evidence": [{"kind": "fuse-requests"}, {"kind": "daemon-stack"}],
        }),
    )?;
    require_mention(&incident["evidence"], "GETATTR")?;
    require_mention(&incident["remedy"], format!("/sys/fs/fuse/connections/{}/abort", fuse.connection))
}

#[test]
fn a_daemon_that_dies_is_an_incident_with_nobody_waiting() -> Result<()> {
    let mut scene = scene_with_twin()?;
    let (killed_site, killed) = PodVolume::on_fuse(&scene.node)?;
    let (failed_site, failed) = PodVolume::on_fuse(&scene.node)?;
    let gone = |site: &PodVolume, fuse: &Fuse| {
        json!({
            "cause": "fuse-daemon-gone",
            "severity": "warning",
            "culprit": fuse.daemon.json(),
            "pods": [site.pod.json()],
            "victim_count": 0,
            "evidence": [{"kind": "process-exit"}],
        })
    };

    killed.daemon.kill()?;
    failed.daemon.start(call::exit(113))?;
    assert_eq!(failed.daemon.wait()?.code, 113);

    require_mention(&scene.expect(gone(&failed_site, &failed))?["evidence"], 113)?;
    let incident = scene.diagnose("killed", gone(&killed_site, &killed))?;
    require_mention(&incident["evidence"], "SIGKILL")?;
    let kubelet = scene.node.actor("kubelet")?;
    kubelet.fail(call::stat(&killed_site.path), libc::ENOTCONN)?;
    kubelet.run(call::umount(&killed_site.path, 0))?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn a_dead_daemon_is_blamed_though_another_process_keeps_its_descriptor() -> Result<()> {
    let mut scene = scene_with_twin()?;
    let keeper = scene.node.actor("csi-driver")?;

    let hang = Hang::stage(&scene.node, "fuse-daemon-gone", |fuse| {
        fuse.share_with(&keeper)?;
        fuse.daemon.signal(Signal::KILL)?;
        scene.node.wait_for_proc(fuse.daemon.pid, "status", "Threads:\t1\n")
    })?;

    let incident = scene.diagnose("zombie", hang.diagnosis())?;
    require_mention(hang.fuse.daemon.status("State")?, "zombie")?;
    require_mention(&incident["evidence"], "zombie")?;
    require_mention(&incident, &keeper.name)
}

#[test]
fn a_daemon_that_waits_on_its_own_mount_is_deadlocked() -> Result<()> {
    let mut scene = scene_with_twin()?;
    let (site, notifier) = PodVolume::on_fuse(&scene.node)?;
    let app = scene.node.actor("app")?;

    let recursive = Hang::stage(&scene.node, "fuse-deadlock", |fuse| {
        fuse.react(Opcode::Statfs, Reaction::After(Box::new(call::stat(&fuse.path))))
    })?;
    recursive.fuse.daemon.wait_blocked_in(Fuse::WAIT)?;
    // The lookup holds the directory's lock, which the daemon's notification needs.
    notifier.react(Opcode::Lookup, Reaction::After(Box::new(notifier.invalidation())))?;
    app.hang(call::stat(&notifier.file()), Fuse::WAIT)?;
    notifier.daemon.wait_blocked_in("fuse_reverse_inval_entry")?;

    scene.expect(
        json!({"cause": "fuse-deadlock", "culprit": notifier.daemon.json(), "pods": [site.pod.json()]}),
    )?;
    let incident = scene.diagnose("recursive", recursive.diagnosis())?;
    require_mention(&incident["remedy"], format!("{}/abort", recursive.fuse.connection))
}

#[test]
fn an_unanswered_init_matters_once_someone_waits() -> Result<()> {
    let mut scene = Scene::start()?;
    let (site, twin) = (PodVolume::create(&scene.node)?, PodVolume::create(&scene.node)?);
    scene.twin(&twin.pod);
    let node = &scene.node;
    Fuse::mount_unserved(node, node.actor("other-holder")?, &twin.path)?;
    let fuse = Fuse::mount_unserved(node, node.actor(&names::random("holder"))?, &site.path)?;
    let app = node.actor("app")?;

    app.hang(call::stat(&site.path), "fuse_get")?;

    let incident = scene.diagnose(
        "unread",
        json!({
            "cause": "fuse-never-initialized",
            "severity": "critical",
            "culprit": fuse.daemon.json(),
            "pods": [site.pod.json()],
            "victims": [app.json()],
        }),
    )?;
    fuse.serve()?;
    app.finish()?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn a_mount_that_fails_every_request_at_once_is_stale() -> Result<()> {
    let mut scene = Scene::start()?;
    // Errors about single files are a healthy filesystem's daily business.
    let twin = scene.fuse_twin()?;
    twin.react(Opcode::Open, Reaction::Fail(libc::EACCES))?;
    let mistakes =
        call::open(&twin.file(), libc::O_RDONLY).times(1).then(call::stat(&twin.path.join("none")));
    scene.node.actor("app")?.start(mistakes.every(settings::retry_pause()))?;
    let ((site, fuse), kubelet) = (PodVolume::on_fuse(&scene.node)?, scene.node.actor("kubelet")?);

    for opcode in [Opcode::Getattr, Opcode::Statfs, Opcode::Lookup] {
        fuse.react(opcode, Reaction::Fail(libc::ESTALE))?;
    }
    kubelet.fail(call::stat(&site.path), libc::ESTALE)?;
    kubelet.start(call::stat(&site.path).every(settings::retry_pause()))?;

    let stale = json!({"cause": "stale-mount", "culprit": fuse.daemon.json(), "pods": [site.pod.json()]});
    let incident = scene.diagnose("fuse", with(stale, json!({"severity": "warning"})))?;
    require_mention(&incident["evidence"], "ESTALE")?;
    fuse.react(Opcode::Getattr, Reaction::Serve)?;
    scene.agent.expect_recovery(&incident).map(drop)
}
