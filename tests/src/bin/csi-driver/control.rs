//! Follows the orders that a test leaves in a shared directory.
//!
//! While `HANDLE.METHOD` exists, that call obeys it. Calls are logged in `HANDLE.calls`. While `DRIVER.crash`
//! exists, the driver does not start.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::exit;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, bail};

const DIRECTORY: &str = "/control";

/// The file holds the exit code.
pub fn crash_if_told(driver: &str) {
    if let Some(code) = fs::read_to_string(file(driver, "crash")).ok().and_then(|code| code.parse().ok()) {
        exit(code);
    }
}

/// Does the work of a call. The order `skip` claims success, `fail MESSAGE` fails, and any other waits.
pub fn obey(handle: &str, method: &str, work: impl FnOnce() -> Result<()>) -> Result<Vec<u8>> {
    note(handle, &format!("{method} began"))?;
    loop {
        let Ok(order) = fs::read_to_string(file(handle, method)) else { break work()? };
        match order.strip_prefix("fail ") {
            Some(message) => bail!("{message}"),
            None if order == "skip" => break,
            None => sleep(Duration::from_millis(500)),
        }
    }
    note(handle, &format!("{method} ended"))?;
    Ok(Vec::new())
}

pub fn note(handle: &str, line: &str) -> Result<()> {
    let mut calls = File::options().create(true).append(true).open(file(handle, "calls"))?;
    Ok(calls.write_all(format!("{line}\n").as_bytes())?)
}

fn file(name: &str, extension: &str) -> PathBuf {
    Path::new(DIRECTORY).join(format!("{name}.{extension}"))
}
