//! Finds the process behind a flood of mount calls.

use crate::model::{Moment, snapshot::Churn};
use std::{collections::HashMap, time::Duration};

const WINDOW: Duration = Duration::from_secs(2);
const MAX_CALLERS: usize = 1024;
/// Fewer calls than this in one window are normal.
const FLOOD: u64 = 200;

#[derive(Default)]
pub struct Counter {
    opened: Moment,
    by_process: HashMap<u32, u64>,
    total: u64,
    /// The result for the last full window.
    last: Option<Churn>,
}

impl Counter {
    pub fn count(&mut self, pid: u32, time: Moment) {
        self.roll(time);
        self.total += 1;
        if self.by_process.len() < MAX_CALLERS || self.by_process.contains_key(&pid) {
            *self.by_process.entry(pid).or_default() += 1;
        }
    }

    /// Returns the process that made most of the recent calls, if they were a flood.
    pub fn busiest(&mut self, now: Moment) -> Option<Churn> {
        self.roll(now);
        self.verdict(now).or(self.last.clone())
    }

    fn verdict(&self, now: Moment) -> Option<Churn> {
        let (pid, calls) = self.by_process.iter().max_by_key(|(_, calls)| **calls)?;
        (*calls >= FLOOD && calls * 2 > self.total).then_some(Churn {
            pid: *pid,
            calls: *calls,
            window: now - self.opened,
        })
    }

    fn roll(&mut self, now: Moment) {
        if now - self.opened >= WINDOW {
            let last = self.verdict(now).filter(|churn| churn.window < 2 * WINDOW);
            *self = Self { opened: now, last, ..Self::default() };
        }
    }
}
