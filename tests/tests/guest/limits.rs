//! A node that nears `fs.mount-max`, and then reaches it.

use std::fs;

use anyhow::Result;
use mountwatch_tests::pattern::{evidence, require_mention, with};
use mountwatch_tests::{Action, PodVolume, call, names};
use serde_json::json;

use crate::guest_scene;

#[test]
fn a_filling_mount_table_is_reported_before_enospc_joins_it() -> Result<()> {
    const SYSCTL: &str = "/proc/sys/fs/mount-max";
    // The limit is for each namespace, and this leaves room for the other tests' nodes.
    const LIMIT: u64 = 200;
    let mut scene = guest_scene()?;
    let node = &scene.node;
    let (leaker, driver) = (node.actor(&names::random("leaker"))?, node.actor(&names::random("csi"))?);
    let site = PodVolume::create(node)?;
    let restore = format!("echo {} >{SYSCTL}", node.read(SYSCTL)?.trim());
    node.defer(Action::run(&["sh", "-c", &restore]))?;
    fs::write(SYSCTL, LIMIT.to_string())?;
    let leak = call::bind(&node.directory("source")?, &node.directory("leak")?).times(LIMIT / 2);

    assert_eq!(leaker.run(leak.clone())?, LIMIT as i64 / 2);
    let filling =
        scene.expect(json!({"cause": "mount-explosion", "severity": "warning", "culprit": leaker.json()}))?;
    require_mention(evidence(&filling, "mount-count"), LIMIT)?;

    leaker.run(leak)?;
    driver.keep_failing(call::mount_tmpfs(&site.path), libc::ENOSPC)?;
    let refused = json!({"errno": "ENOSPC", "target": site.path, "pod": site.pod.json()});
    scene.agent.expect_operation("mount", refused)?;
    let full = with(site.retry_loop("mount-explosion", leaker.json()), json!({"id": filling["id"]}));
    scene.diagnose("full", full).map(drop)
}
