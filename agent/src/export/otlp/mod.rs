//! Delivers traces, logs and metrics over OTLP, through outages and restarts.
//!
//! Items are encoded into a `batch` as they arrive. The batch waits in its signal's `outbox` until the `route`
//! has delivered it. An urgent batch also has a copy in the `spool`.

mod batch;
mod client;
mod encode;
mod gzip;
mod kind;
mod outbox;
mod reply;
mod route;
mod sender;
mod settings;
mod spool;
mod tls;
mod variables;
mod watched;

use super::{Metrics, Signal};
use crate::{
    model::{Text, plural},
    util,
};
use anyhow::Result;
use batch::{Batch, Label};
use client::Client;
use encode::{Encoder, SpanEncoder};
use kind::Kind;
use route::Route;
use sender::Sender;
use settings::Settings;
use spool::Spool;
use std::{
    cell::Cell,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::{Duration, Instant, SystemTime},
};
use tokio::runtime::Handle;
use variables::Variables;

/// This part of a flush is reserved for removing delivered batches from the spool.
const TIDYING: Duration = Duration::from_millis(100);

/// Holds validated settings. No thread has been started yet.
pub struct Exporter {
    clients: Vec<Client>,
    encoder: Arc<Encoder>,
    span_encoder: SpanEncoder,
    spool: PathBuf,
    metric_interval: Duration,
    batch_delay: Duration,
}

pub struct Delivery {
    /// Routine spans are batched for this long before they are sent.
    pub batch_delay: Duration,
    encoder: Arc<Encoder>,
    span_encoder: SpanEncoder,
    routes: Vec<Arc<Route>>,
    spool: Arc<Spool>,
    counters: Counters,
    serial: Cell<u64>,
}

/// Counts losses and failures.
#[derive(Clone)]
struct Counters {
    metrics: Arc<Metrics>,
    lose: Arc<dyn Fn(&'static str, u64) + Send + Sync>,
}

impl Counters {
    fn lose(&self, kind: Kind, items: u64) {
        (self.lose)(kind.loss(), items);
    }

    fn fail(&self, kind: Kind, reason: &'static str) {
        self.metrics.export_failed(kind.name(), reason);
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    Ok(thread::Builder::new().name(name.to_owned()).spawn(work).map(drop)?)
}

impl Exporter {
    /// `None` if no endpoint is set, or export is switched off.
    pub fn from_environment(node: &Text, state_dir: &Path, runtime: &Handle) -> Result<Option<Self>> {
        let Some(settings) = Settings::read(&Variables::of_process(), node)? else { return Ok(None) };
        let clients = settings.destinations.into_iter().map(|each| Client::new(each, runtime.clone()));
        Ok(Some(Self {
            clients: clients.collect::<Result<_>>()?,
            encoder: Arc::new(Encoder::new(&settings.resource)),
            span_encoder: SpanEncoder::new(&settings.resource)?,
            spool: state_dir.join("spool"),
            metric_interval: settings.metric_interval,
            batch_delay: settings.batch_delay,
        }))
    }

    /// `lose` is told what was dropped, and how many.
    pub fn start(
        self,
        metrics: Arc<Metrics>,
        lose: impl Fn(&'static str, u64) + Send + Sync + 'static,
    ) -> Result<Delivery> {
        let Self { clients, encoder, span_encoder, spool, metric_interval, batch_delay } = self;
        let counters = Counters { metrics, lose: Arc::new(lose) };
        let spool = Arc::new(Spool::new(spool, counters.clone()));
        let mut routes = Vec::new();
        for client in clients {
            let route = Arc::new(Route::new(client.kind(), Arc::clone(&spool), counters.clone()));
            routes.push(Arc::clone(&route));
            let (sender, encoder) = (Sender::new(client, counters.clone()), Arc::clone(&encoder));
            spawn(&format!("otlp-{}", route.kind.name()), move || match route.kind {
                Kind::Metrics => route.send_metrics(sender, &encoder, metric_interval),
                _ => route.send_batches(sender),
            })?;
        }
        let spooled: Vec<_> = routes.iter().filter(|route| route.kind != Kind::Metrics).cloned().collect();
        if !spooled.is_empty() {
            let (spool, kinds) =
                (Arc::clone(&spool), spooled.iter().map(|route| route.kind).collect::<Vec<_>>());
            let restore = move |batch: Batch| {
                if let Some(route) = spooled.iter().find(|route| route.kind == batch.label.kind) {
                    route.add([batch]);
                }
            };
            spawn("spool", move || spool.run(&kinds, restore))?;
        }
        Ok(Delivery { batch_delay, encoder, span_encoder, routes, spool, counters, serial: Cell::new(0) })
    }
}

impl Delivery {
    /// Never waits for the backend, and only for a moment for the disk.
    pub fn submit(&mut self, signals: Vec<Signal>, is_urgent: bool) {
        let (mut spans, mut logs, clock) = (Vec::new(), Vec::new(), util::clock());
        for signal in signals {
            match signal {
                Signal::Span(span) => spans.push(span),
                Signal::Log(record) => logs.push(record),
            }
        }
        for route in &self.routes {
            let parts = match route.kind {
                Kind::Traces => batch::fit(&spans, &mut |spans| self.span_encoder.encode(spans, &clock)),
                Kind::Logs => batch::fit(&logs, &mut |logs| Ok(self.encoder.logs(logs, &clock))),
                Kind::Metrics => continue,
            };
            for (items, message) in parts {
                let label = Label { serial: self.next_serial(), kind: route.kind, items };
                let Some(batch) = message.and_then(|message| Batch::new(label, is_urgent, &message).ok())
                else {
                    self.counters.lose(route.kind, items);
                    continue;
                };
                if is_urgent {
                    self.spool.keep(&batch);
                }
                route.add([batch]);
            }
        }
    }

    /// Uses the time, which avoids an earlier agent's serial numbers without reading the disk.
    fn next_serial(&self) -> u64 {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        self.serial.set(now.max(self.serial.get() + 1));
        self.serial.get()
    }

    /// Returns the largest number of urgent batches that wait for any one signal.
    pub fn backlog(&self) -> usize {
        self.routes.iter().map(|route| route.urgent_waiting()).max().unwrap_or_default()
    }

    pub fn check_spool(&self) {
        self.spool.check();
    }

    /// Makes a last attempt, and counts what is then neither delivered nor spooled.
    pub fn finish(self, deadline: Instant) {
        self.routes.iter().for_each(|route| route.close());
        self.routes.iter().for_each(|route| route.wait_for_end(deadline - TIDYING));
        self.spool.flush(deadline);
        if let spooled @ 1.. = self.routes.iter().map(|route| route.abandon()).sum::<u64>() {
            log::warn!(
                "stopping with {} in the spool, for the next start",
                plural(spooled, "undelivered item")
            );
        }
    }
}
