//! No secret reaches any output, and file names inside a volume stay on the node unless asked for.

use std::fs;

use anyhow::Result;
use mountwatch_tests::otlp::Receiver;
use mountwatch_tests::pattern::{forbid_mention, require_mention};
use mountwatch_tests::{Agent, Fuse, Launch, Node, PodVolume, call, names};
use serde_json::json;

#[test]
fn secrets_reach_no_output() -> Result<()> {
    let (node, receiver, secret) = (Node::start()?, Receiver::start()?, names::hex(20));
    let launch = Launch::new(&node, &["run", "--show-traces"]).env("RUST_LOG", "trace");
    let agent = launch.env("OTEL_EXPORTER_OTLP_ENDPOINT", &receiver.endpoint).start()?;
    let (tracer, driver) = (Agent::trace(&node)?, node.actor("csi-driver")?);
    let (site, fuse) = PodVolume::on_fuse(&node)?;
    let options = format!("ro,password={secret},x-novel={secret},pass=\"a,{secret}\",secret={secret}");
    let sources = [
        format!("redis://:{secret}@meta.example/1"),
        format!("https://user:{secret}@store.example/bucket"),
        format!("https://store.example/bucket?sig={secret}"),
        format!("//user%{secret}@files.example/share"),
        format!(":s3,secret_access_key={secret}:bucket"),
    ];

    for source in &sources {
        // A source that the kernel accepts also ends up in the mount table.
        let target = PodVolume::create(&node)?.path;
        driver.run(call::mount(source, &target, "tmpfs", 0, "").then(call::umount(&target, 0)))?;
    }
    driver.fail(call::mount("none", &site.path, "nosuchfs", 0, &options), libc::ENODEV)?;
    agent.expect_operation("mount", json!({"errno": "ENODEV", "options": ["ro", "password=<redacted>"]}))?;
    let context = driver.run(call::fsopen("tmpfs"))?;
    driver.run(call::fsconfig_set(context, "source", &sources[1]))?;
    driver.fail(call::fsconfig_set(context, "token", &secret), libc::EINVAL)?;
    tracer.expect_operation("fsconfig", json!({"options": ["token=<redacted>"]}))?;

    fuse.daemon.stop()?;
    let (target, joined) = (site.path.to_string_lossy(), format!("--access-key={secret}"));
    let arguments = [&sources[0], &*target, "-o", &options, &joined, "--token", &secret];
    let helper = node.actor_with_arguments("mount.storefs", &arguments)?;
    helper.hang(call::mount(&sources[1], &site.path.join("dir"), "tmpfs", 0, &options), Fuse::WAIT)?;
    agent.expect_incident(json!({"cause": "fuse-daemon-stopped", "victims": [helper.json()]}))?;
    tracer.expect(json!({"event": "overdue", "pid": helper.pid}))?;
    receiver.expect(json!({"name": "stuck"}))?;
    let snapshot = node.directory("saved")?.join("snapshot.json");
    let why = agent.why(&node).argument("--save-snapshot").argument(&snapshot).finish()?;
    let why_text = agent.why(&node).text().finish()?;
    fuse.daemon.resume()?;
    helper.start(call::exit(32))?;
    agent.expect(json!({"event": "helper", "pid": helper.pid, "exit_code": 32}))?;

    for finished in [why, why_text, agent.terminate()?, tracer.terminate()?] {
        require_mention(&finished.stdout, &site.pod.name)?;
        forbid_mention(finished.stdout + &finished.stderr, &secret)?;
    }
    receiver.expect(json!({"name": "mount.storefs"}))?;
    forbid_mention(receiver.raw_text(), &secret)?;
    forbid_mention(node.read(&snapshot)?, &secret)?;
    for file in fs::read_dir(node.outside(&agent.state_dir))? {
        forbid_mention(fs::read(file?.path()).unwrap_or_default().escape_ascii(), &secret)?;
    }
    Ok(())
}

#[test]
fn file_names_in_a_volume_are_hidden_unless_asked_for() -> Result<()> {
    let (node, receiver, name) = (Node::start()?, Receiver::start()?, names::random("payroll"));
    let agent =
        Launch::new(&node, &["run"]).env("OTEL_EXPORTER_OTLP_ENDPOINT", &receiver.endpoint).start()?;
    let ((site, fuse), app) = (PodVolume::on_fuse(&node)?, node.actor("app")?);
    fs::write(node.outside(fuse.backing.join(&name)), "private")?;
    let file = app.run(call::open(&site.path.join(&name), libc::O_RDWR))?;

    fuse.daemon.stop()?;
    app.hang(call::fsync(file), Fuse::WAIT)?;

    agent.expect_incident(json!({"victims": [{"pid": app.pid, "path": site.path.join("<hidden>")}]}))?;
    receiver.expect(json!({"name": "stuck"}))?;
    forbid_mention(agent.terminate()?.stdout + &receiver.raw_text(), &name)?;
    let shown = Launch::new(&node, &["why", "--show-file-names"]).answer(1)?;
    require_mention(&shown["incidents"][0]["victims"], site.path.join(&name).display())
}
