//! Runs the live tests on this machine.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::build::Programs;
use crate::process::{Run, as_root};
use crate::{paths, plan, setup};

pub fn run(agent: &Path, tests: &Programs, filter: &[String]) -> Result<()> {
    setup::staging_packages()?;
    setup::browser()?;
    let tools = setup::conda::test_tools()?;
    let prometheus = setup::prometheus::directory()?;
    let out = paths::stage_out("host")?;

    let mut ran_any = false;
    let mut outcome = Ok(());
    for binary in [Some(tests.get("live")?), tests.find("host")].into_iter().flatten() {
        if !has_match(binary, filter)? {
            continue;
        }
        ran_any = true;
        let mut command = Command::new(binary);
        command
            .args(filter)
            .env("STAGE_AGENT", agent)
            .env("STAGE_ACTOR", tests.get("actor")?)
            .env("STAGE_TOOLS", &tools)
            .env("STAGE_PROMETHEUS", &prometheus)
            .env("STAGE_OUT", &out)
            .env("STAGE_SLOWDOWN", setting("STAGE_SLOWDOWN", "1"))
            .env("STAGE_TIMEOUT", setting("STAGE_TIMEOUT", ""))
            // The tests mostly wait, so even a small machine runs several at once.
            .env("RUST_TEST_THREADS", setting("RUST_TEST_THREADS", "4"));
        outcome = outcome.and(as_root(&command)?.run());
    }
    ensure!(ran_any, "no test matches `{}`", filter.join(" "));
    hand_back(&out)?;
    outcome
}

pub fn has_match(binary: &Path, filter: &[String]) -> Result<bool> {
    Ok(!plan::list(binary, filter)?.is_empty())
}

fn setting(variable: &str, default: &str) -> String {
    env::var(variable).unwrap_or_else(|_| default.to_owned())
}

/// Gives what root wrote to the owner of the directory, so that `cargo clean` can remove it.
pub fn hand_back(out: &Path) -> Result<()> {
    as_root(Command::new("chown").args(["--recursive", "--no-dereference", "--reference"]).args([out, out]))?
        .run()
}
