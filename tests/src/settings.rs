//! Reads this run's settings from the environment: where the binaries are, and how slow the machine is.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

pub fn agent() -> Result<PathBuf> {
    path_in("STAGE_AGENT")
}

pub fn actor() -> Result<PathBuf> {
    path_in("STAGE_ACTOR")
}

/// Returns the path of a program that the set-up installed for the tests.
pub fn tool(name: &str) -> Result<PathBuf> {
    Ok(path_in("STAGE_TOOLS")?.join(name))
}

/// `program` is `prometheus` or `promtool`.
pub fn prometheus(program: &str) -> Result<PathBuf> {
    Ok(path_in("STAGE_PROMETHEUS")?.join(program))
}

pub fn chart() -> Result<PathBuf> {
    path_in("STAGE_CHART")
}

/// Returns the path of the archive of the agent's container image.
pub fn image() -> Result<PathBuf> {
    path_in("STAGE_IMAGE")
}

/// Returns the directory of the running cluster, which its guest sees as `/stage/out`.
pub fn cluster() -> Result<PathBuf> {
    path_in("STAGE_CLUSTER")
}

/// Returns the directory for files that should outlive the run, if there is one.
pub fn output_directory() -> Option<PathBuf> {
    path_in("STAGE_OUT").ok()
}

/// Returns the name of the guest that the test runs in.
pub fn guest() -> Result<String> {
    env::var("STAGE_GUEST").context("this changes the whole machine, so it runs only in `cargo xtask vm`")
}

pub fn slowdown() -> u32 {
    env::var("STAGE_SLOWDOWN").ok().and_then(|factor| factor.parse().ok()).unwrap_or(1)
}

/// Returns the time limit for something that should happen.
pub fn patience() -> Duration {
    Duration::from_secs(15) * slowdown()
}

/// Returns the agent's `--timeout`. It is longer under emulation, where healthy work can stall for a second.
pub fn timeout() -> Duration {
    let chosen = env::var("STAGE_TIMEOUT").ok().and_then(|seconds| seconds.parse().ok());
    Duration::from_secs(chosen.unwrap_or(if slowdown() > 1 { 2 } else { 1 }))
}

pub fn timeout_ms() -> f64 {
    timeout().as_millis() as f64
}

/// Returns how long a test must wait before the lack of an incident means anything. A sweep may take 2 s.
pub fn quiet_period() -> Duration {
    timeout() + Duration::from_secs(2)
}

/// Returns the pause in a staged retry loop, which must repeat several times within the timeout.
pub fn retry_pause() -> Duration {
    timeout() / 5
}

fn path_in(variable: &str) -> Result<PathBuf> {
    let path = env::var_os(variable).with_context(|| format!("{variable} is not set: use `cargo xtask`"))?;
    Ok(std::path::absolute(path)?)
}
