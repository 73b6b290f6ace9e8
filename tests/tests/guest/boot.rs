//! Tests that need a freshly booted guest to themselves: no other agent, and fuse not yet loaded.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mountwatch_tests::pattern::require;
use mountwatch_tests::{Agent, Hang, Launch, Node, PodVolume, call, names, syscall};
use serde_json::json;

use crate::guest_node;

const TRACEFS: &str = "/sys/kernel/tracing";

/// Whether an unrelated syscall runs the code of syscall tracepoints, as the kernel's function tracer sees it.
fn syscalls_are_taxed(node: &Node) -> Result<bool> {
    let caller = node.actor("caller")?;
    let instance = node.outside(node.mkdir(Path::new(TRACEFS).join("instances").join(names::random("tax")))?);
    fs::write(instance.join("set_ftrace_filter"), "syscall_trace_enter*")?;
    fs::write(instance.join("current_tracer"), "function")?;
    caller.run(syscall!(libc::SYS_getppid))?;
    fs::write(instance.join("tracing_on"), "0")?;
    let trace = fs::read_to_string(instance.join("trace"))?;
    fs::remove_dir(instance)?;
    Ok(trace.contains("syscall_trace_enter"))
}

#[test]
fn fentry_attaches_no_syscall_tracepoint() -> Result<()> {
    let node = guest_node()?;
    let agent = Agent::run(&node)?;
    agent.expect(json!({"event": "ready", "probes": {"calls": "fentry"}}))?;
    agent.expect_operation("mount", json!({"target": PodVolume::in_memory(&node)?.path}))?;
    node.init().run(call::mount("tracefs", Path::new(TRACEFS), "tracefs", 0, ""))?;

    assert!(!syscalls_are_taxed(&node)?);

    Launch::new(&node, &["run", "--calls", "tracepoint"]).start()?;
    assert!(syscalls_are_taxed(&node)?, "this check cannot see a tracepoint that is attached");
    Ok(())
}

#[test]
fn smoke_fuse_is_watched_from_the_moment_it_is_in_the_kernel() -> Result<()> {
    let node = guest_node()?;
    let release = node.read("/proc/sys/kernel/osrelease")?;
    let built_in =
        node.read(format!("/lib/modules/{}/modules.builtin", release.trim()))?.contains("/fuse.ko");
    let loaded = || Ok::<_, anyhow::Error>(node.read("/proc/filesystems")?.contains("fuse"));
    ensure!(loaded()? == built_in, "something has loaded fuse already");

    let agent = Agent::run(&node)?;
    let ready = agent.expect(json!({"event": "ready"}))?;
    assert_eq!(ready["probes"]["fuse"] == "waiting", !built_in, "{ready}");
    assert_eq!(loaded()?, built_in, "the agent loaded the module itself");
    node.run(&["modprobe", "fuse"])?;

    let attached = |event: &serde_json::Value| {
        event["probes"]["fuse"].as_str().is_some_and(|method| ["kprobe", "tracepoint"].contains(&method))
    };
    agent.expect_where(json!({"degraded": []}), attached).context("the FUSE probes did not attach")?;
    let hang = Hang::unanswered(&node)?;
    agent.expect_incident(hang.diagnosis())?;
    let requests =
        json!({"connection": hang.fuse.connection, "in_flight": [{"opcode": "STATFS", "count": 1}]});
    require(&agent.why(&node).answer(1)?, json!({"fuse": [requests]}))
}
