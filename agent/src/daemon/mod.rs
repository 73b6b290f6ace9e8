//! The threads of a running agent. Each hands its results on through a bounded queue, and none waits for the next.
//!
//! `detect` drains the ring, `investigate` sweeps and diagnoses, `publish` names and formats, and `sinks` write.

pub mod control;
mod detect;
mod health;
pub mod http;
mod investigate;
mod keeper;
mod losses;
mod publish;
mod records;
mod sinks;

pub use detect::Detector;
pub use health::{Health, Pulse};
pub use investigate::{Investigator, Request};
pub use losses::Losses;
pub use publish::{Audience, Filter, Item, Publisher};
pub use sinks::{Line, export_signals, write_lines};
