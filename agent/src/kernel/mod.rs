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
