//! Defines what the probes report, after decoding and redaction.

use super::{Caller, Device, Errno, Helper, Moment, Operation, Text};
use serde::{Deserialize, Serialize};
use std::fmt;

/// Identifies an open file, however its descriptor is passed around.
pub type FileId = u64;

pub enum Observation {
    /// A call begins, or is reported again because its strings could be read only at its exit.
    CallStarted {
        operation: Box<Operation>,
        continues: Option<FileId>,
    },
    CallReturned(Return),
    TeardownEnded {
        tid: u32,
        started: Moment,
        time: Moment,
    },
    FuseReplied {
        pid: u32,
        tid: u32,
        reply: super::fuse::Reply,
    },
    HelperStarted(Box<Helper>),
    /// A program starts below a CSI driver. `branch` is when the driver started the child that it descends from.
    DriverChildStarted {
        helper: Box<Helper>,
        driver: u32,
        branch: Moment,
    },
    DialFailed {
        caller: Caller,
        socket: Text,
        time: Moment,
        errno: Errno,
    },
    Csi {
        connection: u64,
        time: Moment,
        step: super::csi::Step,
    },
    KubeletStarted {
        pid: u32,
    },
    ProcessEnded(Death),
    OwnershipChanged {
        caller: Caller,
        time: Moment,
        path: Option<Text>,
        calls: u64,
    },
}

pub struct Return {
    pub tid: u32,
    pub started: Moment,
    pub time: Moment,
    pub errno: Option<Errno>,
    pub credentials: Option<super::Credentials>,
    pub has_slept: bool,
    /// The open file behind the descriptor that the call returned.
    pub file: Option<FileId>,
    pub teardown: Option<Teardown>,
}

/// Says how far a FUSE connection has come since its mount.
#[derive(Clone, Copy, Debug)]
pub struct FuseStart {
    /// INIT was sent at this time.
    pub sent: Moment,
    /// The answer to INIT counts too.
    pub answers: u64,
    pub daemon: Option<u32>,
}

/// The work that an unmount leaves for its thread to do on the way back to user space.
#[derive(Clone, Debug)]
pub struct Teardown {
    pub device: Device,
    pub fstype: Option<Text>,
    pub ticket: TeardownTicket,
}

/// Lets the agent's `kernel` module check whether a teardown is over.
#[derive(Clone, Copy, Debug, Default)]
pub struct TeardownTicket {
    pub work: u64,
    pub function: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Death {
    pub process: Caller,
    pub time: Moment,
    pub ending: Ending,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    Exited(u8),
    Killed(u8),
    OutOfMemory,
}

impl Ending {
    /// Decodes a status in the format of `wait(2)`.
    pub fn new(status: u32, oom_killed: bool) -> Self {
        match status & 0x7f {
            0 => Self::Exited((status >> 8) as u8),
            _ if oom_killed => Self::OutOfMemory,
            signal => Self::Killed(signal as u8),
        }
    }

    pub fn exit_code(self) -> Option<u8> {
        if let Self::Exited(code) = self { Some(code) } else { None }
    }

    pub fn signal(self) -> Option<u8> {
        match self {
            Self::Exited(_) => None,
            Self::Killed(signal) => Some(signal),
            Self::OutOfMemory => Some(9),
        }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        const SIGNALS: [&str; 15] = [
            "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
            "PIPE", "ALRM", "TERM",
        ];
        match *self {
            Self::Exited(code) => write!(out, "exited with code {code}"),
            Self::Killed(signal @ 1..=15) => {
                write!(out, "was killed by signal {signal} (SIG{})", SIGNALS[usize::from(signal) - 1])
            }
            Self::Killed(signal) => write!(out, "was killed by signal {signal}"),
            Self::OutOfMemory => out.write_str("was killed by the OOM killer"),
        }
    }
}
