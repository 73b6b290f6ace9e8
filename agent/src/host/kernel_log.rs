//! Keeps the recent lines of the kernel log.

use crate::model::{Moment, Text, redact};
use rustix::{
    fs::{Mode, OFlags, open},
    io::{Errno, read},
};
use std::{collections::VecDeque, io, ops::RangeInclusive, os::fd::OwnedFd, time::Duration};

const MAX_LINES: usize = 1024;
const MAX_LINE_BYTES: usize = 300;
/// The limit keeps a flood of log lines from delaying a diagnosis.
const MAX_READS: usize = 50_000;
/// The log's clock can be read only to within a scheduler tick.
const CLOCK_SLACK: Duration = Duration::from_millis(25);
const LINES_OF_EVIDENCE: usize = 3;

pub struct KernelLog {
    file: OwnedFd,
    lines: VecDeque<(Moment, Text)>,
}

impl KernelLog {
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            file: open("/dev/kmsg", OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?,
            lines: VecDeque::new(),
        })
    }

    pub fn catch_up(&mut self) {
        let mut record = [0; 8192];
        for _ in 0..MAX_READS {
            match read(&self.file, &mut record) {
                Ok(length @ 1..) => self.lines.extend(parse(&record[..length])),
                // Some lines were overwritten.
                Err(Errno::PIPE) => {}
                _ => return,
            }
            if self.lines.len() > MAX_LINES {
                self.lines.pop_front();
            }
        }
    }

    /// Returns the recent lines that pass `test`, each with its time since boot. Kernel addresses are hidden.
    pub fn select(mut self, test: impl Fn(Moment, &str) -> bool) -> Vec<String> {
        self.catch_up();
        let hide = |word: &str| {
            let mut runs = word.split(|each: char| !each.is_ascii_hexdigit());
            if runs.any(|run| run.len() == 16 && run.starts_with("ff")) { "<address>" } else { word }
                .to_owned()
        };
        let lines = self
            .lines
            .iter()
            .map(|(time, line)| (time, line.to_string()))
            .filter(|(time, line)| !line.to_lowercase().contains("command line") && test(**time, line));
        let shown = |(time, line): (&Moment, String)| {
            format!(
                "[{:12.6}] {}",
                time.0 as f64 / 1e9,
                line.split(' ').map(hide).collect::<Vec<_>>().join(" ")
            )
        };
        lines.map(shown).collect()
    }

    /// Returns the last few distinct lines in `period` that have `name` as a word, oldest first.
    pub fn about(&self, name: &Text, period: RangeInclusive<Moment>) -> Vec<Text> {
        let is_about = |line: &Text| {
            let mut words = line.as_bytes().split(|byte| b" (),'\"[]".contains(byte));
            words.any(|word| word.strip_suffix(b":").unwrap_or(word) == name.as_bytes())
        };
        let is_within =
            |time: Moment| *period.start() <= time + CLOCK_SLACK && time <= *period.end() + CLOCK_SLACK;
        let mut lines: Vec<Text> = Vec::new();
        for (_, line) in self.lines.iter().rev().filter(|(time, line)| is_within(*time) && is_about(line)) {
            // The kernel logs a capacity change whenever a device is attached, right before the first try to
            // mount it.
            if lines.len() < LINES_OF_EVIDENCE
                && !lines.contains(line)
                && !line.as_str().contains("detected capacity change")
            {
                lines.push(line.clone());
            }
        }
        lines.reverse();
        lines
    }
}

/// Parses `PRIORITY,SEQUENCE,MICROSECONDS,FLAGS;TEXT`. Lines that a process wrote have a facility, and are
/// skipped.
fn parse(record: &[u8]) -> Option<(Moment, Text)> {
    let (head, rest) = record.split_at(record.iter().position(|byte| *byte == b';')?);
    let mut numbers = str::from_utf8(head).ok()?.split(',').map(str::parse::<u64>);
    let (priority, micros) = (numbers.next()?.ok()?, numbers.nth(1)?.ok()?);
    let text = rest[1..].split(|byte| *byte == b'\n').next()?;
    (priority < 8).then(|| {
        // A cut before the redaction could part a password from the `@` that marks it.
        let line = redact::log_line(text);
        (
            Moment(micros.saturating_mul(1000)),
            line.as_bytes()[..line.as_bytes().len().min(MAX_LINE_BYTES)].into(),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_kernels_own_lines_are_kept() {
        let line = parse(b"3,812,5000000,-;XFS (loop1): Shutting down; sorry\n SUBSYSTEM=block\n");
        assert_eq!(line, Some((Moment(5_000_000_000), "XFS (loop1): Shutting down; sorry".into())));
        assert_eq!(parse(b"12,813,5000001,-;XFS (loop1): forged\n"), None);
    }
}
