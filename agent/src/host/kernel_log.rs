//! The recent lines of the kernel log.

use crate::model::{Moment, Text};
use rustix::{
    fs::{Mode, OFlags, open},
    io::{Errno, read},
};
use std::{collections::VecDeque, io, os::fd::OwnedFd};

const MAX_LINES: usize = 1024;
const MAX_LINE_BYTES: usize = 300;
/// So that a flood cannot hold up a diagnosis.
const MAX_READS: usize = 50_000;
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

    /// The last few lines since `since` in which `name` stands as a word, oldest first.
    pub fn about(&self, name: &Text, since: Moment) -> Vec<Text> {
        let is_about = |line: &Text| {
            let mut words = line.as_bytes().split(|byte| b" (),'\"[]".contains(byte));
            words.any(|word| word.strip_suffix(b":").unwrap_or(word) == name.as_bytes())
        };
        let recent = self.lines.iter().rev().take_while(|(time, _)| *time >= since);
        let mut lines: Vec<_> = recent
            .filter(|(_, line)| is_about(line))
            .take(LINES_OF_EVIDENCE)
            .map(|(_, line)| line.clone())
            .collect();
        lines.reverse();
        lines
    }
}

/// `PRIORITY,SEQUENCE,MICROSECONDS,FLAGS;TEXT`. Lines that a process wrote have a facility, and are left out.
fn parse(record: &[u8]) -> Option<(Moment, Text)> {
    let (head, rest) = record.split_at(record.iter().position(|byte| *byte == b';')?);
    let mut numbers = str::from_utf8(head).ok()?.split(',').map(str::parse::<u64>);
    let (priority, micros) = (numbers.next()?.ok()?, numbers.nth(1)?.ok()?);
    let text = rest[1..].split(|byte| *byte == b'\n').next()?;
    (priority < 8)
        .then(|| (Moment(micros.saturating_mul(1000)), text[..text.len().min(MAX_LINE_BYTES)].into()))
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
