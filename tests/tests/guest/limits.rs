//! A node that has reached `fs.mount-max`.

use std::fs;

use anyhow::Result;
use mountwatch_tests::{Action, Agent, PodVolume, call};
use serde_json::json;

use crate::guest_node;

#[test]
fn a_full_mount_table_shows_as_enospc() -> Result<()> {
    const SYSCTL: &str = "/proc/sys/fs/mount-max";
    // The limit is for each namespace, and this leaves room for the other tests' nodes.
    const LIMIT: u64 = 200;
    let node = guest_node()?;
    let (agent, driver, site) = (Agent::run(&node)?, node.actor("csi-driver")?, PodVolume::create(&node)?);
    let restore = format!("echo {} >{SYSCTL}", node.read(SYSCTL)?.trim());
    node.defer(Action::run(&["sh", "-c", &restore]))?;
    fs::write(SYSCTL, LIMIT.to_string())?;

    driver.run(call::mount_tmpfs(&node.directory("leak")?).times(LIMIT))?;
    driver.fail(call::mount_tmpfs(&site.path), libc::ENOSPC)?;

    agent
        .expect_operation("mount", json!({"errno": "ENOSPC", "target": site.path, "pod": site.pod.json()}))
        .map(drop)
}
