//! Finds and runs other programs, as root where that is needed.

use std::env;
use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::paths;

/// Prefixes of the variables that must survive sudo.
const KEPT_BY_SUDO: [&str; 5] = ["MOUNTWATCH_", "OTEL_", "RUST_", "STAGE_", "NO_COLOR"];

pub trait Run {
    /// Runs the command, and fails unless it succeeds.
    fn run(&mut self) -> Result<()>;
    /// Like `run`, but returns the standard output.
    fn read(&mut self) -> Result<String>;
    /// Runs the command silently, and says whether it succeeded.
    fn succeeds(&mut self) -> bool;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot run `{}`", describe(self)))?;
        ensure!(status.success(), "`{}` failed with {status}", describe(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("cannot run `{}`", describe(self)))?;
        ensure!(output.status.success(), "`{}` failed with {}", describe(self), output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn succeeds(&mut self) -> bool {
        self.output().is_ok_and(|output| output.status.success())
    }
}

fn describe(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}

/// Looks on PATH, and in the `sbin` directories that Debian leaves off an ordinary user's PATH.
pub fn find(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .map(|directory| directory.join(program))
        .find(|path| path.is_file())
}

pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(paths::workspace());
    // `cargo run` describes xtask in these. Build scripts that watch them (ring's does) would run again
    // whenever a build through xtask follows a plain one.
    for name in variables_starting_with(&["CARGO_PKG_", "CARGO_MANIFEST_"]) {
        cargo.env_remove(name);
    }
    cargo
}

fn variables_starting_with(prefixes: &[&str]) -> impl Iterator<Item = String> {
    env::vars_os()
        .filter_map(|(name, _)| name.into_string().ok())
        .filter(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)))
}

/// The same program, arguments and variables, behind sudo unless this is root already.
pub fn as_root(command: &Command) -> Result<Command> {
    let variables = || command.get_envs().filter_map(|(name, value)| Some((name, value?)));
    let mut privileged = if rustix::process::geteuid().is_root() {
        Command::new(command.get_program())
    } else {
        let sudo = find("sudo").with_context(|| {
            format!("{} needs root, and there is no sudo: run this as root", command.get_program().display())
        })?;
        // By name, since values such as OTLP headers are secret and arguments are public.
        let mut kept: Vec<_> = variables_starting_with(&KEPT_BY_SUDO).collect();
        kept.extend(variables().map(|(name, _)| name.to_string_lossy().into_owned()));
        let mut sudo = Command::new(sudo);
        if !kept.is_empty() {
            sudo.arg(format!("--preserve-env={}", kept.join(",")));
        }
        sudo.arg("--").arg(command.get_program());
        sudo
    };
    privileged.args(command.get_args()).envs(variables());
    Ok(privileged)
}

/// Replaces xtask with the command, so that signals and the exit status are the command's own.
pub fn become_as_root(command: &Command) -> Result<()> {
    Err(as_root(command)?.exec()).with_context(|| format!("cannot run `{}`", describe(command)))
}
