//! Defines monotonic time, converts it to wall-clock time, and formats durations for people.

use serde::{Deserialize, Serialize};
use std::{
    fmt,
    ops::{Add, Sub},
    time::{Duration, SystemTime},
};

/// RFC 3339 ends with the year 9999, but a bundle can hold any time.
const LAST_OF_RFC_3339: Duration = Duration::from_secs(253_402_300_799);

/// Nanoseconds on `CLOCK_MONOTONIC`, which the probes use too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Moment(pub u64);

impl Add<Duration> for Moment {
    type Output = Self;
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

impl Sub for Moment {
    type Output = Duration;
    /// Returns zero if `earlier` is in fact later.
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// One instant on both clocks. Convert with a recent `Clock`, so that times stay right after the wall clock
/// is set.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Clock {
    pub now: Moment,
    pub wall: SystemTime,
}

impl Clock {
    pub fn wall_time(&self, moment: Moment) -> SystemTime {
        let earlier = self.wall.checked_sub(self.now - moment);
        earlier
            .and_then(|time| time.checked_add(moment - self.now))
            .unwrap_or(self.wall)
            .clamp(SystemTime::UNIX_EPOCH, SystemTime::UNIX_EPOCH + LAST_OF_RFC_3339)
    }

    /// A time before the node booted becomes the time of the boot.
    pub fn moment(&self, time: SystemTime) -> Moment {
        match self.wall.duration_since(time) {
            Ok(ago) => Moment(self.now.0.saturating_sub(ago.as_nanos().try_into().unwrap_or(u64::MAX))),
            Err(ahead) => self.now + ahead.duration(),
        }
    }

    pub fn rfc3339(&self, moment: Moment) -> String {
        humantime::format_rfc3339_micros(self.wall_time(moment)).to_string()
    }
}

/// Shows a duration with two or three significant digits.
pub struct HumanDuration(pub Duration);

impl fmt::Display for HumanDuration {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (seconds, millis) = (self.0.as_secs(), self.0.as_secs_f64() * 1e3);
        out.pad(&match seconds {
            0 if millis < 10.0 => format!("{millis:.2}ms"),
            0 => format!("{millis:.0}ms"),
            1..60 => format!("{:.1}s", self.0.as_secs_f64()),
            60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
            _ => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        })
    }
}

/// Formats a count, such as `1 thread`, `2 threads` or `2 processes`.
pub fn plural(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        count if noun.ends_with('s') => format!("{count} {noun}es"),
        count => format!("{count} {noun}s"),
    }
}
