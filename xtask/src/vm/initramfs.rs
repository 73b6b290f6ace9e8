//! Packs a guest's start-up scripts, its first modules and its job into an initramfs.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{Image, Job};
use crate::paths::created;
use crate::process::Run;

/// Enough to reach the shared directories. The kernel loads the rest on demand, as on a node.
const FIRST_MODULES: [&str; 5] = ["virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay"];

pub fn pack(image: &Image, job: &Job, variables: &[(&str, String)], scratch: &Path) -> Result<PathBuf> {
    let tree = created(scratch.join("tree"))?;
    fs::write(tree.join("init"), include_str!("init.sh"))?;
    fs::set_permissions(tree.join("init"), Permissions::from_mode(0o755))?;
    fs::copy(image.busybox(), created(tree.join("bin"))?.join("busybox"))?;

    let modules = created(tree.join("modules"))?;
    for (position, module) in image.module_files(&FIRST_MODULES)?.iter().enumerate() {
        let plain = File::create(modules.join(format!("{position:02}.ko")))?;
        Command::new("xz").args(["--decompress", "--stdout", "--force"]).arg(module).stdout(plain).run()?;
    }

    let bin = created(tree.join("stage/bin"))?;
    for (name, file) in &job.programs {
        fs::copy(file, bin.join(name)).with_context(|| format!("cannot copy {}", file.display()))?;
    }
    let mut exports = String::new();
    for (name, value) in variables {
        exports += &format!("export {name}={}\n", shlex::try_quote(value)?);
    }
    fs::write(tree.join("stage/variables"), exports)?;
    fs::write(tree.join("stage/supervise.sh"), include_str!("supervise.sh"))?;
    fs::write(tree.join("stage/job.sh"), &job.script)?;

    let archive = scratch.join("initramfs.cpio");
    Command::new("sh")
        .args(["-c", "find . | cpio --create --format=newc --owner=0:0 --quiet"])
        .current_dir(tree)
        .stdout(File::create(&archive)?)
        .run()?;
    Ok(archive)
}
