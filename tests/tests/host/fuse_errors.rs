//! Error replies are counted, and only those that mean a broken volume are an incident.

use std::fs;
use std::thread::sleep;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use mountwatch_tests::action::Argument;
use mountwatch_tests::pattern::{elements, require, require_mention, with};
use mountwatch_tests::{
    Action, Actor, Agent, Fuse, Launch, Node, Opcode, PodVolume, Reaction, Scene, call, settings, syscall,
    wait,
};
use serde_json::json;

use crate::served::Outputs;

/// Returns a call of `app` that sends this opcode.
fn request(app: &Actor, fuse: &Fuse, opcode: Opcode) -> Result<Action> {
    let (path, open) = (fuse.file(), call::open(&fuse.file(), libc::O_WRONLY));
    Ok(match opcode {
        Opcode::Write => call::write(app.run(open)?, 4096),
        Opcode::Fsync => call::fsync(app.run(open)?),
        Opcode::Mkdir => call::mkdir(&fuse.path.join("new")),
        Opcode::Getxattr => syscall!(libc::SYS_getxattr, &path, "user.label", Argument::Buffer(64), 64),
        _ => open,
    })
}

/// Stages a volume that answers this opcode with `errno`, and returns a call that has just failed on it.
fn failing(node: &Node, opcode: Opcode, errno: i32) -> Result<(PodVolume, Fuse, Actor, Action)> {
    let ((site, fuse), app) = (PodVolume::on_fuse(node)?, node.actor("app")?);
    let action = request(&app, &fuse, opcode)?;
    fuse.react(opcode, Reaction::Fail(errno))?;
    app.fail(action.clone(), errno)?;
    Ok((site, fuse, app, action))
}

