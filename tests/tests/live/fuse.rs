//! FUSE requests are followed in the kernel: what is in flight, how long answers take, and whose they are.

use std::time::Duration;

use anyhow::{Context, Result};
use mountwatch_tests::pattern::{elements, forbid_mention, require};
use mountwatch_tests::{Agent, Fuse, Hang, Node, Opcode, PodVolume, Reaction, call, settings, wait};
use serde_json::{Value, json};

/// What `why` says about the requests on a connection.
fn requests(node: &Node, agent: &Agent, fuse: &Fuse, exit_code: i32) -> Result<Value> {
    let answer = agent.why(node).answer(exit_code)?;
    let found = elements(&answer["fuse"]).iter().find(|entry| entry["connection"] == fuse.connection);
    found.cloned().with_context(|| format!("no connection {} in {answer:#}", fuse.connection))
}

#[test]
fn requests_are_counted_by_connection_and_opcode_without_an_event_each() -> Result<()> {
    const ROUND_TRIPS: u64 = 500;
    const DELAY: Duration = Duration::from_millis(100);
    let node = Node::start()?;
    let agent = Agent::run(&node)?;
    let ((site, busy), (_, idle)) = (PodVolume::on_fuse(&node)?, PodVolume::on_fuse(&node)?);
    let app = node.actor("app")?;

    app.run(call::statfs(&site.path).times(ROUND_TRIPS))?;
    busy.react(Opcode::Lookup, Reaction::delay(DELAY))?;
    app.run(call::open(&busy.file(), libc::O_PATH))?;
    busy.react(Opcode::Getattr, Reaction::Hang)?;
    app.run(call::stat(&site.path).on_threads(3))?;
    app.wait_threads_blocked_in(3, Fuse::WAIT)?;
    agent.expect_incident(json!({"victim_count": 3, "pods": [site.pod.json()]}))?;

    let report = requests(&node, &agent, &busy, 1)?;
    require(&report, json!({"in_flight": [{"opcode": "GETATTR", "count": 3}]}))?;
    assert_eq!(elements(&report["in_flight"]).len(), 1, "{report}");
    assert!(report["in_flight"][0]["oldest_ms"].as_f64() >= Some(settings::timeout_ms()), "{report}");
    let answered = busy.requests(Some(Opcode::Statfs))?;
    require(&report, json!({"latency": [{"opcode": "STATFS", "count": answered}]}))?;

    let lookups = elements(&report["latency"]).iter().find(|entry| entry["opcode"] == "LOOKUP");
    let lookups = lookups.context("no latencies of LOOKUP")?;
    let delay_us = DELAY.as_micros() as f64;
    assert!(lookups["sum_us"].as_f64() >= Some(delay_us), "{lookups}");
    let slow = elements(&lookups["buckets"])
        .iter()
        .filter(|bucket| bucket[0].as_f64().is_none_or(|us| us > delay_us));
    assert_eq!(
        slow.filter_map(|bucket| bucket[1].as_i64()).sum::<i64>(),
        busy.requests(Some(Opcode::Lookup))?
    );

    require(&requests(&node, &agent, &idle, 1)?, json!({"in_flight": []}))?;
    assert!(agent.stdout.count() < ROUND_TRIPS as usize / 10, "{}", agent.transcript());
    Ok(())
}

#[test]
fn a_request_whose_waiter_was_killed_leaves_no_ghost() -> Result<()> {
    let node = Node::start()?;
    let agent = Agent::run(&node)?;
    let hang = Hang::stopped(&node)?;
    let incident = agent.expect_incident(hang.diagnosis())?;
    require(
        &requests(&node, &agent, &hang.fuse, 1)?,
        json!({"in_flight": [{"opcode": "STATFS", "count": 1}]}),
    )?;

    // The daemon has not read the request, so the kernel drops it without ever ending it.
    hang.victim.kill()?;
    wait::until("the kernel forgets the request", || Ok(hang.fuse.waiting(&node)? == 0))?;
    hang.fuse.daemon.resume()?;
    assert_eq!(hang.fuse.requests(Some(Opcode::Statfs))?, 1, "only the request that checked the mount");

    node.actor("app")?.run(call::statfs(&hang.site.path))?;
    agent.expect_recovery(&incident)?;
    agent.skip_seen();
    agent.expect_quiet()?;
    require(&requests(&node, &agent, &hang.fuse, 0)?, json!({"in_flight": []}))
}

#[test]
fn waiting_for_a_file_lock_is_not_a_fault() -> Result<()> {
    let node = Node::start()?;
    let agent = Agent::run(&node)?;
    let (_, fuse) = PodVolume::on_fuse(&node)?;
    let (holder, waiter) = (node.actor("holder")?, node.actor("waiter")?);
    holder.run(call::lock(holder.run(call::open(&fuse.file(), libc::O_RDWR))?))?;
    fuse.react(Opcode::Setlkw, Reaction::Hang)?;

    waiter.hang(call::lock(waiter.run(call::open(&fuse.file(), libc::O_RDWR))?), Fuse::WAIT)?;

    agent.expect_quiet()?;
    assert_eq!((fuse.waiting(&node)?, fuse.requests(Some(Opcode::Setlkw))?), (1, 2));
    agent.expect_none(json!({"event": "incident"}))
}

#[test]
fn a_staged_volume_leads_to_every_pod_that_uses_it() -> Result<()> {
    let node = Node::start()?;
    let (agent, kubelet) = (Agent::run(&node)?, node.actor("kubelet")?);
    let first = PodVolume::create(&node)?;
    let (second, departed) = (PodVolume::of(&node, &first.volume)?, PodVolume::of(&node, &first.volume)?);
    let (stranger, _) = PodVolume::on_fuse(&node)?;
    let fuse = Fuse::mount(&node, &first.volume.staging_point(&node)?)?;
    kubelet.run(call::bind(&fuse.path, &first.path))?;
    kubelet.run(call::bind(&fuse.path.join("dir"), &second.path))?;
    kubelet.run(call::bind(&fuse.path, &departed.path).then(call::umount(&departed.path, 0)))?;
    // Kubelet makes a pod's directory just before the volume is mounted there, and removes it after the unmount.
    std::fs::remove_dir_all(node.outside(departed.path.with_file_name("")))?;
    let arriving = PodVolume::of(&node, &first.volume)?;

    fuse.daemon.stop()?;
    kubelet.hang(call::statfs(&fuse.path), Fuse::WAIT)?;

    let incident = agent.expect_incident(json!({
        "pods": [first.pod.json(), second.pod.json(), arriving.pod.json()],
        "volumes": [first.volume.json()],
        "culprit": fuse.daemon.json(),
        "blocked": ["kubelet"],
    }))?;
    forbid_mention(&incident, &stranger.pod.uid)?;
    forbid_mention(&incident["pods"], &departed.pod.uid)?;
    fuse.daemon.resume()?;
    agent.expect_recovery(&incident).map(drop)
}
