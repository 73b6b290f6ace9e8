//! The sequences of stages behind `setup`, `test` and `long`, with the time that each takes.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use crate::build::{self, Target};
use crate::process::{Run, cargo};
use crate::vm::{self, Guest, Job};
use crate::{cluster, fuzz, lint, live, paths, setup};

const X86_GUESTS: [Guest; 2] = [Guest::Linux6_1, Guest::Linux6_12];

/// An agent takes ten seconds to start and stop under emulation, so only `long` runs every test on every kernel. In
/// `test`, the modules that are not named here run on both guests, and all live ones run on this machine.
const ON_NO_GUEST: [&str; 8] = ["cli", "joining", "otlp", "pods", "redaction", "staging", "trace", "why"];
const ON_6_1_ALONE: [&str; 5] = ["block", "busy", "exports", "fuse_causes", "locks"];
const ON_6_12_ALONE: [&str; 10] = [
    "containers",
    "daemons",
    "healthy",
    "helpers",
    "lifecycles",
    "mount_table",
    "namespaces",
    "reports",
    "retries",
    "waiters",
];
const FUZZ_EACH: Duration = Duration::from_secs(60);

pub fn set_up() -> Result<()> {
    lint::set_up()?;
    setup::staging_packages()?;
    setup::browser()?;
    setup::conda::test_tools()?;
    setup::prometheus::directory()?;
    cluster::set_up()?;
    X86_GUESTS.iter().try_for_each(|guest| guest.set_up().map(drop))
}

pub fn test() -> Result<()> {
    let mut stages = Stages::default();
    stages.require("set-up", set_up)?;
    stages.require("lints", lint::all)?;
    let agent = stages.require("release build", || build::agent(Target::Host))?;
    let tests = stages.require("test build", || build::tests(Target::Host))?;
    let cluster = stages.require("cluster build", cluster::Stage::build)?;
    stages.attempt("this machine", || live::run(&agent, &tests, &[]));
    let skipping = |modules: [&[&str]; 2]| {
        modules.concat().iter().map(|name| format!("--skip={name}::")).collect::<Vec<_>>()
    };
    let older = Job::tests(&agent, &tests, &skipping([&ON_NO_GUEST, &ON_6_12_ALONE]))?;
    let newer = Job::tests(&agent, &tests, &skipping([&ON_NO_GUEST, &ON_6_1_ALONE]))?;
    // A guest keeps one core busy, and these two take about as long as each other.
    let lanes: [&(dyn Fn(&mut Stages) + Sync); 2] = [
        &|lane| {
            lane.attempt("cluster", || cluster.test(&[], vm::DEFAULT_LIMIT));
            lane.attempt_guest(Guest::Linux6_1, &older, vm::DEFAULT_LIMIT);
        },
        &|lane| {
            lane.attempt_guest(Guest::Linux6_12, &newer, vm::DEFAULT_LIMIT);
            lane.attempt("unit tests", unit_tests);
        },
    ];
    stages.side_by_side(lanes)?;
    stages.finish()
}

pub fn long() -> Result<()> {
    let mut stages = Stages::default();
    stages.attempt("cargo install", install_from_git);
    let agent = stages.require("release build", || build::agent(Target::Host))?;
    let tests = stages.require("test build", || build::tests(Target::Host))?;
    stages.attempt("slow faults", || live::run(&agent, &tests, &["--ignored".into()]));
    stages.attempt("slow API", || cluster::Stage::build()?.test(&["--ignored".into()], vm::DEFAULT_LIMIT));
    stages.attempt("laptops", lint::plugin_compiles_for_laptops);
    stages.attempt("fuzzing", || fuzz::run(&[], FUZZ_EACH));
    let everything = |guest| Ok((guest, Job::tests(&agent, &tests, &[])?));
    stages.run_guests(
        &X86_GUESTS.into_iter().map(everything).collect::<Result<Vec<_>>>()?,
        vm::DEFAULT_LIMIT,
    )?;
    let job = Job::tests(&agent, &tests, &["--ignored".into(), "lifecycles::".into()])?;
    stages.attempt("lifecycles", || Guest::Linux6_1.run(&job, vm::DEFAULT_LIMIT));

    let agent = stages.require("arm64 agent", || build::agent(Target::Arm64))?;
    let tests = stages.require("arm64 tests", || build::tests(Target::Arm64))?;
    let job = Job::tests(&agent, &tests, &["calls::".into(), "fuse::".into()])?;
    stages.attempt("guest arm64", || Guest::Arm64.run(&job, vm::DEFAULT_LIMIT));
    stages.finish()
}

