//! Small tools that any module may import: the clock, a bounded queue, a lock and worker threads.

mod clock;
pub mod fresh;
mod queue;
mod workers;

pub use clock::{clock, now};
pub use fresh::Fresh;
pub use queue::Queue;
pub use workers::{Unavailable, on_worker};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A release build aborts on a panic, so a poisoned lock is no reason for another.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn sha256_hex(text: &str) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
