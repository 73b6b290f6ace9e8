//! Installs Debian packages on this machine.

use std::env;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::paths;
use crate::process::{Run, as_root, find};

/// Set by someone who has installed the packages' equivalents in another way.
const OPT_OUT: &str = "XTASK_NO_APT";

pub fn install(packages: &[&str]) -> Result<()> {
    if env::var_os(OPT_OUT).is_some() {
        return Ok(());
    }
    ensure!(
        find("apt-get").is_some(),
        "this machine has no apt. Install its equivalents of these Debian packages, then set {OPT_OUT}=1: {}",
        packages.join(" ")
    );
    let listing = Command::new("dpkg-query")
        .args(["--show", "--showformat=${Package} ${db:Status-Status}\n"])
        .read()?;
    let missing = not_installed(packages, &listing);
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("xtask: installing with apt, as root: {}", missing.join(" "));
    let script = paths::workspace().join("xtask/src/setup/apt-install.sh");
    as_root(Command::new("sh").arg(script).args(&missing))?.run().with_context(|| {
        format!("apt did not install the packages; if you have their equivalents, set {OPT_OUT}=1")
    })
}

fn not_installed<'a>(packages: &[&'a str], listing: &str) -> Vec<&'a str> {
    let installed: Vec<_> = listing.lines().filter_map(|line| line.strip_suffix(" installed")).collect();
    packages.iter().copied().filter(|package| !installed.contains(package)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removed_and_half_installed_packages_count_as_missing() {
        let listing = "cpio installed\nkmod config-files\nfuse3 half-installed\ngit-man installed\n";
        assert_eq!(not_installed(&["cpio", "kmod", "fuse3", "git"], listing), ["kmod", "fuse3", "git"]);
    }
}
