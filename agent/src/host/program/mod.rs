//! Finds out which program a process runs, and from which image, without running anything.

mod container;
mod go;
mod packages;
mod root;

pub use container::container_of;

use super::MountTable;
use crate::{
    model::{GoBuild, Package, Text},
    util::{Unavailable, on_worker},
};
use root::Root;
use std::{os::unix::ffi::OsStringExt, sync::Arc};

/// Reads a link such as `exe` or `fd/1`. The kernel makes the path from memory, and asks no filesystem.
pub fn link_of(pid: u32, name: &str) -> Result<Text, Unavailable> {
    let path = format!("/proc/{pid}/{name}");
    on_worker("link", &pid.to_ne_bytes(), move || {
        Ok(std::fs::read_link(path)?.into_os_string().into_vec().into())
    })
}

/// Returns `None` if the executable was not built by Go. `mounts` is the process's own table.
pub fn go_build(
    pid: u32,
    executable: &Text,
    mounts: &Arc<MountTable>,
) -> Result<Option<GoBuild>, Unavailable> {
    let (root, executable) = (Root::of(pid, mounts)?, executable.clone());
    on_worker("executable", &pid.to_ne_bytes(), move || Ok(go::build(&root.file(&executable)?)))
}

/// Returns `None` if no package in the process's own root has the executable.
pub fn package(
    pid: u32,
    executable: &Text,
    mounts: &Arc<MountTable>,
) -> Result<Option<Package>, Unavailable> {
    let (root, executable) = (Root::of(pid, mounts)?, executable.clone());
    on_worker("packages", &pid.to_ne_bytes(), move || Ok(packages::owner(&root, executable.as_str())))
}
