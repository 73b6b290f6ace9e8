//! Keeps recent samples of the counters that show progress.

use crate::model::{Moment, snapshot::Progress};
use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

const SAMPLES: u32 = 32;

/// A counter's key is what it counts, and the number of its device, connection or process.
pub type Counter = (&'static str, u64);

pub struct History {
    window: Duration,
    series: HashMap<Counter, Series>,
}

#[derive(Default)]
struct Series {
    /// Each sample holds the first value and all increases since.
    samples: VecDeque<(Moment, u64)>,
    raw: u64,
    total: u64,
    sampled: bool,
    sampled_at: Option<Moment>,
    grew_after: Option<Moment>,
}

impl History {
    /// Work counts as progressing if it moved within about one timeout.
    pub fn new(timeout: Duration) -> Self {
        Self {
            window: timeout.clamp(Duration::from_secs(2), Duration::from_secs(30)),
            series: HashMap::new(),
        }
    }

    pub fn sample(&mut self, counter: Counter, now: Moment, value: u64) -> Progress {
        let series = self.series.entry(counter).or_default();
        let previous = series.sampled_at.replace(now);
        if value > series.raw {
            series.grew_after = previous;
        }
        // A counter that is reset must not cancel earlier progress.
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

    /// Gives the time of the last sample before the counter's latest increase.
    pub fn grew_after(&self, counter: Counter) -> Option<Moment> {
        self.series.get(&counter)?.grew_after
    }

    pub fn forget_unsampled(&mut self) {
        self.series.retain(|_, series| std::mem::take(&mut series.sampled));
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
            history.sample(("bytes", 1), Moment(second * 1_000_000_000), value).gain()
        };
        assert_eq!((0..).zip(values).map(sample).collect::<Vec<_>>(), [0, 4, 4, 4, 0, 0]);
        assert_eq!(history.grew_after(("bytes", 1)), Some(Moment(0)));
    }
}
