//! Waits, with a deadline, for a condition that can only be polled.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::settings;

pub fn until(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    for_some(what, || Ok(holds()?.then_some(())))
}

pub fn for_some<T>(what: &str, check: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    poll(what, settings::patience(), Duration::from_millis(10) * settings::slowdown(), check)
}

/// Polls less often and for longer, because a cluster is slow and expensive to query.
pub fn slowly<T>(what: &str, check: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    poll(what, settings::patience() + Duration::from_secs(60), Duration::from_millis(700), check)
}

/// Also outlasts kubelet's longest pause between two attempts.
pub fn past_backoff<T>(what: &str, check: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    poll(what, settings::patience() + Duration::from_secs(180), Duration::from_secs(2), check)
}

fn poll<T>(
    what: &str,
    patience: Duration,
    pause: Duration,
    mut check: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let deadline = Instant::now() + patience;
    loop {
        if let Some(found) = check()? {
            return Ok(found);
        }
        ensure!(Instant::now() < deadline, "gave up waiting until {what}");
        sleep(pause);
    }
}
