//! What leaves the agent: JSON Lines, OTLP and metrics, each behind its own bounded queue.

mod attributes;
pub mod json;
mod metric;
mod metrics;
mod otlp;
pub mod prometheus;
mod span;
mod trace_builder;

pub use metrics::{Gauges, MAX_FUSE_VOLUMES, Metrics};
pub use otlp::{Delivery, Exporter};
pub use span::{LogRecord, Signal, Span, Trace, Value};
pub use trace_builder::{SLOW, Sampler, TraceBuilder};

use crate::model::{Ending, Helper, Moment, Operation, Pod, VolumeMount, fuse::Reply};
use std::sync::Arc;

/// A call with the names of what it touches.
pub struct NamedOperation {
    pub operation: Operation,
    /// Its volume first, then, for a staging path, the pods that use that.
    pub uses: Vec<VolumeMount>,
    pub caller_pod: Option<Pod>,
}

/// The end of a helper's job, with the names of what it touched.
pub struct NamedHelper {
    pub helper: Arc<Helper>,
    /// `None` if the agent stops first.
    pub ended: Option<Moment>,
    pub ending: Option<Ending>,
    pub fuse_replies: Vec<Reply>,
    pub uses: Vec<VolumeMount>,
    pub caller_pod: Option<Pod>,
}
