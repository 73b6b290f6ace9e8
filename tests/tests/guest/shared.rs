//! The scene that the smoke tests share, because an agent is slow to start under emulation.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use mountwatch_tests::{Hang, Node, Scene, settings};

/// The node must outlast all the tests that use it. It ends with their process in any case.
const LIFETIME: Duration = Duration::from_secs(3600);

static IDLE: Mutex<Option<Scene>> = Mutex::new(None);

/// Runs the scenario on the previous one's scene. The scenario must end its fault and wait for the recovery.
pub fn scene(scenario: impl FnOnce(&mut Scene) -> Result<()>) -> Result<()> {
    settings::guest()?;
    let mut idle = idle();
    let mut scene = match idle.take() {
        Some(scene) => scene,
        None => Scene::on(Node::with_lifetime(LIFETIME)?, Hang::stopped)?,
    };
    // A scene is not kept after a failure, so that the next test does not fail because of this one's fault.
    scenario(&mut scene)?;
    *idle = Some(scene);
    Ok(())
}

/// Ends the shared agent, which would disturb the probes of a test's own.
pub fn end() {
    *idle() = None;
}

fn idle() -> MutexGuard<'static, Option<Scene>> {
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}
