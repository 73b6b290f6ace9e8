//! Makes one export request, over HTTP or gRPC.

use super::{
    Kind, gzip,
    reply::{MAX_REPLY_BYTES, Outcome, Reply, Verdict},
    settings::Destination,
    tls::{self, TlsFiles},
};
use crate::{
    model::redact,
    util::{lock, on_worker},
};
use anyhow::Result;
use bytes::Bytes;
use http::{HeaderValue, Request, header::USER_AGENT};
use http_body_util::{BodyExt, Full};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::{self, connect::HttpConnector};
use rustls::ClientConfig;
use std::{
    error::Error,
    io,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};
use tokio::{runtime::Handle, task::JoinSet, time::timeout};

/// Reconnecting picks up renewed certificates and a backend's new replicas.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(300);
const MAX_GRPC_TIMEOUT_MS: u128 = 99_999_999;
const MAX_MESSAGE_CHARS: usize = 300;
const AGENT: &str = concat!("mountwatch/", env!("CARGO_PKG_VERSION"), " (OTLP exporter; Rust)");

pub struct Client {
    destination: Destination,
    runtime: Handle,
    /// This is the last configuration that loaded.
    tls: ClientConfig,
    is_tls_stale: bool,
    connection: Option<Connection>,
}

struct Connection {
    http: legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    opened: Instant,
    /// Dropping these tasks closes the socket, even if the peer has stopped reading.
    _tasks: Arc<Mutex<JoinSet<()>>>,
}

#[derive(Clone)]
struct Spawner(Weak<Mutex<JoinSet<()>>>);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Spawner {
    fn execute(&self, task: F) {
        let Some(tasks) = self.0.upgrade() else { return };
        let mut tasks = lock(&tasks);
        while tasks.try_join_next().is_some() {}
        tasks.spawn(task);
    }
}

impl Client {
    pub fn new(destination: Destination, runtime: Handle) -> Result<Self> {
        let tls = destination.tls.as_ref().map_or_else(tls::trusting_nobody, TlsFiles::load)?;
        Ok(Self { destination, runtime, tls, is_tls_stale: false, connection: None })
    }

    pub fn kind(&self) -> Kind {
        self.destination.kind
    }

    /// Blocks until the reply, or the timeout.
    pub fn export(&mut self, message: Vec<u8>) -> Outcome {
        let kept = self.connection.take().filter(|it| it.opened.elapsed() < CONNECTION_LIFETIME);
        let connection = kept.unwrap_or_else(|| self.connect());
        let limit = self.destination.timeout;
        let exchanged = async { timeout(limit, self.exchange(&connection, message)).await };
        let transient = |reason| Verdict::Transient { reason, after: Duration::ZERO };
        let Outcome(verdict, words) = match self.runtime.block_on(exchanged) {
            Ok(Ok(reply)) if self.destination.is_grpc => reply.over_grpc(),
            Ok(Ok(reply)) => reply.over_http(),
            Ok(Err(error)) => {
                let reason = if error.chain().any(is_about_tls) { "tls" } else { "unreachable" };
                Outcome(transient(reason), error.root_cause().to_string())
            }
            Err(_) => Outcome(transient("timeout"), format!("no reply within {limit:?}")),
        };
        if matches!(verdict, Verdict::Accepted { .. }) {
            self.connection = Some(connection);
        }
        Outcome(verdict, self.scrubbed(words))
    }

    fn connect(&mut self) -> Connection {
        self.reload_certificates();
        let is_grpc = self.destination.is_grpc;
        let mut tls = self.tls.clone();
        tls.alpn_protocols = vec![if is_grpc { "h2" } else { "http/1.1" }.into()];
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // The timeout is divided among the host's addresses, so that one dead address cannot use all of it.
        tcp.set_connect_timeout(Some(self.destination.timeout));
        let tasks = Arc::default();
        let spawner = Spawner(Arc::downgrade(&tasks));
        let http =
            legacy::Client::builder(spawner).http2_only(is_grpc).build(HttpsConnector::from((tcp, tls)));
        Connection { http, opened: Instant::now(), _tasks: tasks }
    }

    fn reload_certificates(&mut self) {
        let Some(files) = self.destination.tls.clone() else { return };
        let load = move || files.load().map_err(|error| io::Error::other(format!("{error:#}")));
        let loaded = on_worker("certificates", self.kind().name().as_bytes(), load);
        let was_stale = std::mem::replace(&mut self.is_tls_stale, loaded.is_err());
        match loaded {
            Ok(tls) => self.tls = tls,
            Err(_) if was_stale => {}
            Err(why) => log::warn!("exporting {} with the earlier certificates: {why}", self.kind().name()),
        }
    }

    async fn exchange(&self, connection: &Connection, message: Vec<u8>) -> Result<Reply> {
        let (head, mut frames) = connection.http.request(self.request(message)?).await?.into_parts();
        let (status, mut headers, mut body) = (head.status, head.headers, Vec::new());
        while let Some(frame) = frames.frame().await {
            match frame?.into_data() {
                Ok(data) if body.len() + data.len() > MAX_REPLY_BYTES => {
                    return Ok(Reply { status, headers, body: None });
                }
                Ok(data) => body.extend(data),
                Err(other) => headers.extend(other.into_trailers().unwrap_or_default()),
            }
        }
        Ok(Reply { status, headers, body: Some(body) })
    }

    fn request(&self, message: Vec<u8>) -> Result<Request<Full<Bytes>>> {
        let Destination { uri, is_grpc, headers, timeout, is_compressed, .. } = &self.destination;
        let mut body = if *is_compressed { gzip::compress(&message)? } else { message };
        let mut request = Request::post(uri);
        if *is_grpc {
            let length = u32::try_from(body.len())?.to_be_bytes();
            body = [&[u8::from(*is_compressed)], &length[..], &body].concat();
            request = request
                .header("content-type", "application/grpc")
                .header("te", "trailers")
                .header("grpc-accept-encoding", "gzip")
                .header("grpc-timeout", format!("{}m", timeout.as_millis().min(MAX_GRPC_TIMEOUT_MS)));
        } else {
            request = request.header("content-type", "application/x-protobuf");
        }
        if *is_compressed {
            request = request.header(if *is_grpc { "grpc-encoding" } else { "content-encoding" }, "gzip");
        }
        let mut request = request.body(Full::from(body))?;
        for (name, value) in headers.iter().chain([(&USER_AGENT, &HeaderValue::from_static(AGENT))]) {
            request.headers_mut().entry(name).or_insert_with(|| value.clone());
        }
        Ok(request)
    }

    /// A backend may quote the credentials that it refuses.
    fn scrubbed(&self, mut words: String) -> String {
        let Destination { headers, uri, .. } = &self.destination;
        let values = headers.values().filter_map(|value| str::from_utf8(value.as_bytes()).ok());
        // Hiding a tenant called `1` would garble every status code.
        for secret in values.flat_map(str::split_whitespace).chain(uri.query()).filter(|word| word.len() > 3)
        {
            words = words.replace(secret, "<redacted>");
        }
        redact::message(&words.chars().take(MAX_MESSAGE_CHARS).collect::<String>()).to_string()
    }
}

fn is_about_tls(error: &(dyn Error + 'static)) -> bool {
    // An I/O error leaves the one that it wraps out of the chain.
    let wrapped = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
    error.is::<rustls::Error>() || wrapped.is_some_and(|wrapped| is_about_tls(wrapped))
}
