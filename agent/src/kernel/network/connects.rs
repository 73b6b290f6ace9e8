//! Reads what the probes have counted of the attempts to connect that daemons and helpers make.

use crate::{
    kernel::loaded::{attach_raw_tracepoint, take_map},
    model::{Errno, Moment},
};
use anyhow::Result;
use aya::{
    Ebpf,
    maps::{HashMap, MapData},
};
use mountwatch_ebpf::tables::{self, ConnectKey, MAX_CONNECTS};
use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

pub struct Connects(HashMap<MapData, ConnectKey, tables::Connects>);

#[derive(Clone, Copy, Default)]
pub struct Attempts {
    pub succeeded: Option<Moment>,
    /// These attempts have failed since the last success.
    pub failures: u32,
    pub failing_since: Moment,
    pub failed: Moment,
    pub errno: Option<Errno>,
}

pub fn attach(ebpf: &mut Ebpf) -> Result<()> {
    attach_raw_tracepoint(ebpf, "tcp_state", "inet_sock_set_state")
}

impl Connects {
    pub fn new(ebpf: &mut Ebpf) -> Result<Self> {
        take_map(ebpf, "CONNECTS").map(Self)
    }

    /// The key is a process and a peer.
    pub fn all(&self) -> BTreeMap<(u32, SocketAddr), Attempts> {
        let convert = |(key, found): (ConnectKey, tables::Connects)| {
            let address = IpAddr::from(bytemuck::cast::<_, [u8; 16]>(key.address)).to_canonical();
            let attempts = Attempts {
                succeeded: (found.succeeded_ns != 0).then_some(Moment(found.succeeded_ns)),
                failures: found.failures,
                failing_since: Moment(found.failing_since_ns),
                failed: Moment(found.failed_ns),
                errno: (found.errno != 0).then_some(Errno(found.errno as i32)),
            };
            ((key.pid, (address, u16::from_be(key.port)).into()), attempts)
        };
        // Iteration restarts when its current key is evicted.
        self.0.iter().take(16 * MAX_CONNECTS as usize).flatten().map(convert).collect()
    }
}
