//! Reads from the probes' maps how far each FUSE connection has come since its mount.

use crate::model::{FuseStart, Moment};
use anyhow::{Result, bail};
use aya::{
    Ebpf, Pod,
    maps::{HashMap, Map, MapData},
};
use mountwatch_ebpf::tables::{Connection, FUSE_INIT, MAX_REQUESTS, Request};
use std::os::fd::AsFd;

pub struct FuseStarts {
    requests: HashMap<MapData, u64, Request>,
    connections: HashMap<MapData, u32, Connection>,
}

/// Opens a map a second time, because its back end takes the first handle to another thread.
fn share<K: Pod, V: Pod>(ebpf: &Ebpf, name: &str) -> Result<HashMap<MapData, K, V>> {
    let Some(Map::HashMap(map)) = ebpf.map(name) else { bail!("the probes have no map {name}") };
    Ok(Map::HashMap(MapData::from_fd(map.fd().as_fd().try_clone_to_owned()?)?).try_into()?)
}

/// Iteration restarts when its current key is deleted, so it needs a bound.
fn values<K: Pod, V: Pod>(map: &HashMap<MapData, K, V>) -> impl Iterator<Item = V> {
    map.iter().take(2 * MAX_REQUESTS as usize).flatten().map(|(_, value)| value)
}

impl FuseStarts {
    pub fn new(ebpf: &Ebpf) -> Result<Self> {
        Ok(Self { requests: share(ebpf, "REQUESTS")?, connections: share(ebpf, "CONNECTIONS")? })
    }

    /// The requests are read first, so that an INIT which is answered meanwhile is in one of the two lists.
    pub fn list(&self) -> Vec<FuseStart> {
        let unanswered = values(&self.requests)
            .filter(|request| request.owner != 0 && request.opcode == FUSE_INIT)
            .map(|request| FuseStart { sent: Moment(request.started_ns), answers: 0, daemon: None });
        let answered =
            values(&self.connections).filter(|each| each.server_global != 0).map(|each| FuseStart {
                sent: Moment(each.first_sent_ns),
                answers: each.answered,
                daemon: Some(each.server).filter(|pid| *pid != 0),
            });
        unanswered.chain(answered).collect()
    }
}
