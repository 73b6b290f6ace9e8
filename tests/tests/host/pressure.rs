//! The agent falls behind, is stopped, stalls or is killed, and what it says stays true.

use std::collections::BTreeSet;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use mountwatch_tests::pattern::{forbid_mention, require};
use mountwatch_tests::{Agent, Fuse, Hang, Launch, Node, Opcode, PodVolume, Reaction, call, settings, wait};
use serde_json::json;

use crate::held::Held;
use crate::served::{Outputs, report_a_hang};

#[test]
fn a_storm_overflows_the_ring_and_calls_whose_ends_are_lost_do_not_stay_stuck() -> Result<()> {
    const STUCK: usize = 40;
    const STORM: u64 = 8000;
    let node = Node::start()?;
    let (agent, caller) = (Agent::run(&node)?, node.actor("stormer")?);
    let (site, fuse) = PodVolume::on_fuse(&node)?;
    fuse.daemon.stop()?;
    caller.run(call::umount(&site.path.join("dir"), 0).on_threads(STUCK))?;
    let stuck = agent.expect_incident(json!({"victim_count": STUCK, "pods": [site.pod.json()]}))?;
    let missing = node.directory("storm")?.join("missing");

    agent.stop()?;
    // The short records fill the room that the long ones leave.
    caller.run(call::umount(&missing.join(vec!["m".repeat(200); 10].join("/")), 0).times(STORM / 2))?;
    caller.run(call::umount(&missing, 0).times(STORM / 2))?;
    fuse.daemon.resume()?;
    wait::until("the stuck calls return", || Ok(caller.status("Threads")? == "1"))?;
    agent.resume()?;

    agent.expect_recovery(&stuck)?;
    report_a_hang(&node, &agent)?;
    let answer = agent.why(&node).answer(1)?;
    forbid_mention(&answer["incidents"], &site.pod.uid)?;
    agent.terminate()?;
    let seen = agent.events(json!({"event": "operation", "pid": caller.pid}))?;
    let ends = seen.iter().filter(|call| call["errno"] == "EINVAL").count();
    assert!(ends < STUCK, "no end was lost");
    let losses = agent.events(json!({"event": "lost", "what": "operations"}))?;
    let lost: u64 = losses.iter().filter_map(|loss| loss["count"].as_u64()).sum();
    assert_eq!(seen.len() as u64 + lost, STORM + STUCK as u64, "{lost} are lost");
    Ok(())
}

#[test]
fn being_stopped_causes_no_false_incident_and_no_false_recovery() -> Result<()> {
    let (node, outputs) = (Node::start()?, Outputs::new()?);
    let agent = outputs.launch(&node).start()?;
    let (lasting, incident) = report_a_hang(&node, &agent)?;
    // Whenever the agent stops, a healthy request and a healthy unmount are under way.
    let ((slow, fuse), brief) = (PodVolume::on_fuse(&node)?, PodVolume::create(&node)?);
    fuse.react(Opcode::Statfs, Reaction::delay(settings::timeout() / 10))?;
    node.actor("reader")?.start(call::statfs(&slow.path).times(u64::MAX))?;
    let cycle = call::mount_tmpfs(&brief.path).then(call::umount(&brief.path, 0));
    node.actor("mounter")?.start(cycle.every(Duration::from_millis(10)))?;

    for _ in 0..3 {
        thread::sleep(settings::timeout() / 2);
        agent.stop()?;
        thread::sleep(settings::timeout() * 3 / 2);
        agent.resume()?;
    }
    agent.stop()?;
    let (passing, new) = (Hang::stopped(&node)?, Hang::unanswered(&node)?);
    thread::sleep(settings::timeout() * 2);
    passing.release()?;
    agent.resume()?;

    let missed = agent.expect_incident(new.diagnosis())?;
    assert!(missed["age_ms"].as_f64() >= Some(2.0 * settings::timeout_ms()), "{missed:#}");
    outputs.page("/healthz")?;
    require(&agent.why(&node).answer(1)?, json!({"source": "agent", "incidents": [{"id": incident["id"]}]}))?;
    for event in agent.events(json!({"event": "incident"}))? {
        let is_staged = [&incident["id"], &missed["id"]].contains(&&event["id"]);
        assert!(is_staged && event["state"] != "closed", "{event:#}");
    }
    lasting.release()?;
    agent.expect_recovery(&incident).map(drop)
}

#[test]
fn healthz_fails_while_detection_stalls() -> Result<()> {
    let (node, outputs) = (Node::start()?, Outputs::new()?);
    let agent = outputs.launch(&node).start()?;
    outputs.await_page("/readyz")?;

    let held = Held::thread(&agent, "detect")?;
    outputs.page("/healthz").context("a moment's delay is no stall")?;
    let failure = wait::slowly("/healthz fails", || Ok(outputs.page("/healthz").err()))?.to_string();
    assert!(failure.contains("503") && failure.contains("the detect thread has stalled"), "{failure}");
    assert!(outputs.page("/readyz").is_err());

    drop(held);
    outputs.await_page("/healthz")?;
    report_a_hang(&node, &agent).map(drop)
}

/// Each kind of BPF object: its field in `fdinfo`, and its `BPF_*_GET_NEXT_ID` command.
const OBJECTS: [(&str, i32); 3] = [("prog_id:", 11), ("map_id:", 12), ("link_id:", 31)];

fn objects_of(agent: &Agent) -> Result<BTreeSet<(i32, u32)>> {
    let files = fs::read_dir(agent.proc("fdinfo"))?.flatten();
    let text: String = files.flat_map(|file| fs::read_to_string(file.path())).collect();
    let object = |line: &str| {
        let id = |field| line.strip_prefix(field)?.trim().parse().ok();
        OBJECTS.into_iter().find_map(|(field, command)| Some((command, id(field)?)))
    };
    Ok(text.lines().filter_map(object).collect())
}

fn exists(&(command, id): &(i32, u32)) -> bool {
    let mut start_and_next = [id - 1, 0];
    // SAFETY: the kernel reads and writes only the eight bytes that it is told of.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, start_and_next.as_mut_ptr(), 8) };
    result == 0 && start_and_next[1] == id
}

#[test]
fn a_kill_leaves_nothing_in_the_kernel() -> Result<()> {
    let node = Node::start()?;
    let hang = Hang::stopped(&node)?;
    let mounts = node.read("/proc/1/mountinfo")?;
    for method in ["auto", "tracepoint"] {
        let agent = Launch::new(&node, &["run", "--calls", method]).start()?;
        agent.expect_incident(hang.diagnosis())?;
        let objects = objects_of(&agent)?;
        let has_kind = |(_, kind): &(_, i32)| objects.iter().any(|(command, _)| command == kind);
        assert!(OBJECTS.iter().all(has_kind) && objects.iter().all(exists), "{objects:?}");

        agent.kill()?;

        wait::until("its programs, maps and links are gone", || Ok(!objects.iter().any(exists)))?;
        assert_eq!(node.read("/proc/1/mountinfo")?, mounts);
        hang.victim.wait_blocked_in(Fuse::WAIT)?;
    }
    Ok(())
}
