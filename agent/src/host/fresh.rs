//! A value that is read again on demand, but never so often that reading it becomes a cost.

use std::time::Instant;

/// Reading takes at most one part in this many of the time.
const COST_RATIO: u32 = 20;

pub struct Fresh<T>(Option<(T, Instant)>);

impl<T> Default for Fresh<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Clone> Fresh<T> {
    pub fn get(&mut self, read: impl FnOnce() -> T) -> T {
        self.expire();
        let (value, _) = self.0.get_or_insert_with(|| {
            let start = Instant::now();
            let value = read();
            (value, Instant::now() + (start.elapsed() * COST_RATIO).min(std::time::Duration::from_secs(10)))
        });
        value.clone()
    }

    /// Frees the value if it is too old to be used again.
    pub fn expire(&mut self) {
        self.0.take_if(|(_, until)| *until <= Instant::now());
    }
}
