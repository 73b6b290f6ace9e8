//! Provides a locked value that threads can wait on.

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
    /// Locks the value without waking any waiter.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        lock(&self.value)
    }

    pub fn change<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.lock());
        self.changed.notify_all();
        result
    }

    /// Waits until `holds` is true. Returns false if the deadline passes first.
    pub fn wait(&self, deadline: Instant, holds: impl Fn(&T) -> bool) -> bool {
        let limit = deadline.saturating_duration_since(Instant::now());
        let waited = self.changed.wait_timeout_while(self.lock(), limit, |value| !holds(value));
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }
}
