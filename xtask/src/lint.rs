//! The checks that read the code without running it.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::process::{Run, cargo};
use crate::{build, chart, imports, paths, setup};

const LAPTOPS: [&str; 2] = ["aarch64-apple-darwin", "x86_64-pc-windows-msvc"];

/// The checks that take seconds come before clippy and the tools that it needs.
pub fn all() -> Result<()> {
    set_up_quick_checks()?;
    cargo().args(["fmt", "--all", "--check"]).run()?;
    imports::check(&paths::workspace().join("agent/src"))?;
    shellcheck()?;
    Command::new(setup::conda::biome()?)
        .args(["lint", "--error-on-warnings", "agent/src"])
        .current_dir(paths::workspace())
        .run()?;
    chart::lint()?;
    plugin_is_portable()?;
    set_up()?;
    cargo().args(["clippy", "--locked", "--workspace", "--all-targets", "--", "-D", "warnings"]).run()?;
    clippy_on_probes()
}

pub fn set_up() -> Result<()> {
    set_up_quick_checks()?;
    setup::toolchain::for_probes()?;
    setup::apt::install(&["g++"])
}

fn set_up_quick_checks() -> Result<()> {
    setup::toolchain::for_lints()?;
    setup::conda::helm()?;
    setup::conda::biome()?;
    setup::apt::install(&["git", "shellcheck"])
}

fn shellcheck() -> Result<()> {
    let scripts = Command::new("git")
        .args(["ls-files", "-z", "--cached", "--others", "--exclude-standard", "*.sh", ".ci/run"])
        .current_dir(paths::workspace())
        .read()?;
    Command::new("shellcheck").args(scripts.split_terminator('\0')).current_dir(paths::workspace()).run()
}

/// Takes a minute, since it builds their standard libraries.
pub fn plugin_compiles_for_laptops() -> Result<()> {
    setup::toolchain::for_probes()?;
    LAPTOPS.iter().try_for_each(|triple| {
        cargo()
            .args(["check", "--locked", "--package", build::PLUGIN, "--target", triple, "-Zbuild-std=std"])
            .arg("--target-dir")
            .arg(paths::target().join("laptops"))
            .env("RUSTC_BOOTSTRAP", "1")
            .run()
    })
}

/// Nothing here can link for laptops, so this looks at what the plugin would link.
fn plugin_is_portable() -> Result<()> {
    const TIED_TO_A_SYSTEM: [&str; 5] = ["aya", "linux-raw-sys", "mountwatch", "nix", "syscalls"];
    for triple in LAPTOPS {
        for dependency in build::dependencies(build::PLUGIN, triple)? {
            let is_tied = dependency.split(' ').next().is_some_and(|name| TIED_TO_A_SYSTEM.contains(&name));
            ensure!(!is_tied, "the plugin depends on {dependency} for {triple}");
        }
    }
    Ok(())
}

/// The directory and the flags are those of agent/build.rs, so that `core` is built only once.
fn clippy_on_probes() -> Result<()> {
    let flags = format!("--cfg=bpf_target_arch=\"{}\"\x1f-Clink-arg=--btf", std::env::consts::ARCH);
    cargo()
        .args(["clippy", "--locked", "--package", "mountwatch-ebpf", "--features", "probes"])
        .args(["--target", "bpfel-unknown-none", "-Zbuild-std=core", "--profile", "probes"])
        .arg("--target-dir")
        .arg(paths::target().join("bpf"))
        .args(["--", "-D", "warnings"])
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags)
        .run()
}
