//! Delivers one signal to its backend, on its own thread so that it delays no other signal.

use super::{
    Counters, Kind,
    batch::{self, Batch},
    encode::{self, Encoder},
    outbox::Outbox,
    sender::{Retry, Sender, Sent},
    spool::Spool,
    watched::Watched,
};
use crate::util;
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

const IDLE: Duration = Duration::from_secs(3600);

pub struct Route {
    pub kind: Kind,
    spool: Arc<Spool>,
    counters: Counters,
    state: Watched<State>,
}

#[derive(Default)]
struct State {
    outbox: Outbox,
    is_closing: bool,
    has_ended: bool,
}

impl Route {
    pub fn new(kind: Kind, spool: Arc<Spool>, counters: Counters) -> Self {
        Self { kind, spool, counters, state: Watched::default() }
    }

    pub fn add(&self, batches: impl IntoIterator<Item = Batch>) {
        let evicted = self.state.change(|state| state.outbox.add(batches));
        self.settle(&evicted, u64::MAX);
    }

    pub fn urgent_waiting(&self) -> usize {
        self.state.lock().outbox.urgent_waiting()
    }

    /// Tells the thread to end once it has sent everything, or at its next failure.
    pub fn close(&self) {
        self.state.change(|state| state.is_closing = true);
    }

    pub fn wait_for_end(&self, deadline: Instant) {
        self.state.wait(deadline, |state| state.has_ended);
    }

    /// Counts as lost whatever is neither delivered nor on disk. Returns how many items are on disk.
    pub fn abandon(&self) -> u64 {
        let left = std::mem::take(&mut self.state.lock().outbox).into_batches();
        let (spooled, lost): (Vec<_>, Vec<_>) = left.partition(|batch| self.spool.has(batch.label));
        self.counters.lose(self.kind, items(&lost));
        items(&spooled)
    }

    pub fn send_batches(&self, mut sender: Sender) {
        loop {
            let has_news = |state: &State| state.is_closing || !state.outbox.is_empty();
            while !self.state.wait(Instant::now() + IDLE, has_news) {}
            let (batches, is_last_try) =
                self.state.change(|state| (state.outbox.start_request(), state.is_closing));
            if batches.is_empty() {
                break;
            }
            let sent = batch::join(&batches).map_or(Sent::Refused, |message| sender.send(message));
            let batches = self.state.lock().outbox.finish_request();
            match sent {
                Sent::Accepted { rejected } => self.settle(&batches, rejected),
                Sent::Refused => self.settle(&batches, u64::MAX),
                Sent::Later(retry) => {
                    self.add(batches);
                    if is_last_try || !self.wait_for(retry) {
                        break;
                    }
                }
            }
        }
        self.state.change(|state| state.has_ended = true);
    }

    /// Metrics are cumulative, so a retry sends fresh ones and a failure loses nothing.
    pub fn send_metrics(&self, mut sender: Sender, encoder: &Encoder, interval: Duration) {
        let mut next = Retry { due: Instant::now() + interval, earliest: Instant::now() };
        while self.wait_for(next) {
            let (began, is_last) = (Instant::now(), self.state.lock().is_closing);
            next = self
                .send_snapshot(&mut sender, encoder)
                .unwrap_or(Retry { due: began + interval, earliest: began });
            if is_last {
                break;
            }
        }
        self.state.change(|state| state.has_ended = true);
    }

    fn send_snapshot(&self, sender: &mut Sender, encoder: &Encoder) -> Option<Retry> {
        let (metrics, clock) = (self.counters.metrics.collect(), util::clock());
        let pieces: Vec<_> = metrics.iter().flat_map(|metric| encode::pieces(metric, &clock)).collect();
        for (_, message) in batch::fit(&pieces, &mut |pieces| Ok(encoder.metrics(pieces))) {
            match message.map(|message| sender.send(message)) {
                Some(Sent::Accepted { rejected }) => {
                    self.counters.lose(self.kind, rejected.min(u32::MAX.into()))
                }
                Some(Sent::Refused) => {}
                Some(Sent::Later(retry)) => return Some(retry),
                None => self.counters.fail(self.kind, "refused"),
            }
        }
        None
    }

    /// Closing ends the wait early. Returns false if the backend is then still throttling.
    fn wait_for(&self, retry: Retry) -> bool {
        self.state.wait(retry.due, |state| state.is_closing);
        Instant::now() >= retry.earliest
    }

    /// Releases the batches, and counts up to `lost` of their items as lost.
    fn settle(&self, batches: &[Batch], lost: u64) {
        self.counters.lose(self.kind, lost.min(items(batches)));
        batches.iter().filter(|batch| batch.is_urgent).for_each(|batch| self.spool.forget(batch.label));
    }
}

fn items(batches: &[Batch]) -> u64 {
    batches.iter().map(|batch| batch.label.items).sum()
}
