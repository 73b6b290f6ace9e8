//! A value behind a lock, for whose changes threads can wait.

use crate::util::lock;
use std::{
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

#[derive(Default)]
pub struct Watched<T> {
    value: Mutex<T>,
    changed: Condvar,
}

impl<T> Watched<T> {
    /// Wakes nobody.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        lock(&self.value)
    }

    pub fn change<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.lock());
        self.changed.notify_all();
        result
    }

    /// Whether it came to hold before the deadline.
    pub fn wait(&self, deadline: Instant, holds: impl Fn(&T) -> bool) -> bool {
        let limit = deadline.saturating_duration_since(Instant::now());
        let waited = self.changed.wait_timeout_while(self.lock(), limit, |value| !holds(value));
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }
}
