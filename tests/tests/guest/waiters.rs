//! Threads whose stacks look like a wait for a file lock, while they really wait for an NFS server.

use anyhow::Result;
use mountwatch_tests::action::Argument;
use mountwatch_tests::{Agent, PodVolume, call, syscall};
use serde_json::json;

use crate::guest_node;
use crate::nfs_server::NfsServer;

#[test]
fn writers_and_lockers_are_victims_of_an_unreachable_server() -> Result<()> {
    let node = guest_node()?;
    let (driver, site) = (node.actor("csi-driver")?, PodVolume::create(&node)?);
    let server = NfsServer::start(&node, &driver, None)?;
    // With these options a write of several pages is sent but not committed. The COMMIT then locks their requests.
    server.mount_export(&node, &driver, "share", &site.path, "hard,timeo=10,write=wait,wsize=4096")?;
    let (first, second, locker) = (node.actor("first")?, node.actor("second")?, node.actor("locker")?);
    // The node's end waits for the unmount, which their open files would keep busy.
    for actor in [&first, &second, &locker] {
        node.defer(call::kill(actor.pid, libc::SIGKILL))?;
    }
    let file = first.run(call::create(&site.path.join("data")))?;
    let same_file = second.take_descriptor(&first, file)?;
    let lock_file = locker.run(call::create(&site.path.join("lock")))?;
    let write =
        |file, pages: i64| syscall!(libc::SYS_pwrite64, file, Argument::Buffer(4 * 4096), pages * 4096, 0);
    first.run(write(file, 4))?;
    // With a delegation the client would grant the lock by itself.
    std::fs::write(node.outside(server.share.join("lock")), "")?;

    let agent = Agent::run(&node)?;
    // A restart would make the client reclaim its files, and Linux 6.1 can panic if an unmount overlaps that.
    server.unplug()?;
    first.hang(call::fsync(file), "nfs_commit_inode")?;
    second.hang(write(same_file, 1), "nfs_lock_and_join_requests")?;
    locker.hang(call::lock(lock_file), "rpc_wait_bit_killable")?;

    agent.expect_incident(json!({
        "cause": "server-unreachable",
        "culprit": {"server": server.address},
        "pods": [site.pod.json()],
        "victims": [first.json(), second.json(), locker.json()],
    }))?;
    server.resume()?;
    [first, second, locker].iter().try_for_each(|actor| actor.finish().map(drop))
}
