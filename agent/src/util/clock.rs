//! Reads the monotonic clock, which the probes use too, and the wall clock.

use crate::model::{Clock, Moment};
use rustix::time::{ClockId, clock_gettime};
use std::time::{Duration, SystemTime};

/// Returns the time on the probes' clock.
pub fn now() -> Moment {
    let time = clock_gettime(ClockId::Monotonic);
    Moment(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// Reads both clocks. Their offset is constant until the wall clock is set. Cutting the offset to
/// milliseconds makes it equal in every reading, so a time such as an incident's start always prints the
/// same.
pub fn clock() -> Clock {
    let read = || (now(), SystemTime::now(), now());
    // An interruption makes a reading inexact, so use the faster of two readings.
    let [first, second] = [read(), read()];
    let (now, wall, _) = std::cmp::min_by_key(first, second, |(before, _, after)| *after - *before);
    let epoch = wall.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let excess = epoch.saturating_sub(Duration::from_nanos(now.0)).subsec_nanos() % 1_000_000;
    Clock { now, wall: wall - Duration::from_nanos(excess.into()) }
}
