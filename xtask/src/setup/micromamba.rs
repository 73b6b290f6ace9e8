//! Finds micromamba, or installs it in the cache from a source that the user has chosen.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::apt;
use crate::paths;
use crate::process::{Run, find};

/// Names the file or the URL of a micromamba package. Debian has none, so there is no source to assume.
const ARCHIVE: &str = "XTASK_MICROMAMBA_ARCHIVE";
const PROGRAM: &str = "bin/micromamba";

pub fn program() -> Result<PathBuf> {
    if let Some(installed) = find("micromamba").or_else(|| paths::from_env("MAMBA_EXE")) {
        return Ok(installed);
    }
    // The cache renames a directory once it is filled, which a single static program survives.
    let entry = paths::cached("micromamba", |directory| {
        let prefix = directory.join("prefix");
        install(&prefix)?;
        let works = Command::new(prefix.join(PROGRAM)).arg("--version").succeeds();
        ensure!(works, "the micromamba that was fetched does not run on this machine");
        Ok(())
    })?;
    Ok(entry.join("prefix").join(PROGRAM))
}

fn install(prefix: &Path) -> Result<()> {
    if let Some(archive) = env::var_os(ARCHIVE).filter(|archive| !archive.is_empty()) {
        return unpack(&archive, prefix).with_context(|| format!("cannot take micromamba from {ARCHIVE}"));
    }
    let Some(manager) = find("conda").or_else(|| paths::from_env("CONDA_EXE")).or_else(|| find("mamba"))
    else {
        bail!(
            "this task needs micromamba, and neither conda nor mamba is here to install it. Set {ARCHIVE} to \
             the file or URL of micromamba's .tar.bz2 package, and run the task again. \"Micromamba \
             Installation\" in the Mamba manual gives the URL"
        );
    };
    eprintln!("xtask: fetching micromamba with {} into the cache", manager.display());
    Command::new(manager)
        .args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"])
        .arg(prefix)
        .arg("micromamba")
        .run()
}

fn unpack(archive: &OsStr, prefix: &Path) -> Result<()> {
    eprintln!("xtask: unpacking micromamba from {ARCHIVE} into the cache");
    apt::install(&["bzip2"])?;
    let download = tempfile::NamedTempFile::new()?;
    let file = if archive.to_string_lossy().contains("://") {
        apt::install(&["ca-certificates", "curl"])?;
        // `Run` would repeat the URL in its error, with any password that is in it.
        let status = Command::new("curl")
            .args(["--fail", "--location", "--silent", "--show-error", "--max-time", "600", "--output"])
            .arg(download.path())
            .arg("--url")
            .arg(archive)
            .status()
            .context("cannot run curl")?;
        ensure!(status.success(), "the download failed");
        download.path()
    } else {
        Path::new(archive)
    };
    Command::new("tar")
        .args(["--extract", "--force-local", "--no-same-owner", "--file"])
        .arg(file)
        .arg("--directory")
        .arg(paths::created(prefix.to_owned())?)
        .arg(PROGRAM)
        .run()
}
