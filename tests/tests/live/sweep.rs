//! The sweep finds every waiting thread, however it came to wait, and touches no volume in doing so.

use std::collections::BTreeSet;
use std::thread::sleep;

use anyhow::Result;
use mountwatch_tests::action::Argument;
use mountwatch_tests::pattern::{elements, require};
use mountwatch_tests::{
    Action, Actor, Agent, Driver, Fuse, Hang, Launch, Node, Opcode, PodVolume, Reaction, Signal, call,
    settings, syscall, wait,
};
use serde_json::{Value, json};

/// Gets a victim ready, and gives the action on which it will hang.
type Approach = fn(&Actor, &Fuse) -> Result<Action>;

fn open_file(victim: &Actor, fuse: &Fuse) -> Result<i64> {
    victim.run(call::open(&fuse.file(), libc::O_RDWR))
}

fn incident_ids(agent: &Agent) -> Result<BTreeSet<String>> {
    Ok(agent
        .events(json!({"event": "incident"}))?
        .iter()
        .map(|incident| incident["id"].to_string())
        .collect())
}

#[test]
fn a_wait_is_found_in_any_syscall_or_none() -> Result<()> {
    let approaches: [(Value, Approach); 8] = [
        (json!("newfstatat"), |_, fuse| Ok(call::stat(&fuse.path))),
        (json!("openat"), |_, fuse| Ok(call::open(&fuse.file(), libc::O_RDONLY))),
        (json!("readlinkat"), |_, fuse| {
            Ok(syscall!(libc::SYS_readlinkat, libc::AT_FDCWD, &fuse.file(), Argument::Buffer(64), 64))
        }),
        (json!("read"), |victim, fuse| Ok(call::read(open_file(victim, fuse)?, 1))),
        (json!("close"), |victim, fuse| Ok(call::close(open_file(victim, fuse)?))),
        (json!("getdents64"), |victim, fuse| {
            Ok(call::list(victim.run(call::open(&fuse.path, libc::O_RDONLY))?, Argument::Buffer(4096)))
        }),
        (json!("exit_group"), |victim, fuse| open_file(victim, fuse).map(|_| call::exit(0))),
        (Value::Null, |victim, fuse| {
            Ok(Action::Touch(victim.run(call::map_page(libc::MAP_PRIVATE, open_file(victim, fuse)?))?))
        }),
    ];
    let node = Node::start()?;
    let agent = Agent::run(&node)?;
    let mut diagnoses = Vec::new();

    for (syscall, approach) in approaches {
        let ((site, fuse), victim) = (PodVolume::on_fuse(&node)?, node.actor("victim")?);
        let action = approach(&victim, &fuse)?;
        fuse.daemon.stop()?;
        victim.hang(action, Fuse::WAIT)?;
        let victims = json!([{"pid": victim.pid, "syscall": syscall}]);
        diagnoses.push(json!({"culprit": fuse.daemon.json(), "pods": [site.pod.json()], "victims": victims}));
    }
    // A waiter whose request has been read turns uninterruptible when it is killed.
    let unkillable = Hang::unanswered(&node)?;
    unkillable.victim.signal(Signal::KILL)?;
    node.wait_for_proc(unkillable.victim.pid, "status", "State:\tD")?;
    diagnoses.push(unkillable.diagnosis());

    for diagnosis in &diagnoses {
        let incident = agent.expect_incident(diagnosis.clone())?;
        assert_eq!(elements(&incident["pods"]).len(), 1, "{incident:#}");
    }
    assert_eq!(incident_ids(&agent)?.len(), diagnoses.len(), "{}", agent.transcript());
    Ok(())
}

#[test]
fn waiters_queued_behind_another_join_its_incident() -> Result<()> {
    let node = Node::start()?;
    let agent = Agent::run(&node)?;
    let (site, fuse) = PodVolume::on_fuse(&node)?;
    let [first, same_name, other_name, creator] =
        [node.actor("first")?, node.actor("same-name")?, node.actor("other-name")?, node.actor("creator")?];

    fuse.daemon.stop()?;
    first.hang(call::stat(&fuse.file()), Fuse::WAIT)?;
    same_name.hang(call::stat(&fuse.file()), "d_alloc_parallel")?;
    other_name.hang(call::stat(&site.path.join("dir")), "fuse_lock_inode")?;
    creator.hang(call::mkdir(&site.path.join("new")), "filename_create")?;

    let victims = [&first, &same_name, &other_name, &creator].map(Actor::json);
    agent.expect_incident(json!({"cause": "fuse-daemon-stopped", "victim_count": 4, "victims": victims}))?;
    assert_eq!(incident_ids(&agent)?.len(), 1, "{}", agent.transcript());
    Ok(())
}

