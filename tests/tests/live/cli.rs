//! Starting and stopping: what the agent says when it cannot run, how it is configured, and SIGTERM.

use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use mountwatch_tests::pattern::{require, require_mention};
use mountwatch_tests::{Hang, Launch, Node, PodVolume, call, settings};
use serde_json::json;

#[test]
fn what_prevents_a_start_is_explained_in_one_line() -> Result<()> {
    let node = Node::start()?;
    require_mention(Launch::new(&node, &["run", "--frobnicate"]).refusal()?, "--frobnicate")?;
    require_mention(Launch::new(&node, &["trace", "--min-duration", "soon"]).refusal()?, "soon")?;
    require_mention(Launch::new(&node, &["run", "--config", "/run/none.toml"]).refusal()?, "/run/none.toml")?;

    for command in ["run", "why"] {
        let powerless =
            Launch::new(&node, &[command]).through(&["setpriv", "--bounding-set=-all", "--inh-caps=-all"]);
        let reason = powerless.refusal()?;
        assert!(["root", "sudo", "CAP_"].iter().any(|advice| reason.contains(advice)), "{reason}");
    }

    node.init().run(call::mount_tmpfs(Path::new("/sys/kernel/btf")))?;
    require_mention(Launch::new(&node, &["run"]).refusal()?, "BTF")?;
    let check = Launch::new(&node, &["check"]).text().finish()?;
    assert_eq!(check.code, 2, "{check:?}");
    require_mention(check.stdout + &check.stderr, "BTF")
}

#[test]
fn check_names_each_attach_method_and_a_forced_one_is_taken_or_refused() -> Result<()> {
    let node = Node::start()?;
    PodVolume::on_fuse(&node)?;

    let report = Launch::new(&node, &["check"]).answer(0)?;

    require(
        &report,
        json!({"schema": 1, "degraded": [], "probes": {"sweep": "iterator", "helpers": "tracepoint"}}),
    )?;
    require_mention(&report["kernel"], node.read("/proc/sys/kernel/osrelease")?.trim())?;
    // Each of these is the first choice wherever it can attach.
    for (probe, method) in [("calls", "fentry"), ("fuse", "tracepoint")] {
        let forced = Launch::new(&node, &["run", &format!("--{probe}"), method]);
        if report["probes"][probe] == method {
            forced.start()?.expect(json!({"event": "ready", "probes": {probe: method}}))?;
        } else {
            require_mention(forced.refusal()?, format!("--{probe} auto"))?;
        }
    }
    Ok(())
}

#[test]
fn flags_beat_variables_which_beat_the_file_and_a_sense_turned_off_spares_the_rest() -> Result<()> {
    let node = Node::start()?;
    let config = node.directory("etc")?.join("mountwatch.toml");
    fs::write(node.outside(&config), "calls = \"off\"\nfuse = \"off\"\nsweep = \"off\"\n")?;

    let launch = Launch::new(&node, &["run", "--calls", "tracepoint", "--config"]).argument(&config);
    let agent = launch.env("MOUNTWATCH_CALLS", "off").env("MOUNTWATCH_SWEEP", "auto").start()?;

    let probes = json!({"calls": "tracepoint", "fuse": "off", "sweep": "iterator"});
    agent.expect(json!({"event": "ready", "schema": 1, "probes": probes}))?;
    let hang = Hang::stopped(&node)?;
    agent.expect_operation("mount", json!({"target": hang.site.path}))?;
    agent.expect_incident(hang.diagnosis())?;
    let text = agent.why(&node).text().finish()?.stdout;
    let says_off = |line: &str| line.to_lowercase().contains("fuse") && line.contains(" off");
    assert!(text.lines().any(says_off), "{text}");
    Ok(())
}

#[test]
fn sigterm_ends_the_agent_despite_a_hung_volume_and_a_silent_backend() -> Result<()> {
    let node = Node::start()?;
    let backend = TcpListener::bind("127.0.0.1:0")?;
    let endpoint = format!("http://{}", backend.local_addr()?);
    let agent = Launch::new(&node, &["run"]).env("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint).start()?;
    let incident = agent.expect_incident(Hang::unanswered(&node)?.diagnosis())?;
    let last = PodVolume::in_memory(&node)?;

    let signalled = Instant::now();
    agent.terminate()?;

    assert!(signalled.elapsed() < Duration::from_secs(5) * settings::slowdown());
    agent.expect_operation("mount", json!({"target": last.path}))?;
    agent
        .expect_incident(json!({"id": incident["id"], "state": "closed", "closed_reason": "agent-stopped"}))
        .map(drop)
}
