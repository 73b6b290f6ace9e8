//! Builds the agent and the programs that test it, and says where cargo left them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde_json::Value;

use crate::process::{Run, cargo};
use crate::{paths, setup};

pub const PLUGIN: &str = "kubectl-mountwatch";
pub const TESTS: &str = "mountwatch-tests";
const STATIC: &str = "-Ctarget-feature=+crt-static";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Target {
    Host,
    Arm64,
}

impl Target {
    pub fn triple(self) -> String {
        format!("{}-unknown-linux-gnu", if self == Self::Arm64 { "aarch64" } else { env::consts::ARCH })
    }
}

#[derive(Clone, Copy)]
enum Profile {
    Dev,
    Release,
}

/// The executables of one build, by the name of their cargo target.
pub struct Programs(BTreeMap<String, Program>);

#[derive(Debug, PartialEq)]
struct Program {
    path: PathBuf,
    is_test: bool,
}

impl Programs {
    pub fn get(&self, name: &str) -> Result<&Path> {
        self.find(name).with_context(|| format!("cargo built no program named {name}"))
    }

    pub fn find(&self, name: &str) -> Option<&Path> {
        self.0.get(name).map(|program| program.path.as_path())
    }

    pub fn test_binaries(&self) -> impl Iterator<Item = (&str, &Path)> {
        let tests = self.0.iter().filter(|(_, program)| program.is_test);
        tests.map(|(name, program)| (name.as_str(), program.path.as_path()))
    }

    fn built_by(cargo: &mut Command) -> Result<Self> {
        Ok(Self::from_cargo_messages(&cargo.read()?))
    }

    fn from_cargo_messages(messages: &str) -> Self {
        let program = |message: Value| {
            let (path, is_test) =
                (message["executable"].as_str()?.into(), message["profile"]["test"] == true);
            Some((message["target"]["name"].as_str()?.to_owned(), Program { path, is_test }))
        };
        Self(messages.lines().filter_map(|line| program(serde_json::from_str(line).ok()?)).collect())
    }
}

/// The static release build of the agent, or the binary that STAGE_AGENT names.
pub fn agent(target: Target) -> Result<PathBuf> {
    if let Some(prebuilt) = prebuilt("STAGE_AGENT")? {
        return Ok(prebuilt);
    }
    setup::toolchain::for_probes()?;
    static_release("mountwatch", target)
}

/// A quick build of the kubectl plugin, or the binary that STAGE_PLUGIN names.
pub fn plugin() -> Result<PathBuf> {
    if let Some(prebuilt) = prebuilt("STAGE_PLUGIN")? {
        return Ok(prebuilt);
    }
    let programs = compile(cargo().args(["build", "--package", PLUGIN]), Target::Host, Profile::Dev)?;
    Ok(programs.get(PLUGIN)?.to_owned())
}

fn prebuilt(variable: &str) -> Result<Option<PathBuf>> {
    let Some(prebuilt) = paths::from_env(variable) else { return Ok(None) };
    ensure!(prebuilt.is_file(), "{variable} names {}, which is not a file", prebuilt.display());
    Ok(Some(prebuilt))
}

/// The program of a package, as it is shipped.
pub fn static_release(package: &str, target: Target) -> Result<PathBuf> {
    let mut cargo = cargo();
    cargo.args(["rustc", "--package", package, "--bin", package]);
    // Only the last step gets the flag, so every library is shared with a plain `cargo build --release`.
    configure(&mut cargo, target, Profile::Release)?.args(["--", STATIC]);
    let built = Programs::built_by(&mut cargo)?;

    // A plain build puts its own program in the same place. The rename spares an earlier copy that still runs.
    let directory = paths::created(paths::target().join("static").join(target.triple()))?;
    let copy = tempfile::NamedTempFile::new_in(&directory)?.into_temp_path();
    fs::copy(built.get(package)?, &copy)?;
    copy.persist(directory.join(package))?;
    Ok(directory.join(package))
}

/// Writes PROGRAM/man and PROGRAM/completions in the directory, for the agent and the plugin.
pub fn manuals(directory: &Path) -> Result<()> {
    setup::toolchain::for_probes()?;
    cargo().args(["run", "--package", "mountwatch", "--example", "manual", "--"]).arg(directory).run()
}

/// The package and the crates that it links on a platform, each as `NAME vVERSION`.
pub fn dependencies(package: &str, triple: &str) -> Result<BTreeSet<String>> {
    let tree = cargo()
        .args(["tree", "--locked", "--edges=normal,no-proc-macro", "--prefix=none"])
        .args(["--package", package, "--target", triple])
        .read()?;
    Ok(tree.lines().map(|line| line.split(' ').take(2).collect::<Vec<_>>().join(" ")).collect())
}

/// The test binaries and their `actor`.
pub fn tests(target: Target) -> Result<Programs> {
    // A cross build compiles the standard library too, which emulation needs optimised.
    let profile = if target == Target::Host { Profile::Dev } else { Profile::Release };
    let arguments = ["test", "--no-run", "--package", TESTS, "--test", "*"];
    // Tests always unwind. An `actor` that aborts would need a second standard library in the same build.
    compile(cargo().args(arguments).env("CARGO_PROFILE_RELEASE_PANIC", "unwind"), target, profile)
}

/// The demo and the `actor` that it starts, built as quickly as they can be.
pub fn demo() -> Result<Programs> {
    compile(staging_program("demo").arg("--no-default-features"), Target::Host, Profile::Dev)
}

/// The benchmark and the `actor` that it starts.
pub fn bench() -> Result<Programs> {
    compile(&mut staging_program("bench"), Target::Host, Profile::Release)
}

fn staging_program(name: &str) -> Command {
    let mut cargo = cargo();
    cargo.args(["build", "--package", TESTS, "--bin", "actor", "--bin", name]);
    cargo
}

fn compile(cargo: &mut Command, target: Target, profile: Profile) -> Result<Programs> {
    Programs::built_by(configure(cargo, target, profile)?)
}

fn configure(cargo: &mut Command, target: Target, profile: Profile) -> Result<&mut Command> {
    if let Profile::Release = profile {
        cargo.arg("--release");
    }
    if target == Target::Arm64 {
        setup::toolchain::for_arm64()?;
        // Building the standard library works where rustup cannot add a target.
        cargo
            .args(["--target", &target.triple(), "-Zbuild-std=std,panic_abort"])
            .env("RUSTC_BOOTSTRAP", "1")
            .env("CC_aarch64_unknown_linux_gnu", "aarch64-linux-gnu-gcc")
            .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc")
            .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS", STATIC);
    }
    Ok(cargo.arg("--message-format=json-render-diagnostics"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_executables_are_taken_from_cargo_messages() {
        let programs = Programs::from_cargo_messages(
            r#"{"reason":"compiler-artifact","target":{"name":"libc"},"executable":null}
               a line from a procedural macro
               {"reason":"compiler-artifact","target":{"name":"live"},"profile":{"test":true},"executable":"/t/live-1f"}
               {"reason":"build-finished","success":true}"#,
        );
        let live = Program { path: "/t/live-1f".into(), is_test: true };
        assert_eq!(programs.0, BTreeMap::from([("live".into(), live)]));
    }
}