fn fail_every(opcode: Opcode, name: &str) -> Result<()> {
    let mut scene = Scene::start()?;
    let (twin, healthy) = PodVolume::on_fuse(&scene.node)?;
    scene.busy_twin(&twin.pod, |worker| request(worker, &healthy, opcode))?;

    let (site, fuse, app, action) = failing(&scene.node, opcode, libc::EIO)?;
    app.keep_failing(action, libc::EIO)?;
    let (kubelet, check) =
        (scene.node.actor("kubelet")?, call::stat(&site.path).then(call::statfs(&site.path)));
    kubelet.run(check.clone())?;
    kubelet.start(check.every(settings::retry_pause()))?;

    let culprit = with(fuse.daemon.json(), json!({"server": null}));
    let diagnosis = json!({"cause": "volume-failing", "culprit": culprit, "pods": [site.pod.json()]});
    let incident = scene.diagnose(&name.to_lowercase(), diagnosis)?;
    let summary = incident["summary"].to_string();
    require_mention(&summary, name)?;
    require_mention(&summary, "EIO")?;
    require_mention(&summary, "a second").or_else(|_| require_mention(&summary, "a minute"))?;
    // The root's answers must not pass for a recovery.
    sleep(settings::timeout() * 2);
    scene.agent.expect_none(json!({"id": incident["id"], "state": "closed"}))?;

    fuse.react(opcode, Reaction::Serve)?;
    app.finish()?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn every_open_fails_while_the_root_works() -> Result<()> {
    fail_every(Opcode::Open, "OPEN")
}

#[test]
fn every_write_fails_while_the_root_works() -> Result<()> {
    fail_every(Opcode::Write, "WRITE")
}

#[test]
fn every_fsync_fails_while_the_root_works() -> Result<()> {
    fail_every(Opcode::Fsync, "FSYNC")
}

#[test]
fn everyday_errors_a_burst_and_one_bad_file_are_no_incident() -> Result<()> {
    let node = Node::start()?;
    let agent = Agent::run(&node)?;
    for (opcode, errno) in [
        (Opcode::Lookup, libc::ENOENT),
        (Opcode::Getxattr, libc::ENODATA),
        (Opcode::Mkdir, libc::EEXIST),
        // For most other opcodes, the kernel stops asking after the first ENOSYS.
        (Opcode::Mkdir, libc::ENOSYS),
        (Opcode::Open, libc::EACCES),
    ] {
        let (_, _, app, action) = failing(&node, opcode, errno)?;
        app.keep_failing(action, errno)?;
    }
    // No success follows the burst, nor the two failures that are far apart.
    let (_, _, hasty, burst) = failing(&node, Opcode::Write, libc::EIO)?;
    assert_eq!(hasty.run(burst.times(50))?, 0);
    let (_, _, patient, rare) = failing(&node, Opcode::Fsync, libc::EIO)?;

    let (_, fuse, app, write_bad) = failing(&node, Opcode::Write, libc::EIO)?;
    fs::write(node.outside(fuse.backing.join("good")), "")?;
    let good = app.run(call::open(&fuse.path.join("good"), libc::O_WRONLY))?;
    let started = Instant::now();
    while started.elapsed() < settings::quiet_period() {
        fuse.react(Opcode::Write, Reaction::Fail(libc::EIO))?;
        assert_eq!(app.run(write_bad.clone().times(3))?, 0);
        fuse.react(Opcode::Write, Reaction::Serve)?;
        app.run(call::write(good, 4096))?;
        sleep(settings::retry_pause());
    }
    patient.fail(rare, libc::EIO)?;

    agent.expect_quiet()?;
    agent.why(&node).saving_snapshot("healthy--everyday-errors")?.answer(0).map(drop)
}

#[test]
fn closing_a_file_that_was_only_read_does_not_hide_failing_uploads() -> Result<()> {
    let node = Node::start()?;
    let (agent, (site, fuse), app) = (Agent::run(&node)?, PodVolume::on_fuse(&node)?, node.actor("app")?);
    fs::write(node.outside(fuse.backing.join("good")), "")?;
    let upload = || {
        let file = app.run(call::open(&fuse.file(), libc::O_WRONLY))?;
        app.run(call::write(file, 4096)).map(|_| call::close(file))
    };

    let failing = json!({"event": "incident", "cause": "volume-failing", "pods": [site.pod.json()]});
    wait::until("the uploads are an incident", || {
        fuse.react(Opcode::Flush, Reaction::Fail(libc::EIO))?;
        app.fail(upload()?, libc::EIO)?;
        fuse.react(Opcode::Flush, Reaction::Serve)?;
        app.run(call::close(app.run(call::open(&fuse.path.join("good"), libc::O_RDONLY))?))?;
        Ok(!agent.events(failing.clone())?.is_empty())
    })?;

    app.run(upload()?)?;
    agent.expect_recovery(&agent.expect(failing)?).map(drop)
}

#[test]
fn one_error_after_an_outage_has_ended_is_no_incident() -> Result<()> {
    let node = Node::start()?;
    let agent = Agent::run(&node)?;
    let (_, fuse, app, mkdir) = failing(&node, Opcode::Mkdir, libc::EIO)?;
    let write = request(&app, &fuse, Opcode::Write)?;
    fuse.react(Opcode::Write, Reaction::Fail(libc::EIO))?;
    (0..3)
        .try_for_each(|_| [&mkdir, &write].iter().try_for_each(|&call| app.fail(call.clone(), libc::EIO)))?;
    fuse.react(Opcode::Write, Reaction::Serve)?;
    app.run(write)?;
    sleep(settings::timeout() * 3);

    app.fail(mkdir, libc::EIO)?;

    agent.expect_quiet()
}

#[test]
fn errors_are_counted_in_why_top_and_the_metrics() -> Result<()> {
    let (node, outputs) = (Node::start()?, Outputs::new()?);
    let agent = outputs.launch(&node).start()?;
    let (site, fuse, app, write) = failing(&node, Opcode::Write, libc::EIO)?;
    assert_eq!(app.run(write.clone().times(6))?, 0);
    fuse.react(Opcode::Write, Reaction::Serve)?;
    app.run(write)?;
    assert_eq!(app.run(call::stat(&site.path.join("none")).times(4))?, 0);
    let (_, clean) = PodVolume::on_fuse(&node)?;

    let volume = format!(r#"k8s_volume_name="{}""#, site.volume.name);
    let counts = [("WRITE", "EIO", 7), ("LOOKUP", "ENOENT", 4)];
    for (opcode, errno, count) in counts {
        let (opcode, errno) = (format!(r#"opcode="{opcode}""#), format!(r#"errno="{errno}""#));
        let series = ["mountwatch_fuse_errors_total{", &volume, &opcode, &errno];
        wait::until(&format!("{series:?} is {count}"), || Ok(outputs.metric(&series)? == f64::from(count)))
            .with_context(|| outputs.page("/metrics").unwrap_or_default())?;
    }
    let errors =
        counts.map(|(opcode, errno, count)| json!({"opcode": opcode, "errno": errno, "count": count}));
    for (command, list) in [("why", "fuse"), ("top", "connections")] {
        let answer = Launch::new(&node, &[command]).state_dir(&agent.state_dir).answer(0)?;
        require(&answer[list], json!([{"connection": fuse.connection, "errors": errors}]))?;
        let mut others = elements(&answer[list]).iter().filter(|each| each["connection"] == clean.connection);
        ensure!(others.all(|each| each["errors"] == json!([])), "a clean volume has errors: {answer:#}");
    }
    Ok(())
}
