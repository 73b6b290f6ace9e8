//! Defines what an actor can be told to do. It reads actions as JSON lines on stdin, and writes outcomes to
//! stdout.

use std::ffi::{OsStr, OsString};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::grpc::{Call, Handling, Style, Transport};

/// A return value, or an errno.
pub type Outcome = Result<i64, i32>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Action {
    /// Makes a raw system call. [`crate::call`] builds these actions.
    Call(libc::c_long, Vec<Argument>),
    /// Stops at the first failure, and returns the last outcome.
    Sequence(Vec<Action>),
    /// Continues after failures, and returns the number of successes.
    Repeat(u64, Box<Action>),
    /// Tries again after each pause, until the action succeeds.
    Retry(Duration, Box<Action>),
    /// Starts that many threads on the action, and does not wait for them.
    Threads(usize, Box<Action>),
    Sleep(Duration),
    /// Reads the byte at an address, which can block outside any system call.
    Touch(i64),
    /// Starts a child that is never reaped, and returns its PID.
    Spawn(Vec<OsString>),
    /// Runs a child to its end, and returns its exit code as a shell would.
    Run(Vec<OsString>),
    /// Makes PID 1 end its node when stdin closes or the time is up.
    GuardNode(Duration),
    /// Makes PID 1 perform the action before it ends the node.
    Defer(Box<Action>),
    /// Starts a thread that serves the files of `backing` on an open `/dev/fuse`.
    ServeFuse {
        descriptor: i64,
        backing: PathBuf,
    },
    /// Changes how an opcode is served. The change also applies to requests that already hang.
    React(Opcode, Reaction),
    /// Returns the number of FUSE requests read so far, for one opcode or for all.
    CountRequests(Option<Opcode>),
    /// Makes a gRPC call on a new connection, and fails unless its status is OK.
    CallGrpc(Box<Call>),
    /// Starts a thread that serves gRPC on a new unix socket. Every call succeeds until it has a handling.
    ServeGrpc(PathBuf),
    /// Changes what is done for the calls that contain this text, also for those that already hang.
    Handle(String, Handling),
    /// Changes how the connections from now on are read and answered.
    SetStyle(Style),
    /// Returns the number of gRPC calls in progress.
    CountHandlers,
    /// Writes the bytes to a new connection and reads them at its other end, that many times. Returns the
    /// nanoseconds that this took.
    Exchange(Transport, Vec<u8>, u32),
    /// Returns the descriptor of a new TCP connection.
    Connect(SocketAddr),
    /// Starts a thread that serves each TCP connection to this address.
    ServeTcp(SocketAddr, Service),
    /// Starts a thread that resolves every name to 127.0.0.1.
    ServeDns(SocketAddr),
}

impl Action {
    pub fn then(self, next: Action) -> Action {
        Action::Sequence(vec![self, next])
    }

    pub fn times(self, count: u64) -> Action {
        Action::Repeat(count, Box::new(self))
    }

    /// Retries for ever, as kubelet does.
    pub fn every(self, pause: Duration) -> Action {
        self.times(1).then(Action::Sleep(pause)).times(u64::MAX)
    }

    pub fn on_threads(self, count: usize) -> Action {
        Action::Threads(count, Box::new(self))
    }

    pub fn spawn(command: &[impl AsRef<OsStr>]) -> Action {
        Action::Spawn(command.iter().map(OsString::from).collect())
    }

    pub fn run(command: &[impl AsRef<OsStr>]) -> Action {
        Action::Run(command.iter().map(OsString::from).collect())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Argument {
    Number(i64),
    /// A pointer to this text, NUL-terminated.
    Text(OsString),
    /// A pointer to this text, in a page that is not mapped in until the kernel reads it.
    UntouchedText(OsString),
    /// A pointer to a writable copy of these bytes.
    Bytes(Vec<u8>),
    /// A pointer to that many writable zeros.
    Buffer(usize),
    /// A pointer to a C structure of 64-bit fields, which can be pointers themselves.
    Fields(Vec<Argument>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Service {
    /// Sends this text, which can be empty, whenever it has read something.
    Answer(String),
    /// Acts as a proxy for this server.
    Relay(SocketAddr),
}

/// The FUSE requests that a test can single out, with the kernel's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Opcode {
    Lookup = 1,
    Getattr = 3,
    Mkdir = 9,
    Open = 14,
    Read = 15,
    Write = 16,
    Statfs = 17,
    Fsync = 20,
    Getxattr = 22,
    Flush = 25,
    Init = 26,
    Setlkw = 33,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reaction {
    Serve,
    /// Reads the request and does not answer.
    Hang,
    Fail(i32),
    /// Keeps writing data out for this long on another thread, then answers.
    Upload(Duration),
    /// Performs the action on the serving thread first. A sleep makes the daemon slow, and a call on its own
    /// mount deadlocks it.
    After(Box<Action>),
}

impl Reaction {
    pub fn delay(duration: Duration) -> Reaction {
        Reaction::After(Box::new(Action::Sleep(duration)))
    }
}
