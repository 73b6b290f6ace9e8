//! Runs an OTLP backend on loopback, which keeps what it receives and misbehaves on request.

mod answer;
mod certificates;
mod messages;
mod server;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result};
use hyper::HeaderMap;
use serde_json::Value;
use tokio::sync::Notify;
use tokio_rustls::TlsAcceptor;

pub use answer::Answer;
pub use certificates::Identity;

use crate::{pattern, wait};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Traces,
    Logs,
    Metrics,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Http,
    Grpc,
}

pub struct Receiver {
    /// The value for `OTEL_EXPORTER_OTLP_ENDPOINT`.
    pub endpoint: String,
    pub protocol: Protocol,
    shared: Arc<Shared>,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub kind: Kind,
    pub time: Instant,
    pub path: String,
    pub headers: HeaderMap,
    pub was_compressed: bool,
    pub items: Vec<Value>,
    pub answer: Answer,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    may_listen: Notify,
}

#[derive(Default)]
struct State {
    /// The index is a `Kind`.
    answers: [Answer; 3],
    requests: Vec<Request>,
    bytes: Vec<u8>,
    errors: Vec<String>,
}

impl Kind {
    pub const ALL: [Kind; 3] = [Kind::Traces, Kind::Logs, Kind::Metrics];
}

impl Protocol {
    /// Returns the value for `OTEL_EXPORTER_OTLP_PROTOCOL`.
    pub fn name(self) -> &'static str {
        if self == Protocol::Grpc { "grpc" } else { "http/protobuf" }
    }
}

impl Receiver {
    pub fn start() -> Result<Receiver> {
        Receiver::up(Protocol::Http, None)
    }

    pub fn up(protocol: Protocol, tls: Option<TlsAcceptor>) -> Result<Receiver> {
        let receiver = Receiver::down(protocol, tls)?;
        receiver.listen();
        Ok(receiver)
    }

    /// Holds a port, and refuses connections until [`Receiver::listen`].
    pub fn down(protocol: Protocol, tls: Option<TlsAcceptor>) -> Result<Receiver> {
        let (shared, scheme) = (Arc::default(), if tls.is_some() { "https" } else { "http" });
        let address = server::start(protocol, tls, Arc::clone(&shared))?;
        Ok(Receiver { endpoint: format!("{scheme}://{address}"), protocol, shared })
    }

    pub fn listen(&self) {
        self.shared.may_listen.notify_one();
    }

    /// Sets the answer for these kinds from now on.
    pub fn answer(&self, kinds: &[Kind], answer: Answer) {
        kinds.iter().for_each(|kind| self.shared.lock().answers[*kind as usize] = answer);
    }

    /// Waits for a span that matches the pattern. A span has `name`, `kind`, `trace_id`, `span_id`,
    /// `parent_id`, `start_ns`, `end_ns`, `failed`, `links` (`trace_id`, `span_id`), and the objects
    /// `attributes` and `resource`.
    pub fn expect(&self, pattern: Value) -> Result<Value> {
        Ok(self.expect_timed(pattern)?.1)
    }

    /// Works like [`Receiver::expect`], and also returns the time at which the span arrived.
    pub fn expect_timed(&self, pattern: Value) -> Result<(Instant, Value)> {
        self.expect_item(Kind::Traces, pattern)
    }

    /// Waits for a log record. It has `event_name`, `time_ns`, `severity_number`, `severity_text`, `body`,
    /// `trace_id`, `span_id`, `attributes` and `resource`.
    pub fn expect_log(&self, pattern: Value) -> Result<Value> {
        Ok(self.expect_item(Kind::Logs, pattern)?.1)
    }

    /// Waits for a data point. It has `name`, `unit`, `kind` (`sum`, `gauge` or `histogram`), `cumulative`,
    /// `start_ns`, `time_ns`, `attributes` and `resource`; and `value` (an integer for a sum, a float for a
    /// gauge), or `count`, `sum`, `counts` and `bounds`.
    pub fn expect_metric(&self, pattern: Value) -> Result<Value> {
        Ok(self.expect_item(Kind::Metrics, pattern)?.1)
    }

    /// Waits for the first request with an item that matches, however it was answered.
    pub fn expect_request(&self, kind: Kind, pattern: Value) -> Result<Request> {
        Ok(self.find(kind, &pattern, |_| true)?.0)
    }

    pub fn spans(&self) -> Vec<Value> {
        self.items(Kind::Traces)
    }

    /// Returns the spans, log records or data points that were accepted so far.
    pub fn items(&self, kind: Kind) -> Vec<Value> {
        self.requests(kind)
            .into_iter()
            .filter(Request::was_accepted)
            .flat_map(|request| request.items)
            .collect()
    }

    pub fn requests(&self, kind: Kind) -> Vec<Request> {
        self.shared.lock().requests.iter().filter(|request| request.kind == kind).cloned().collect()
    }

    /// Returns the raw bodies of all requests, so that a test can search them for data that must not be sent.
    pub fn raw_text(&self) -> String {
        String::from_utf8_lossy(&self.shared.lock().bytes).into_owned()
    }

    /// Returns the bad requests and failed handshakes so far.
    pub fn errors(&self) -> Vec<String> {
        self.shared.lock().errors.clone()
    }

    fn expect_item(&self, kind: Kind, pattern: Value) -> Result<(Instant, Value)> {
        self.find(kind, &pattern, Request::was_accepted).map(|(request, item)| (request.time, item))
    }

    fn find(&self, kind: Kind, pattern: &Value, counts: fn(&Request) -> bool) -> Result<(Request, Value)> {
        wait::for_some(&format!("{kind:?} like {pattern} arrive"), || {
            let state = self.shared.lock();
            Ok(state.requests.iter().filter(|request| request.kind == kind && counts(request)).find_map(
                |request| {
                    let item = request.items.iter().find(|item| pattern::matches(item, pattern))?;
                    Some((request.clone(), item.clone()))
                },
            ))
        })
        .with_context(|| {
            let items: Vec<_> = self.items(kind).iter().map(Value::to_string).collect();
            format!("accepted:\n{}\nbad requests: {:?}", items.join("\n"), self.errors())
        })
    }
}

impl Request {
    fn was_accepted(&self) -> bool {
        self.answer == Answer::Accept
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