fn unit_tests() -> Result<()> {
    // One core is left to the guest that may still be running.
    let cores = thread::available_parallelism()?.get().saturating_sub(1).max(1).to_string();
    let test = || {
        let mut cargo = cargo();
        cargo.args(["test", "--jobs", &cores]).env("RUST_TEST_THREADS", &cores);
        cargo
    };
    test()
        .args(["--package", "mountwatch", "--package", "mountwatch-model", "--package", "xtask"])
        .args(["--package", "mountwatch-fuzz", "--package", build::PLUGIN])
        .run()?;
    test().args(["--package", "mountwatch-tests", "--lib", "--bins"]).run()
}

/// Installs the committed tree from elsewhere, where the checkout's cargo configuration does not apply.
fn install_from_git() -> Result<()> {
    setup::toolchain::for_probes()?;
    let elsewhere = tempfile::tempdir()?;
    cargo()
        .args(["install", "--git", &format!("file://{}", paths::workspace().display()), "mountwatch"])
        .arg("--root")
        .arg(elsewhere.path())
        .current_dir(elsewhere.path())
        .env_remove("CARGO_TARGET_DIR")
        .run()?;
    Command::new(elsewhere.path().join("bin/mountwatch")).arg("--version").run()
}

#[derive(Default)]
pub struct Stages {
    summary: Vec<String>,
    failed: Vec<String>,
}

impl Stages {
    /// Runs a stage that later ones cannot do without.
    fn require<T>(&mut self, name: &str, stage: impl FnOnce() -> Result<T>) -> Result<T> {
        eprintln!("xtask: == {name}");
        let start = Instant::now();
        let outcome = stage();
        let verdict = if outcome.is_ok() { "ok" } else { "FAILED" };
        let line = format!("{name:<14} {verdict:<6} {:>5} s", start.elapsed().as_secs());
        eprintln!("xtask: == {line}");
        self.summary.push(line);
        outcome
    }

    /// Runs a stage whose failure waits for `finish`, so that one run shows every kernel's failures.
    pub fn attempt(&mut self, name: &str, stage: impl FnOnce() -> Result<()>) {
        if let Err(error) = self.require(name, stage) {
            eprintln!("xtask: error: {error:#}");
            self.failed.push(name.to_owned());
        }
    }

    /// Runs the guests side by side, each as a stage.
    pub fn run_guests(&mut self, jobs: &[(Guest, Job)], limit: Duration) -> Result<()> {
        // Installs take turns.
        jobs.iter().try_for_each(|(guest, _)| guest.set_up().map(drop))?;
        self.side_by_side(
            jobs.iter().map(|(guest, job)| move |lane: &mut Self| lane.attempt_guest(*guest, job, limit)),
        )
    }

    fn attempt_guest(&mut self, guest: Guest, job: &Job, limit: Duration) {
        self.attempt(&format!("guest {guest}"), || guest.run(job, limit));
    }

    /// Gives each lane a thread, on which it attempts its stages.
    fn side_by_side(&mut self, lanes: impl IntoIterator<Item = impl FnOnce(&mut Self) + Send>) -> Result<()> {
        thread::scope(|scope| {
            let mut running = Vec::new();
            for lane in lanes {
                running.push(scope.spawn(move || {
                    let mut own = Self::default();
                    lane(&mut own);
                    own
                }));
            }
            for lane in running {
                let Ok(own) = lane.join() else { bail!("a stage's thread panicked") };
                self.summary.extend(own.summary);
                self.failed.extend(own.failed);
            }
            Ok(())
        })
    }

    pub fn finish(self) -> Result<()> {
        if self.summary.len() > 1 {
            eprintln!("\n{}", self.summary.join("\n"));
        }
        ensure!(self.failed.is_empty(), "failed: {}", self.failed.join(", "));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_stage_fails_the_run_though_a_later_one_passes() {
        let mut stages = Stages::default();
        stages.attempt("first", || bail!("broken"));
        stages.attempt("second", || Ok(()));
        assert_eq!(stages.finish().unwrap_err().to_string(), "failed: first");
    }
}
