//! A monitor that waits for a local filesystem's events is idle. The guests' kernels have no such events to read.

use std::fs::File;

use anyhow::{Context, Result};
use mountwatch_tests::action::Argument;
use mountwatch_tests::{Agent, Disk, Node, PodVolume, call, syscall};

/// The least that mkfs.xfs accepts.
const IMAGE_BYTES: u64 = 300 << 20;
const XFS_IOC_HEALTH_MONITOR: u32 = 0x4020_5844;

#[test]
fn a_health_monitor_that_waits_for_events_is_not_stuck() -> Result<()> {
    let node = Node::start()?;
    let agent = Agent::run(&node)?;
    let (site, image) = (PodVolume::create(&node)?, node.directory("disk")?.join("image"));
    File::create(node.outside(&image))?.set_len(IMAGE_BYTES)?;
    node.run(&["mkfs.xfs", "-q", &image.to_string_lossy()])?;
    node.init().run(call::mount(Disk::attach(&node, &image)?.device, &site.path, "xfs", 0, ""))?;

    let monitor = node.actor("xfs_healer")?;
    let root = monitor.run(call::open(&site.path, libc::O_RDONLY))?;
    let events = monitor
        .run(syscall!(libc::SYS_ioctl, root, XFS_IOC_HEALTH_MONITOR, Argument::Buffer(32)))
        .context("this test needs a kernel with the XFS health monitor")?;
    // The first event only says that the monitor runs.
    monitor.run(call::read(events, 4096))?;
    monitor.hang(call::read(events, 4096), "xfs_healthmon_read_iter")?;

    agent.expect_quiet()?;
    agent.why(&node).answer(0).map(drop)
}
