//! Computes the time axis of a waterfall. Times are seconds since 1970, and stay finite for any bundle.

use std::time::SystemTime;

const MAX_SECONDS: f64 = 1e12;
const MIN_WIDTH: f64 = 0.001;
const MAX_STEPS: f64 = 5.0;

/// Each unit lists the steps that the axis may use.
const UNITS: [(f64, &str, &[f64]); 5] = [
    (0.001, "ms", &[1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0, 200.0, 500.0]),
    (1.0, "s", &[1.0, 2.0, 5.0, 10.0, 15.0, 30.0]),
    (60.0, "m", &[1.0, 2.0, 5.0, 10.0, 15.0, 30.0]),
    (3600.0, "h", &[1.0, 2.0, 3.0, 6.0, 12.0]),
    (86400.0, "d", &[1.0, 2.0, 5.0, 10.0, 30.0, 100.0]),
];

pub fn seconds(millis: f64) -> f64 {
    if millis.is_nan() { 0.0 } else { (millis / 1e3).clamp(0.0, MAX_SECONDS) }
}

pub fn since_epoch(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64().min(MAX_SECONDS)
}

pub fn parse(time: &str) -> Option<f64> {
    humantime::parse_rfc3339(time).ok().map(since_epoch)
}

/// Formats a time as `14:03:27.120`, in UTC.
pub fn time_of_day(time: f64) -> String {
    let millis = (time.rem_euclid(86400.0) * 1e3) as u32;
    let seconds = millis / 1000;
    format!("{:02}:{:02}:{:02}.{:03}", seconds / 3600, seconds / 60 % 60, seconds % 60, millis % 1000)
}

pub struct Axis {
    start: f64,
    width: f64,
    /// Each tick has a position in percent, and a label.
    pub ticks: Vec<(f64, String)>,
}

impl Axis {
    /// The labels count from `zero`.
    pub fn new(start: f64, end: f64, zero: f64) -> Self {
        let width = (end - start).max(MIN_WIDTH);
        let mut axis = Self { start, width, ticks: vec![] };
        let (unit, name, step) = (UNITS.iter())
            .flat_map(|(unit, name, steps)| steps.iter().map(move |step| (*unit, *name, *step)))
            .find(|(unit, _, step)| unit * step * MAX_STEPS >= width)
            .unwrap_or((MAX_SECONDS * 10.0, "", 1.0));
        let first = ((start - zero) / (unit * step)).ceil();
        for count in (0..=MAX_STEPS as u8).map(|index| (first + f64::from(index)) * step) {
            let time = zero + count * unit;
            if time <= start + width {
                let label = if count == 0.0 { "0".to_owned() } else { format!("{count:+}{name}") };
                axis.ticks.push((axis.percent(time), label));
            }
        }
        axis
    }

    pub fn percent(&self, time: f64) -> f64 {
        ((time - self.start) / self.width * 100.0).clamp(0.0, 100.0)
    }
}
