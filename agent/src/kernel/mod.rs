//! Loads and attaches the probes, and reads what they and the kernel's own structures say. The only user of aya.

mod attach_calls;
mod attach_fuse;
mod btf;
mod decode;
mod descriptors;
mod events;
mod flags;
mod frames;
mod fuse_state;
mod fuse_tables;
mod holders;
mod inspector;
mod loaded;
mod members;
mod memory;
mod mounts;
mod nfs;
mod obstacle;
mod open;
mod paths;
mod process;
mod rpc;
mod sleepers;
mod superblocks;
mod threads;
mod tracefs;
mod waiters;

pub use decode::Decoder;
pub use descriptors::References;
pub use events::{CallTable, Events};
pub use fuse_state::FuseHolder;
pub use inspector::{Inspector, ServerState};
pub use open::{CallsChoice, Choices, FuseChoice, open, release_memory};
pub use process::{Activity, Socket};
pub use superblocks::Superblock;
pub use threads::Thread;
pub use waiters::Answer;

use crate::model::{Clock, Moment};
use rustix::time::{ClockId, clock_gettime};
use std::time::{Duration, SystemTime};

/// The time on the probes' clock.
pub fn now() -> Moment {
    let time = clock_gettime(ClockId::Monotonic);
    Moment(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// The two clocks differ by the same amount until one is stepped. Cut to milliseconds, that amount is also the same
/// at each reading, and so is the text of a time such as an incident's start.
pub fn clock() -> Clock {
    let read = || (now(), SystemTime::now(), now());
    // A reading that was interrupted is off by the interruption.
    let [first, second] = [read(), read()];
    let (now, wall, _) = std::cmp::min_by_key(first, second, |(before, _, after)| *after - *before);
    let epoch = wall.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let excess = epoch.saturating_sub(Duration::from_nanos(now.0)).subsec_nanos() % 1_000_000;
    Clock { now, wall: wall - Duration::from_nanos(excess.into()) }
}

/// An error and its causes on one line, without the verifier's log, which goes to the debug log.
fn one_line(error: &anyhow::Error) -> String {
    log::debug!("{error:?}");
    let first_line = |cause: &(dyn std::error::Error + 'static)| {
        let text = cause.to_string();
        text.split(['\n'])
            .next()
            .unwrap_or_default()
            .split(". Verifier output")
            .next()
            .unwrap_or_default()
            .to_owned()
    };
    error.chain().map(first_line).collect::<Vec<_>>().join(": ")
}
