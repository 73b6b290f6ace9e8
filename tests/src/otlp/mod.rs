//! A receiver of OTLP traces over HTTP, on loopback.

mod messages;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{pattern, wait};

pub struct Receiver {
    /// The value for `OTEL_EXPORTER_OTLP_ENDPOINT`.
    pub endpoint: String,
    received: Shared,
}

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<Received>>);

#[derive(Default)]
struct Received {
    spans: Vec<(Instant, Value)>,
    bytes: Vec<u8>,
    errors: Vec<String>,
}

impl Receiver {
    pub fn start() -> Result<Receiver> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let endpoint = format!("http://{}", listener.local_addr()?);
        let received = Shared::default();
        let shared = received.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || {
                    if let Err(error) = shared.serve(&stream) {
                        shared.lock().errors.push(format!("{error:#}"));
                    }
                });
            }
        });
        Ok(Receiver { endpoint, received })
    }

    /// Waits for a span that matches the pattern. A span has `name`, `trace_id`, `span_id`, `parent_id`,
    /// `start_ns`, `end_ns`, `failed`, and the objects `attributes` and `resource`.
    pub fn expect(&self, pattern: Value) -> Result<Value> {
        Ok(self.expect_timed(pattern)?.1)
    }

    /// The same, with the time at which the span arrived.
    pub fn expect_timed(&self, pattern: Value) -> Result<(Instant, Value)> {
        wait::for_some(&format!("a span like {pattern} arrives"), || {
            Ok(self.received.lock().spans.iter().find(|(_, span)| pattern::matches(span, &pattern)).cloned())
        })
        .with_context(|| {
            let spans: Vec<_> = self.spans().iter().map(Value::to_string).collect();
            format!("spans:\n{}\nbad requests: {:?}", spans.join("\n"), self.received.lock().errors)
        })
    }

    pub fn spans(&self) -> Vec<Value> {
        self.received.lock().spans.iter().map(|(_, span)| span.clone()).collect()
    }

    /// Every request's body, with the fields that are not decoded, to search for what must not be sent.
    pub fn raw_text(&self) -> String {
        String::from_utf8_lossy(&self.received.lock().bytes).into_owned()
    }
}

impl Shared {
    fn serve(&self, mut stream: &TcpStream) -> Result<()> {
        let mut reader = BufReader::new(stream);
        loop {
            let lines = reader.by_ref().lines().map_while(Result::ok);
            let head: Vec<_> =
                lines.take_while(|line| !line.is_empty()).map(|line| line.to_lowercase()).collect();
            let Some(request) = head.first() else { return Ok(()) };
            let header = |name| head.iter().find_map(|line| line.strip_prefix(name)).map(str::trim);
            ensure!(request.starts_with("post /v1/traces "), "not an export of traces: {request}");
            ensure!(header("content-type:") == Some("application/x-protobuf"), "not protobuf: {head:?}");
            let mut body = vec![0; header("content-length:").context("no Content-Length")?.parse()?];
            reader.read_exact(&mut body)?;
            self.record(&body)?;
            stream.write_all(
                b"HTTP/1.1 200 OK\r\nContent-Type: application/x-protobuf\r\nContent-Length: 0\r\n\r\n",
            )?;
        }
    }

    fn record(&self, body: &[u8]) -> Result<()> {
        let arrived = Instant::now();
        let spans = messages::decode(body)?;
        let mut received = self.lock();
        received.bytes.extend(body);
        received.spans.extend(spans.into_iter().map(|span| (arrived, span)));
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, Received> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
