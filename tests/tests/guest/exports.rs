//! One export of an NFS server hangs while the server goes on answering for another.

use anyhow::Result;
use mountwatch_tests::pattern::{forbid_mention, require_mention};
use mountwatch_tests::{Disk, PodVolume, call, settings};
use serde_json::json;

use crate::guest_scene;
use crate::nfs_server::{HARD, NfsServer};

#[test]
fn a_busy_neighbour_does_not_make_a_hung_export_slow_work() -> Result<()> {
    let mut scene = guest_scene()?;
    let node = &scene.node;
    node.run(&["modprobe", "ext4"])?;
    let (driver, disk, app) = (node.actor("csi-driver")?, Disk::in_memory(node)?, node.actor("database")?);
    let (site, twin) = (PodVolume::create(node)?, PodVolume::create(node)?);
    let server = NfsServer::start(node, &driver, Some(&disk))?;
    server.mount_export(node, &driver, "disk", &site.path, HARD)?;
    server.mount_export(node, &driver, "share", &twin.path, HARD)?;
    let file = app.run(call::create(&site.path.join("log")))?;
    // That open has waited for the end of the server's grace period.
    scene.agent.expect_none(json!({"severity": "critical", "pods": [site.pod.json()]}))?;
    let neighbour = node.actor("neighbour")?;
    // The node's end waits for the unmounts, which their open files would keep busy.
    for actor in [&app, &neighbour] {
        node.defer(call::kill(actor.pid, libc::SIGKILL))?;
    }
    let data = neighbour.run(call::create(&twin.path.join("data")))?;
    neighbour.start(call::write(data, 4096).every(settings::retry_pause()))?;
    scene.twin(&twin.pod);

    let thaw = disk.freeze(&scene.node, &server.share.with_file_name("disk"))?;
    app.hang(call::write(file, 4096), "nfs_file_write")?;

    let incident = scene.diagnose(
        "frozen-export",
        json!({
            "cause": "server-stalled",
            "severity": "critical",
            "progressing": false,
            "culprit": {"server": server.address},
            "pods": [site.pod.json()],
            "victims": [{"pid": app.pid, "syscall": "write"}],
        }),
    )?;
    require_mention(&incident["summary"], format!("{}:/disk", server.address))?;
    forbid_mention(&incident["remedy"], &twin.pod.name)?;
    scene.node.init().run(thaw)?;
    app.finish()?;
    scene.agent.expect_recovery(&incident).map(drop)
}
