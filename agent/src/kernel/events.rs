//! Reads observations from the ring buffer, and counts the records that were lost.

use super::{
    csi::Sockets,
    decode::Decoder,
    fuse_starts::FuseStarts,
    loaded::{Loaded, take_map},
};
use crate::model::{FuseStart, Moment, Observation, TeardownTicket};
use anyhow::Result;
use aya::{
    Ebpf,
    maps::{Array, HashMap, MapData, RingBuf},
};
use aya_log::EbpfLogger;
use mountwatch_ebpf::tables::{CallInFlight, Loss};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::{
    os::fd::OwnedFd,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

pub struct Events {
    ring: RingBuf<MapData>,
    decoder: Decoder,
    logger: EbpfLogger<&'static dyn log::Log>,
    losses: Array<MapData, u64>,
    reported: [u64; Loss::ALL.len()],
    malformed: u64,
    loaded: Arc<Loaded>,
    calls: CallTable,
    sockets: Sockets,
    fuse_starts: FuseStarts,
    _tracepoints: Vec<OwnedFd>,
}

/// The probes keep this table of calls in flight. It is correct even when records were lost.
#[derive(Clone)]
pub struct CallTable(Arc<Mutex<Calls>>);

struct Calls {
    map: HashMap<MapData, u32, CallInFlight>,
    written_off: u64,
}

impl CallTable {
    pub(super) fn new(map: HashMap<MapData, u32, CallInFlight>) -> Self {
        Self(Arc::new(Mutex::new(Calls { map, written_off: 0 })))
    }

    fn lock(&self) -> MutexGuard<'_, Calls> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn has(&self, tid: u32, started: Moment) -> bool {
        self.lock().map.get(&tid, 0).is_ok_and(|call| call.started_ns == started.0)
    }

    /// Removes a call that has returned. If the call is still listed, its exit probe was skipped, which counts as a loss.
    pub fn write_off(&self, tid: u32, started: Moment) {
        if self.has(tid, started) {
            let Calls { map, written_off } = &mut *self.lock();
            *written_off += u64::from(map.remove(&tid).is_ok());
        }
    }
}

impl Events {
    pub(super) fn new(
        ebpf: &mut Ebpf,
        loaded: Arc<Loaded>,
        calls: CallTable,
        sockets: Sockets,
        work_function: u64,
        tracepoints: Vec<OwnedFd>,
    ) -> Result<Self> {
        Ok(Self {
            ring: take_map(ebpf, "EVENTS")?,
            decoder: Decoder::new(work_function),
            logger: EbpfLogger::init(ebpf)?,
            losses: take_map(ebpf, "LOSSES")?,
            reported: Default::default(),
            malformed: 0,
            loaded,
            calls,
            sockets,
            fuse_starts: FuseStarts::new(ebpf)?,
            _tracepoints: tracepoints,
        })
    }

    pub fn calls(&self) -> &CallTable {
        &self.calls
    }

    /// Sleeps until there is a record, for at most `limit`.
    pub fn wait(&self, limit: Duration) {
        // An interruption only shortens the wait.
        let _ = poll(&mut [PollFd::new(&self.ring, PollFlags::IN)], Timespec::try_from(limit).ok().as_ref());
    }

    /// Decodes up to `limit` records, and returns how many there were.
    pub fn drain(&mut self, limit: usize, mut emit: impl FnMut(Observation)) -> usize {
        self.logger.flush();
        for count in 0..limit {
            let Some(record) = self.ring.next() else { return count };
            self.malformed += u64::from(self.decoder.decode(&record, &mut emit).is_none());
        }
        limit
    }

    /// Reports the connections to drivers that have closed. Drain the ring between two calls.
    pub fn check_connections(&mut self, now: Moment, emit: impl FnMut(Observation)) {
        self.decoder.conversations.check(
            now,
            |connection, ticket| self.sockets.state(connection, ticket),
            emit,
        );
    }

    pub fn fuse_starts(&self) -> Vec<FuseStart> {
        self.fuse_starts.list()
    }

    /// Tells the probes which process is kubelet, or 0 for none.
    pub fn set_kubelet(&mut self, pid: u32) {
        self.sockets.set_kubelet(pid);
    }

    /// Counts what was lost since the last call.
    pub fn losses(&mut self) -> Vec<(&'static str, u64)> {
        let mut losses = vec![
            ("records", std::mem::take(&mut self.malformed)),
            ("operations", std::mem::take(&mut self.calls.lock().written_off)),
            ("csi-calls", self.decoder.conversations.take_lost()),
        ];
        for (loss, reported) in Loss::ALL.into_iter().zip(&mut self.reported) {
            let total = self.losses.get(&(loss as u32), 0).unwrap_or(*reported);
            let what = match loss {
                Loss::Operations => "operations",
                Loss::FuseRequests => "fuse-requests",
                Loss::FuseLatencies => "fuse-latencies",
                Loss::ProcessEvents => "process-events",
                Loss::CsiCalls => "csi-calls",
            };
            losses.push((what, total - std::mem::replace(reported, total)));
        }
        losses.retain(|(_, count)| *count > 0);
        losses
    }

    /// `cleanup_mnt` ends by reusing its own task work to free the mount, which changes the work's function.
    pub fn teardown_is_over(&self, ticket: TeardownTicket) -> bool {
        self.loaded.word(ticket.work) != Some(ticket.function)
    }
}
