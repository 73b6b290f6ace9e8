//! The stages of `cargo xtask setup` and `cargo xtask test`.

use anyhow::{Result, ensure};

use crate::build::{self, Target};
use crate::plan::{self, Ci, Plan};
use crate::process::{Run, cargo};
use crate::stages::Stages;
use crate::vm::{self, Job, X86_GUESTS};
use crate::{cluster, lint, live, setup};

pub fn set_up() -> Result<()> {
    lint::set_up()?;
    setup::staging_packages()?;
    setup::browser()?;
    setup::conda::test_tools()?;
    setup::prometheus::directory()?;
    cluster::set_up()?;
    X86_GUESTS.iter().try_for_each(|guest| guest.set_up().map(drop))
}

/// The cheapest checks come first, so that most mistakes end the run early.
pub fn test() -> Result<()> {
    let mut stages = Stages::default();
    stages.require("lints", lint::all)?;
    stages.require("unit tests", unit_tests)?;
    let tests = stages.require("test build", || build::tests(Target::Host))?;
    let plan = Plan::of(&tests)?;
    stages.require("set-up", set_up)?;
    let agent = stages.require("release build", || build::agent(Target::Host))?;
    let cluster = stages.require("cluster build", cluster::Stage::build)?;
    stages.attempt("this machine", || live::run(&agent, &tests, &plan.filter(Ci::ThisMachine)?));

    let job = Job::tests(&agent, &tests, &plan.filter(Ci::Guests)?)?;
    // A guest keeps one core busy, and so does the cluster's node.
    let lanes: [&(dyn Fn(&mut Stages) + Sync); 2] = [
        &|lane| lane.attempt("cluster", || cluster.test(&plan.filter(Ci::Cluster)?, vm::DEFAULT_LIMIT)),
        &|lane| X86_GUESTS.into_iter().for_each(|guest| lane.attempt_guest(guest, &job, vm::DEFAULT_LIMIT)),
    ];
    stages.side_by_side(lanes)?;
    stages.finish()
}

/// Runs every test of the workspace that needs no root.
fn unit_tests() -> Result<()> {
    let others: &[&str] = &["test", "--workspace", "--exclude", build::TESTS];
    for arguments in [others, &["test", "--package", build::TESTS, "--lib", "--bins"]] {
        cargo().args(arguments).arg("--no-fail-fast").run()?;
        let listing = cargo().args(arguments).args(["--quiet", "--", "--list", "--ignored"]).read()?;
        let ignored = plan::names_in(&listing);
        ensure!(ignored.is_empty(), "nothing runs these ignored unit tests: {}", ignored.join(", "));
    }
    Ok(())
}
