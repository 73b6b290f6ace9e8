//! `trace` filters what it prints, says when a call is overdue, and prints text that is safe for a terminal.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result};
use mountwatch_tests::pattern::{forbid_mention, require_mention};
use mountwatch_tests::{Agent, Fuse, Hang, Launch, Node, PodVolume, call, settings, wait};
use serde_json::{Value, json};

fn targets_printed(agent: &Agent) -> Result<Vec<Value>> {
    agent.terminate()?;
    Ok(agent.events(json!({"event": "operation"}))?.iter().map(|event| event["target"].clone()).collect())
}

#[test]
fn filters_choose_by_pod_and_type() -> Result<()> {
    let node = Node::start()?;
    let (wanted, other) = (PodVolume::create(&node)?, PodVolume::create(&node)?);
    let ramfs = wanted.pod.directory(&node, "volumes/kubernetes.io~empty-dir/cache")?;
    let name = format!("{}/{}", wanted.pod.namespace, wanted.pod.name);
    let by_name_and_type = Launch::new(&node, &["trace", "--pod", &name, "--type", "ramfs"]).start()?;
    let by_uid = Launch::new(&node, &["trace", "--pod", &wanted.pod.uid]).start()?;

    for (target, fstype) in [(&other.path, "ramfs"), (&wanted.path, "tmpfs"), (&ramfs, "ramfs")] {
        node.init().run(call::mount("none", target, fstype, 0, ""))?;
    }

    assert_eq!(targets_printed(&by_name_and_type)?, [json!(ramfs)]);
    assert_eq!(targets_printed(&by_uid)?, [json!(wanted.path), json!(ramfs)]);
    Ok(())
}

#[test]
fn an_overdue_call_is_announced_and_filters_choose_by_path_and_duration() -> Result<()> {
    let node = Node::start()?;
    let (watched, elsewhere) = (node.directory("watched")?, node.directory("elsewhere")?);
    let (quick, slow) = (node.mkdir(watched.join("quick"))?, node.mkdir(watched.join("slow"))?);
    let fuse = Fuse::mount(&node, &node.directory("fuse")?)?;
    let least = format!("{}ms", settings::timeout_ms());
    let agent =
        Launch::new(&node, &["trace", "--min-duration", &least, "--path"]).argument(&watched).start()?;
    let (stranger, caller) = (node.actor("stranger")?, node.actor("caller")?);

    caller.run(call::mount_tmpfs(&quick))?;
    fuse.daemon.stop()?;
    stranger.hang(call::bind(&fuse.path.join("dir"), &elsewhere), Fuse::WAIT)?;
    caller.hang(call::bind(&fuse.path.join("dir"), &slow), "lookup")?;

    let overdue =
        agent.expect(json!({"event": "overdue", "syscall": "mount", "pid": caller.pid, "target": slow}))?;
    assert!(overdue["age_ms"].as_f64() >= Some(settings::timeout_ms()), "{overdue}");
    fuse.daemon.resume()?;
    stranger.finish()?;
    caller.finish()?;
    assert_eq!(targets_printed(&agent)?, [json!(slow)]);
    agent.expect_none(json!({"event": "overdue", "pid": stranger.pid}))
}

#[test]
fn text_output_shows_the_calls_and_carries_no_control_bytes() -> Result<()> {
    let node = Node::start()?;
    let agent = Launch::new(&node, &["run", "--show-traces"]).text().start()?;
    let hang = Hang::stopped(&node)?;
    agent.expect_text("fuse-daemon-stopped")?;

    let (caller, site) = (node.actor("evil\x1b[2J\n")?, PodVolume::create(&node)?);
    let odd = node.directory("odd")?.join(OsStr::from_bytes(b"a\xff\nforged\x1b[31m"));
    caller.fail(call::umount(&odd, 0), libc::ENOENT)?;
    caller.run(call::mount_tmpfs(&site.path))?;
    require_mention(agent.expect_text("ENOENT")?, "umount2")?;
    require_mention(agent.expect_text("forged")?, "a\\xff")?;
    wait::until("the mount is printed with its pod", || Ok(agent.stdout.text().contains(&site.pod.name)))
        .with_context(|| agent.transcript())?;

    let text = agent.terminate()?.stdout;
    for wanted in [&hang.site.pod.name, &hang.fuse.daemon.name, "volume set-up"] {
        require_mention(&text, wanted)?;
    }
    ["\x1b", "\0", "\nforged"].iter().try_for_each(|unwanted| forbid_mention(&text, unwanted))
}
