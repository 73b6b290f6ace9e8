//! The smoke test of local filesystems. `live` has their other tests, and `host` those of XFS.

use anyhow::Result;
use mountwatch_tests::{Disk, PodVolume, call};
use serde_json::json;

use crate::shared;

#[test]
fn smoke_a_frozen_filesystem_blocks_a_writer() -> Result<()> {
    shared::scene(|scene| {
        let (node, disk) = (&scene.node, Disk::in_memory(&scene.node)?);
        let (site, writer) = (PodVolume::on_disk(node, &disk)?, node.actor("writer")?);

        let thaw = disk.freeze(node, &site.path)?;
        writer.hang(call::mkdir(&site.path.join("new")), "percpu_rwsem_wait")?;

        let frozen = json!({
            "cause": "filesystem-frozen",
            "culprit": {"device": disk.name},
            "pods": [site.pod.json()],
            "victims": [writer.json()],
        });
        let incident = scene.diagnose("smoke", frozen)?;
        scene.node.init().run(thaw)?;
        writer.finish()?;
        scene.agent.expect_recovery(&incident).map(drop)
    })
}
