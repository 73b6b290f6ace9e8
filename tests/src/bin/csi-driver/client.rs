//! Stands in for the client of a storage service, which a driver runs to mount a volume.

use std::env;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

/// The service accepts the passwords that begin with this.
const ACCEPTED: &str = "valid";

/// Runs this program under the client's name. As with real clients, the password is part of an argument.
pub fn command(name: &str, password: &str, target: &str) -> Result<Command> {
    let program = Path::new("/bin").join(name);
    if !program.exists() {
        symlink(env::current_exe()?, &program)?;
    }
    let mut command = Command::new(program);
    command.args(["mount", &format!("redis://:{password}@metadata.invalid/1"), target]);
    Ok(command)
}

pub fn mount(address: &str, target: &str) -> Result<()> {
    let is_accepted = address.starts_with(&format!("redis://:{ACCEPTED}"));
    ensure!(is_accepted, "load setting: WRONGPASS invalid username-password pair");
    let status = Command::new("/bin/mount").args(["-t", "tmpfs", "store", target]).status()?;
    ensure!(status.success(), "mount failed: {status}");
    Ok(())
}
