//! Caches a value and reads it again on demand, but limits the share of time that the reads take.

use std::time::{Duration, Instant};

/// Reads take at most 1/`COST_RATIO` of the time.
const COST_RATIO: u32 = 20;
/// Eager reads may exceed that budget by this much.
const BURST: Duration = Duration::from_secs(2);
const OLDEST: Duration = Duration::from_secs(30);

pub struct Fresh<T>(Option<(T, Instant)>);

impl<T> Default for Fresh<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Clone> Fresh<T> {
    pub fn get(&mut self, read: impl FnOnce() -> T) -> T {
        self.0.take_if(|(_, until)| *until <= Instant::now());
        let start = Instant::now();
        self.0.get_or_insert_with(|| (read(), until(start))).0.clone()
    }

    /// Reads again at once, unless the budget is used up. Use this for a value that may have just changed.
    pub fn get_eagerly(&mut self, read: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let debt =
            self.0.as_ref().map_or(Duration::ZERO, |(_, until)| until.saturating_duration_since(start));
        self.0.take_if(|_| debt < BURST);
        self.0.get_or_insert_with(|| (read(), until(start) + debt)).0.clone()
    }
}

/// Returns the expiry time of a value whose read began at `start` and has just ended.
pub fn until(start: Instant) -> Instant {
    Instant::now() + (start.elapsed() * COST_RATIO).min(OLDEST)
}
