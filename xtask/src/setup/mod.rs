//! Installs what a task needs and this machine lacks.

pub mod apt;
pub mod conda;
pub mod emulator;
mod micromamba;
pub mod prometheus;
pub mod toolchain;
pub mod unpack;

use std::fs;

use anyhow::{Context, Result};

use crate::paths;

/// The Debian packages with which the tests, the demo and the benchmark stage faults.
pub fn staging_packages() -> Result<()> {
    let path = paths::workspace().join("tests/packages.txt");
    let list = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    apt::install(&package_names(&list))
}

/// The browser in which a test opens the report. The demo and the guests do without it.
pub fn browser() -> Result<()> {
    apt::install(&["chromium", "chromium-driver"])
}

fn package_names(list: &str) -> Vec<&str> {
    list.lines().filter_map(|line| line.split('#').next()).flat_map(str::split_whitespace).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_and_blank_lines_name_no_package() {
        assert_eq!(package_names("# daemons\nbindfs  # small\n\nfuse3\n"), ["bindfs", "fuse3"]);
    }
}