#[test]
fn faults_older_than_the_agent_are_found_with_their_daemons() -> Result<()> {
    let node = Node::start()?;
    let stopped = Hang::stopped(&node)?;
    let (site, app) = (PodVolume::create(&node)?, node.actor("app")?);
    let mut fuse = Fuse::mount_unserved(&node, node.actor("csi-driver")?, &site.path)?;
    fuse.pass_to(node.actor("sidecar")?)?;
    fuse.serve()?;
    fuse.react(Opcode::Getattr, Reaction::Hang)?;
    app.hang(call::stat(&site.path), Fuse::WAIT)?;
    let (dead_site, dead) = PodVolume::on_fuse(&node)?;
    dead.daemon.kill()?;
    sleep(settings::timeout() * 2);

    let agent = Agent::run(&node)?;

    let incident = agent.expect_incident(stopped.diagnosis())?;
    require(&incident, json!({"age_is_lower_bound": true}))?;
    assert!(incident["age_ms"].as_f64() >= Some(settings::timeout_ms() * 1.9), "{incident:#}");
    let culprit = fuse.daemon.json();
    agent.expect_incident(
        json!({"cause": "fuse-daemon-unresponsive", "culprit": culprit, "pods": [site.pod.json()]}),
    )?;
    agent.expect_incident(
        json!({"cause": "fuse-daemon-gone", "culprit": null, "pods": [dead_site.pod.json()]}),
    )?;
    stopped.release()?;
    agent.expect_recovery(&incident).map(drop)
}

#[test]
fn thousands_of_blocked_threads_are_one_bounded_incident() -> Result<()> {
    let threads = if settings::slowdown() > 1 { 400 } else { 10_000 };
    let node = Node::start()?;
    let (agent, driver) = (Agent::run(&node)?, Driver::start(&node)?);
    let hang = Hang::stopped(&node)?;
    agent.expect_incident(hang.diagnosis())?;
    let resident_before = agent.resident_kib()?;

    driver.run(call::statfs(&hang.site.path).on_threads(threads))?;
    wait::until("every thread waits", || Ok(hang.fuse.waiting(&node)? == threads + 1))?;

    let incident = agent.expect_incident(json!({"victim_count": threads + 1, "blocked": ["driver"]}))?;
    require(&incident, hang.diagnosis())?;
    require(&incident, json!({"victims": [{"pid": driver.pid}]}))?;
    assert!(incident.to_string().len() < 64 << 10, "{incident:#}");
    require(&agent.why(&node).answer(1)?, json!({"incidents": [{"victim_count": threads + 1}]}))?;
    assert_eq!(incident_ids(&agent)?.len(), 1, "{}", agent.transcript());
    let growth = agent.resident_kib()?.saturating_sub(resident_before);
    assert!(growth < 32 << 10, "the agent grew by {growth} KiB");
    agent.expect_incident(Hang::unanswered(&node)?.diagnosis())?;
    hang.release()?;
    agent.expect_recovery(&incident).map(drop)
}

#[test]
fn the_agent_sends_no_request_to_any_volume_and_works_with_all_of_them_hung() -> Result<()> {
    let node = Node::start()?;
    let (site, published) = PodVolume::on_fuse(&node)?;
    let staged = Fuse::mount(&node, &site.volume.staging_point(&node)?)?;
    // Here even `vol_data.json` is on FUSE, and so is a victim's working directory.
    let covered = PodVolume::create(&node)?;
    let cover = Fuse::mount(&node, &covered.pod.directory(&node, "volumes")?)?;
    let (app, hangs) = (node.actor("app")?, [Hang::unanswered(&node)?, Hang::stopped(&node)?]);
    app.run(call::chdir(&published.path))?;
    let untouched = [&published, &staged, &cover];
    let requests = || untouched.iter().map(|fuse| fuse.requests(None)).collect::<Result<Vec<_>>>();
    let (before, unanswered_before) = (requests()?, hangs[0].fuse.requests(None)?);
    untouched.iter().try_for_each(|fuse| fuse.daemon.stop())?;

    let agent = Agent::run(&node)?;
    let callers = [&published.path, &staged.path, &covered.path].map(|path| -> Result<Actor> {
        let caller = node.actor("csi-driver")?;
        caller.hang(call::umount(&path.join("dir"), 0), Fuse::WAIT)?;
        Ok(caller)
    });
    let callers = callers.into_iter().collect::<Result<Vec<_>>>()?;

    for fuse in untouched.into_iter().chain(hangs.iter().map(|hang| &hang.fuse)) {
        agent.expect_incident(json!({"culprit": fuse.daemon.json()}))?;
    }
    for why in [agent.why(&node), Launch::new(&node, &["why"])] {
        require(
            &why.argument(published.file()).answer(1)?,
            json!({"incidents": [{"culprit": published.daemon.json()}]}),
        )?;
    }
    let later = PodVolume::in_memory(&node)?;
    agent.expect_operation("mount", json!({"pod": later.pod.json(), "volume": later.volume.json()}))?;
    for fuse in untouched.into_iter().chain([&hangs[1].fuse]) {
        assert_eq!(fuse.waiting(&node)?, 1, "a request besides the staged one waits on {:?}", fuse.path);
    }
    agent.terminate()?;

    // Killing a waiter withdraws its unread request, so anything that the daemons now find is the agent's.
    callers.iter().try_for_each(|caller| caller.kill())?;
    untouched.iter().try_for_each(|fuse| fuse.daemon.resume())?;
    assert_eq!((requests()?, hangs[0].fuse.requests(None)?), (before, unanswered_before));
    Ok(())
}
