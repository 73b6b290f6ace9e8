//! The smoke test of FUSE, whose requests each kernel shows in another way. `live` has the other FUSE tests.

use anyhow::Result;
use mountwatch_tests::Hang;

use crate::shared;

#[test]
fn smoke_a_daemon_reads_a_request_and_does_not_answer() -> Result<()> {
    shared::scene(|scene| {
        scene.fuse_twin()?;

        let hang = Hang::unanswered(&scene.node)?;

        let incident = scene.diagnose("smoke", hang.diagnosis())?;
        hang.release()?;
        scene.agent.expect_recovery(&incident).map(drop)
    })
}
