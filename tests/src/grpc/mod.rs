//! Describes gRPC calls and replies down to their bytes, for actors that stand in for kubelet and a driver.

mod call;
pub mod frames;
mod hpack;
mod reply;

use serde::{Deserialize, Serialize};

pub use call::{Call, Flaw, field};
pub use hpack::Coding;
pub use reply::{Framing, Style};

use crate::Action;

/// The statuses that tests use, with gRPC's numbers and names.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Code {
    Ok = 0,
    DeadlineExceeded = 4,
    NotFound = 5,
    Aborted = 10,
    Internal = 13,
    Unavailable = 14,
}

impl Code {
    /// An actor reports a failed call as this plus the status, which is beyond every real errno.
    pub const FIRST_ERRNO: i32 = 10_000;

    pub fn errno(self) -> i32 {
        Code::FIRST_ERRNO + self as i32
    }
}

/// How one end takes bytes from its socket.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub enum Reading {
    /// Reads up to 32 KiB at once, as grpc-go does.
    #[default]
    Buffered,
    /// Reads at most this many bytes at once.
    Pieces(usize),
    /// Looks at the bytes with `MSG_PEEK` before it reads them.
    Peeking,
}

/// What a server does for a call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Handling {
    Succeed,
    Fail(Code, String),
    /// Waits until the call is given another handling.
    Hang,
    /// Performs the action. Unless that returns 0, the answer is `Internal` with this message.
    Perform(Box<Action>, String),
}

impl Handling {
    pub fn perform(action: Action) -> Handling {
        Handling::Perform(Box::new(action), "the work failed".to_owned())
    }
}

/// A kind of connection that has nothing to do with CSI.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Transport {
    SocketPair,
    LoopbackTcp,
}
