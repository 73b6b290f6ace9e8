//! Recent samples of progress counters.

use super::transfers::{Bytes, Transfers};
use crate::{
    kernel::Activity,
    model::{
        Device, Moment,
        snapshot::{Progress, RpcKind},
    },
};
use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

const SAMPLES: u32 = 32;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Counter {
    FuseAnswers(Device),
    Completions(Device),
    Replies(u64),
    RpcCalls(Device, RpcKind),
    Bytes(u32),
    Written(u32),
    Uploaded(u32),
    Answers(u32),
    AnsweredBytes(u32),
    Cpu(u32),
}

pub struct History {
    window: Duration,
    series: HashMap<Counter, Series>,
    /// By process.
    transfers: HashMap<u32, Transfers>,
}

#[derive(Default)]
struct Series {
    /// Each holds the first value and all increases since.
    samples: VecDeque<(Moment, u64)>,
    raw: u64,
    total: u64,
    sampled: bool,
}

impl History {
    /// Work counts as progressing if it moved within about one timeout.
    pub fn new(timeout: Duration) -> Self {
        Self {
            window: timeout.clamp(Duration::from_secs(2), Duration::from_secs(30)),
            series: HashMap::new(),
            transfers: HashMap::new(),
        }
    }

    pub fn sample(&mut self, counter: Counter, now: Moment, value: u64) -> Progress {
        let series = self.series.entry(counter).or_default();
        // A counter that starts again must not cancel what was done before.
        series.total += value.saturating_sub(std::mem::replace(&mut series.raw, value));
        series.sampled = true;
        let after = (now, series.total);
        while series.samples.get(1).is_some_and(|(time, _)| now - *time >= self.window) {
            series.samples.pop_front();
        }
        if series.samples.back().is_none_or(|(time, _)| now - *time >= self.window / SAMPLES) {
            series.samples.push_back(after);
        }
        Progress { before: series.samples.front().copied().unwrap_or(after), after }
    }

    /// The bytes that a process has moved since it was first sampled.
    pub fn transfers(&mut self, pid: u32, now: Moment, activity: &Activity) -> Bytes {
        self.transfers.entry(pid).or_default().sample(now, activity)
    }

    pub fn forget_unsampled(&mut self) {
        self.series.retain(|_, series| std::mem::take(&mut series.sampled));
        self.transfers.retain(|pid, _| self.series.contains_key(&Counter::Bytes(*pid)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_fades_after_a_window() {
        let mut history = History::new(Duration::from_secs(3));
        let values = [5, 9, 2, 2, 2, 2];
        let sample = |(second, value): (u64, u64)| {
            history.sample(Counter::Bytes(1), Moment(second * 1_000_000_000), value).gain()
        };
        assert_eq!((0..).zip(values).map(sample).collect::<Vec<_>>(), [0, 4, 4, 4, 0, 0]);
    }
}
