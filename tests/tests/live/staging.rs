//! The staging itself leaves nothing behind, however bad the fault.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use mountwatch_tests::{Action, Disk, Fuse, Node, Opcode, Reaction, call, settings, wait};

#[test]
fn a_node_ends_despite_a_frozen_disk_on_a_deadlocked_daemon() -> Result<()> {
    let node = Node::start()?;
    let fuse = Fuse::mount(&node, &node.directory("store")?)?;
    let (disk, path) = (Disk::on_fuse(&node, &fuse)?, node.directory("disk")?);
    disk.mount(&node, &path)?;
    disk.freeze(&node, &path)?;
    let (writer, reader) = (node.actor("writer")?, node.actor("reader")?);
    writer.hang(call::mkdir(&path.join("new")), "percpu_rwsem_wait")?;
    fuse.react(Opcode::Statfs, Reaction::After(Box::new(call::stat(&fuse.path))))?;
    reader.hang(call::statfs(&fuse.path), Fuse::WAIT)?;
    fuse.daemon.wait_blocked_in(Fuse::WAIT)?;
    let backing_file = || fs::read_to_string(format!("/sys/block/{}/loop/backing_file", disk.name)).ok();
    let ours = backing_file();
    assert!(ours.is_some());

    drop(node);

    for process in [&writer, &reader, &fuse.daemon] {
        assert!(!process.proc("status").exists(), "{} is still there", process.name);
    }
    wait::until("the loop device is free", || Ok(backing_file() != ours))
}

#[test]
fn a_node_ends_at_its_deadline() -> Result<()> {
    let node = Node::with_lifetime(settings::quiet_period())?;
    let sleeper = node.actor("sleeper")?;
    sleeper.start(Action::Sleep(Duration::from_secs(3600)))?;
    assert_eq!(sleeper.wait()?.code, 128 + libc::SIGKILL);
    Ok(())
}
