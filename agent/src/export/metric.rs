//! Declares the value of a metric at one moment, for both OTLP and `/metrics`.

use crate::model::Moment;

pub struct Metric {
    /// This is the OpenTelemetry name. The Prometheus name is derived from it, the unit and the kind.
    pub name: &'static str,
    /// The unit is `s`, `By`, or a word in braces.
    pub unit: &'static str,
    pub help: &'static str,
    pub data: Data,
}

/// Counters and histograms are cumulative.
pub enum Data {
    Counter(Vec<Point<u64>>),
    Gauge(Vec<Point<f64>>),
    Histogram(Vec<Point<Distribution>>),
}

pub type Labels = Vec<(&'static str, String)>;

#[derive(Clone)]
pub struct Point<T> {
    pub labels: Labels,
    /// Counting began at this time.
    pub start: Moment,
    pub value: T,
}

#[derive(Clone)]
pub struct Distribution {
    /// These are the buckets' upper bounds. The last bucket has none.
    pub bounds: &'static [f64],
    /// The counts are per bucket, not cumulative.
    pub counts: Vec<u64>,
    pub sum: f64,
}

impl Data {
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Counter(points) => points.is_empty(),
            Self::Gauge(points) => points.is_empty(),
            Self::Histogram(points) => points.is_empty(),
        }
    }
}
