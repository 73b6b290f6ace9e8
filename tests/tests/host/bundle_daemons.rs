//! A bundle tells a driver's maintainer which daemon failed, how it was started and where its log is.

use std::fs;

use anyhow::Result;
use mountwatch_tests::pattern::{forbid_mention, require, require_mention};
use mountwatch_tests::{Action, Agent, Fuse, Launch, Node, PodVolume, call, names, wait};
use serde_json::{Value, json};

const URL: &str = "http://127.0.0.1:8080";

/// Mounts with a real rclone, in a network namespace with no way out.
fn mount(node: &Node, program: &str, options: &[&str]) -> Result<(PodVolume, i64)> {
    let (site, host) = (PodVolume::create(node)?, node.actor("host")?);
    host.run(call::unshare(libc::CLONE_NEWNET).then(Action::run(&["ip", "link", "set", "lo", "up"])))?;
    let (target, url) = (site.path.to_string_lossy(), format!("--webdav-url={URL}"));
    let command = [program, "mount", ":webdav:", &target, "--config=/dev/null", &url];
    let daemon = host.run(Action::spawn(&[&command, options].concat()))?;
    wait::until("rclone has mounted", || Ok(node.mounted_minor(&site.path)?.is_some()))?;
    Fuse::abort_at_end(node, &site.path)?;
    Ok((site, daemon))
}

fn stop(node: &Node, agent: &Agent, site: &PodVolume, daemon: i64) -> Result<Value> {
    node.init().run(call::statfs(&site.path).then(call::kill(daemon, libc::SIGSTOP)))?;
    for thread in node.ids_in(&format!("/proc/{daemon}/task"))? {
        node.wait_for_proc(thread, "status", "State:\tT")?;
    }
    node.actor("app")?.hang(call::statfs(&site.path), Fuse::WAIT)?;
    agent.expect_incident(json!({"cause": "fuse-daemon-stopped", "culprit": {"pid": daemon}}))
}

/// Returns the bundle's path, and its daemons.
fn bundle(node: &Node, agent: &Agent) -> Result<(String, Value)> {
    let file = node.directory("out")?.join("bundle.tar.gz").display().to_string();
    let finished = Launch::new(node, &["bundle", "--file", &file]).state_dir(&agent.state_dir).finish()?;
    assert_eq!(finished.code, 0, "{finished:#?}");
    let daemons = serde_json::from_str(&member(node, &file, "daemons.json")?)?;
    Ok((file, daemons))
}

fn member(node: &Node, bundle: &str, name: &str) -> Result<String> {
    node.run(&["tar", "-xzOf", bundle, &format!("mountwatch-bundle/{name}")])
}

#[test]
fn rclone_is_described_without_its_password_and_without_other_kernel_lines() -> Result<()> {
    let (node, secret) = (Node::start()?, names::random("hunter"));
    let (agent, log) = (Agent::run(&node)?, node.directory("log")?.join("rclone.log").display().to_string());
    let password = node.run(&["rclone", "--config=/dev/null", "obscure", &secret])?.trim().to_owned();
    let options = ["--webdav-user", &secret, "--webdav-pass", &password, "--log-file", &log];
    let ((site, daemon), _twin) = (mount(&node, "rclone", &options)?, mount(&node, "rclone", &[])?);
    let (other, source) = (PodVolume::create(&node)?, json!({"host": "db", "secret": secret}).to_string());
    // The kernel logs this refusal, which has nothing to do with the fault.
    node.init().fail(call::mount("none", &other.path, "tmpfs", 0, "mount_unrelated"), libc::EINVAL)?;
    node.init().run(call::mount(&source, &other.path, "tmpfs", 0, ""))?;
    let incident = stop(&node, &agent, &site, daemon)?;

    let (file, daemons) = bundle(&node, &agent)?;

    let version = node.run(&["dpkg-query", "--show", "--showformat=${Version}", "rclone"])?;
    let expected = json!({
        "pid": daemon,
        "incidents": [incident["id"]],
        "executable": "/usr/bin/rclone",
        "package": {"manager": "dpkg", "name": "rclone", "version": version.trim()},
        "go_build": {"module": "github.com/rclone/rclone"},
        "args": ["mount", ":webdav:", site.path, format!("--webdav-url={URL}"), "--webdav-pass", "<redacted>", log],
        "mounts": [{"point": site.path, "fstype": "fuse.rclone", "options": ["nosuid", "user_id=0"]}],
        "logs": [{"kind": "argument", "place": log}],
    });
    require(&daemons, json!([expected]))?;
    assert_eq!((&daemons[0]["missing"], &daemons[1]), (&json!([]), &Value::Null), "{daemons:#}");
    forbid_mention(member(&node, &file, "kernel-log.txt")?, "mount_unrelated")?;
    require_mention(member(&node, &file, "mounts/node.txt")?, r#"{"host":"db",<redacted>}"#)?;
    let page = |from: &[&str]| {
        let launch = Launch::new(&node, &[&["report", "--file=-"], from].concat());
        launch.state_dir(&agent.state_dir).finish().map(|finished| finished.stdout)
    };
    for output in [node.run(&["tar", "-xzOf", &file])?, page(&["--from", &file])?, page(&[])?] {
        ["/usr/bin/rclone", version.trim(), URL, &log]
            .iter()
            .try_for_each(|fact| require_mention(&output, fact))?;
        [&secret, &password].iter().try_for_each(|hidden| forbid_mention(&output, hidden))?;
    }

    node.init().run(call::kill(daemon, libc::SIGKILL))?;
    agent.expect_incident(json!({"cause": "fuse-daemon-gone", "culprit": {"pid": daemon}}))?;
    let (_, daemons) = bundle(&node, &agent)?;
    require(&daemons, json!([{"pid": daemon, "executable": null, "mounts": [{"fstype": "fuse.rclone"}]}]))?;
    require_mention(&daemons[0]["missing"], "has exited")
}

#[test]
fn an_executable_on_a_hung_filesystem_is_named_and_not_touched() -> Result<()> {
    let node = Node::start()?;
    let (agent, tools) = (Agent::run(&node)?, node.directory("tools")?);
    let (fuse, program) = (Fuse::mount(&node, &tools)?, tools.join("rclone"));
    fs::copy("/usr/bin/rclone", node.outside(fuse.backing.join("rclone")))?;
    let (site, daemon) = mount(&node, &program.to_string_lossy(), &[])?;
    stop(&node, &agent, &site, daemon)?;
    fuse.daemon.stop()?;

    let (_, daemons) = bundle(&node, &agent)?;

    require(
        &daemons,
        json!([{"pid": daemon, "executable": program, "go_build": null, "args": [":webdav:"]}]),
    )?;
    require_mention(&daemons[0]["missing"], "FUSE or network filesystem")?;
    fuse.daemon.resume()
}
