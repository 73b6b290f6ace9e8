//! Fetches from conda-forge what Debian and rustup do not supply.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::micromamba;
use crate::paths;
use crate::process::{Run, find};

const KUBERNETES_VERSION: &str = "1.34.3";

pub fn helm() -> Result<PathBuf> {
    Ok(fetch("kubernetes-helm", "4.2.0")?.join("bin/helm"))
}

/// The linter of the report's style sheet.
pub fn biome() -> Result<PathBuf> {
    Ok(fetch("biome", "2.4.10")?.join("bin/biome"))
}

pub fn kubectl() -> Result<PathBuf> {
    Ok(fetch("kubernetes-client", KUBERNETES_VERSION)?.join("bin/kubectl"))
}

pub fn kubelet() -> Result<PathBuf> {
    Ok(fetch("kubernetes-node", KUBERNETES_VERSION)?.join("bin/kubelet"))
}

/// etcd, the API server, the controller manager and the scheduler.
pub fn control_plane() -> Result<Vec<PathBuf>> {
    let server = fetch("kubernetes-server", KUBERNETES_VERSION)?.join("bin");
    let mut programs = vec![fetch("etcd", "3.4.16")?.join("bin/etcd")];
    programs.extend(
        ["kube-apiserver", "kube-controller-manager", "kube-scheduler"].map(|name| server.join(name)),
    );
    Ok(programs)
}

/// The directory that holds otel-tui, the independent OTLP receiver of the tests.
pub fn test_tools() -> Result<PathBuf> {
    if let Some(directory) = find("otel-tui").as_deref().and_then(Path::parent) {
        return Ok(directory.to_owned());
    }
    Ok(fetch("otel-tui", "0.7.1").context("otel-tui is not on PATH")?.join("bin"))
}

/// Unpacks one package, without its dependencies, in the cache.
pub fn fetch(package: &str, version: &str) -> Result<PathBuf> {
    let entry = paths::cached(&format!("{package}-{version}"), |directory| {
        let micromamba = micromamba::program()?;
        eprintln!("xtask: fetching {package} {version} from conda-forge into the cache");
        let downloads = tempfile::tempdir_in(directory)?;
        Command::new(micromamba)
            .args(["create", "--yes", "--quiet", "--no-deps", "--always-copy"])
            .args(["--override-channels", "--channel", "conda-forge", "--root-prefix"])
            .arg(downloads.path())
            .arg("--prefix")
            .arg(directory.join("prefix"))
            .arg(format!("{package}={version}"))
            .run()
    })?;
    Ok(entry.join("prefix"))
}
