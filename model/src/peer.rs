//! Describes the network peers of a daemon or a helper, as its sockets show them.

use super::{Errno, Moment, Text};
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub address: SocketAddr,
    pub sign: Sign,
    /// This process talks to the peer. It is the daemon, a child of it, or a proxy.
    pub client: u32,
    /// The client is a proxy, which the daemon reaches at this address.
    pub proxy: Option<SocketAddr>,
    /// This process listens at the address, which is on loopback.
    pub listener: Option<u32>,
    /// The peer's name in the cluster, such as `Service storage/minio`.
    pub name: Option<Text>,
}

/// What the sockets show of a peer. The strongest sign of a fault comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Sign {
    /// The errno is `None` if the client gave up on its last attempt.
    ConnectsFail {
        count: u32,
        errno: Option<Errno>,
    },
    NoHandshake {
        retransmits: u32,
    },
    NoAcknowledgement {
        bytes: u32,
        retransmits: u32,
    },
    ZeroWindow {
        bytes: u32,
    },
    NoReply {
        sent: Moment,
    },
    NoLookupReply,
    /// The client has not read what the peer has sent.
    Unread {
        bytes: u32,
    },
    /// These bytes have gone back and forth since the fault was first seen.
    Traffic {
        sent: u64,
        received: u64,
    },
    Idle,
}

impl Sign {
    pub fn is_trouble(self) -> bool {
        self <= Self::NoLookupReply
    }
}

impl Peer {
    pub fn protocol(&self) -> &'static str {
        if self.sign == Sign::NoLookupReply { "dns" } else { "tcp" }
    }
}
