//! Holds the threads of a running agent. They are joined by bounded queues, and none waits for the next.
//!
//! `detect` drains the ring, `investigate` sweeps and diagnoses, `publish` names and formats, and `sinks` write.

pub mod control;
mod detect;
mod health;
pub mod http;
mod investigate;
mod losses;
mod publish;
mod recorder;
mod records;
mod sinks;

pub use detect::Detector;
pub use health::{Health, Heartbeat};
pub use investigate::{Investigator, Request};
pub use losses::Losses;
pub use publish::{Filter, Item, OutputMode, Publisher};
pub use sinks::{Line, export_signals, write_lines};
