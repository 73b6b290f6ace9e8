//! Completes the Rust toolchain: bpf-linker, the library sources, the linters and the cross compiler.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{apt, conda};
use crate::paths;
use crate::process::{Run, as_root, cargo, find};

const BPF_LINKER_VERSION: &str = "0.13.0";
const SOURCES: &str = "lib/rustlib/src/rust";

pub fn for_probes() -> Result<()> {
    library_sources()?;
    bpf_linker()
}

pub fn for_lints() -> Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if !cargo().args([subcommand, "--version"]).succeeds() {
            add_component(component).with_context(|| format!("install {component} for this toolchain"))?;
        }
    }
    Ok(())
}

pub fn for_arm64() -> Result<()> {
    library_sources()?;
    apt::install(&["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])
}

fn add_component(component: &str) -> Result<()> {
    eprintln!("xtask: installing {component} with rustup");
    Command::new("rustup").args(["component", "add", component]).run()
}

fn rustc(arguments: &[&str]) -> Result<String> {
    Command::new(env::var_os("RUSTC").unwrap_or_else(|| "rustc".into())).args(arguments).read()
}

fn rustc_version(field: &str) -> Result<String> {
    let versions = rustc(&["-vV"])?;
    let value = versions.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(": "));
    Ok(value.with_context(|| format!("`rustc -vV` gives no {field}"))?.to_owned())
}

fn library_sources() -> Result<()> {
    let sysroot = PathBuf::from(rustc(&["--print", "sysroot"])?.trim_end());
    let destination = sysroot.join(SOURCES);
    // rustup can succeed for a toolchain other than this one, so look again afterwards.
    let present = || destination.join("library/core").is_dir();
    if present() || (add_component("rust-src").is_ok() && present()) {
        return Ok(());
    }
    let fetched = conda::fetch("rust-src", &rustc_version("release")?)
        .context("rustup could not add rust-src, which the probes are built with")?;
    eprintln!("xtask: copying rust-src to {}", destination.display());
    let mut copy = Command::new("cp");
    copy.args(["--recursive", "--no-target-directory"])
        .args([&fetched, &sysroot].map(|prefix| prefix.join("lib/rustlib/src")));
    if is_writable(&sysroot.join("lib/rustlib")) { copy.run() } else { as_root(&copy)?.run() }
}

fn is_writable(directory: &Path) -> bool {
    tempfile::tempfile_in(directory).is_ok()
}

/// bpf-linker reads rustc's bitcode, so it is built against the same major version of LLVM.
fn bpf_linker() -> Result<()> {
    if find("bpf-linker").is_some() || paths::cargo_home()?.join("bin/bpf-linker").is_file() {
        return Ok(());
    }
    let llvm = rustc_version("LLVM version")?;
    let major = llvm.split('.').next().unwrap_or(&llvm);
    apt::install(&[&format!("llvm-{major}-dev"), &format!("libpolly-{major}-dev")])
        .with_context(|| format!("bpf-linker is not installed, and building it needs LLVM {major}"))?;

    eprintln!("xtask: building bpf-linker {BPF_LINKER_VERSION} against LLVM {major}");
    let inherited = env::var_os("PATH").unwrap_or_default();
    let with_llvm_config =
        [PathBuf::from(format!("/usr/lib/llvm-{major}/bin"))].into_iter().chain(env::split_paths(&inherited));
    cargo()
        .args(["install", "bpf-linker", "--locked", "--version", BPF_LINKER_VERSION])
        .args(["--no-default-features", "--features", &format!("llvm-{major}")])
        // The shared LLVM library does nearly all of the linker's work, so optimising the rest gains little.
        .envs([("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0"), ("CARGO_PROFILE_RELEASE_DEBUG", "false")])
        .env("PATH", env::join_paths(with_llvm_config)?)
        .run()
}
