//! Plain data that every other module shares. No I/O.

pub mod bounded;
pub mod cgroup;
mod device;
mod errno;
pub mod faults;
pub mod fuse;
mod helper;
mod incident;
pub mod kubelet;
mod observation;
mod operation;
mod pod;
pub mod redact;
mod report;
pub mod snapshot;
mod status;
mod subject;
mod text;
mod thread;
mod time;
mod timeouts;

pub use device::Device;
pub use errno::Errno;
pub use helper::{Helper, HelperKind};
pub use incident::*;
pub use observation::*;
pub use operation::*;
pub use pod::{Pod, Use, Volume};
pub use report::*;
pub use snapshot::Snapshot;
pub use status::*;
pub use subject::Subject;
pub use text::{Text, is_unprintable};
pub use thread::*;
pub use time::{Clock, Moment, Span, plural};
pub use timeouts::{TimeoutKind, Timeouts};
