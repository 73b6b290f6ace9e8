//! A value that is read again on demand, but never so often that reading it becomes a cost.

use std::time::{Duration, Instant};

/// Reading takes at most one part in this many of the time.
const COST_RATIO: u32 = 20;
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
}

/// Until when a value serves, whose reading began at `start` and has just ended.
pub fn until(start: Instant) -> Instant {
    Instant::now() + (start.elapsed() * COST_RATIO).min(OLDEST)
}
