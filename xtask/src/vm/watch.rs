//! Follows a running guest: relays its job's output, and turns a hang or a panic into a failure.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::{Guest, RunFiles};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const CONSOLE_LINES_SHOWN: usize = 100;

pub fn run(qemu: &mut Command, files: &RunFiles, limit: Duration) -> Result<()> {
    // An earlier run's files must not speak for this one.
    for file in [files.console(), files.job_output(), files.exit_status()] {
        fs::write(&file, "").with_context(|| format!("cannot write {}", file.display()))?;
    }
    let mut qemu = qemu.spawn().context("cannot start QEMU")?;
    let status = follow(&mut qemu, files, limit);
    // A guest with a stuck device may never finish powering off.
    qemu.kill()?;
    qemu.wait()?;
    let status = status.inspect_err(|_| show_console(files))?;
    ensure!(status == 0, "the guest's job ended with status {status}");
    Ok(())
}

fn follow(qemu: &mut Child, files: &RunFiles, limit: Duration) -> Result<u8> {
    let start = Instant::now();
    let mut output = File::open(files.job_output())?;
    let mut unsent = Vec::new();
    loop {
        // In this order, nothing that was written before the end is missed.
        let qemu_ended = qemu.try_wait()?;
        let status = fs::read_to_string(files.exit_status())?.trim().parse();
        output.read_to_end(&mut unsent)?;
        relay(&mut unsent, files.guest, status.is_ok() || qemu_ended.is_some())?;
        if let Ok(status) = status {
            return Ok(status);
        }
        if let Some(ended) = qemu_ended {
            bail!("the guest panicked or was stopped before its job ended (QEMU's {ended})");
        }
        ensure!(start.elapsed() < limit, "the guest hung: its job was not over after {} s", limit.as_secs());
        sleep(POLL_INTERVAL);
    }
}

/// Prints whole lines only, each with its guest's name, since guests run side by side.
fn relay(unsent: &mut Vec<u8>, guest: Guest, is_last: bool) -> io::Result<()> {
    let whole = unsent.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
    let text: Vec<_> = unsent.drain(..if is_last { unsent.len() } else { whole }).collect();
    String::from_utf8_lossy(&text).lines().try_for_each(|line| writeln!(io::stdout(), "[{guest}] {line}"))
}

fn show_console(files: &RunFiles) {
    let console = fs::read(files.console()).unwrap_or_default();
    let console = String::from_utf8_lossy(&console);
    let lines: Vec<_> = console.lines().collect();
    eprintln!("xtask: the end of the guest's console, from {}:", files.console().display());
    for line in &lines[lines.len().saturating_sub(CONSOLE_LINES_SHOWN)..] {
        eprintln!("  | {line}");
    }
}
