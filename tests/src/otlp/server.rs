//! Receives export requests, and checks that each follows its protocol.

use std::io::Read;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use flate2::read::GzDecoder;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::answer::Response;
use super::{Kind, Protocol, Request, Shared, messages};

pub(super) fn start(protocol: Protocol, tls: Option<TlsAcceptor>, shared: Arc<Shared>) -> Result<SocketAddr> {
    let (runtime, socket) =
        (tokio::runtime::Builder::new_current_thread().enable_all().build()?, TcpSocket::new_v4()?);
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let address = socket.local_addr()?;
    thread::spawn(move || runtime.block_on(listen(socket, protocol, tls, shared)));
    Ok(address)
}

async fn listen(
    socket: TcpSocket,
    protocol: Protocol,
    tls: Option<TlsAcceptor>,
    shared: Arc<Shared>,
) -> Result<()> {
    shared.may_listen.notified().await;
    let listener = socket.listen(64)?;
    loop {
        let ((stream, _), tls, shared) = (listener.accept().await?, tls.clone(), Arc::clone(&shared));
        tokio::spawn(async move {
            if let Err(error) = greet(stream, protocol, tls, Arc::clone(&shared)).await {
                shared.lock().errors.push(format!("{error:#}"));
            }
        });
    }
}

async fn greet(
    stream: TcpStream,
    protocol: Protocol,
    tls: Option<TlsAcceptor>,
    shared: Arc<Shared>,
) -> Result<()> {
    stream.set_nodelay(true)?;
    let Some(tls) = tls else { return serve(stream, protocol, shared).await };
    let stream = tls.accept(stream).await?;
    let is_h2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    ensure!(is_h2 == (protocol == Protocol::Grpc), "the wrong protocol was negotiated");
    serve(stream, protocol, shared).await
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    protocol: Protocol,
    shared: Arc<Shared>,
) -> Result<()> {
    let service = service_fn(move |request| {
        let shared = Arc::clone(&shared);
        async move {
            let response = export(request, protocol, &shared).await;
            response.inspect_err(|error| shared.lock().errors.push(format!("{error:#}")))
        }
    });
    let stream = TokioIo::new(stream);
    match protocol {
        Protocol::Http => http1::Builder::new().serve_connection(stream, service).await?,
        Protocol::Grpc => http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await?,
    }
    Ok(())
}

async fn export(request: hyper::Request<Incoming>, protocol: Protocol, shared: &Shared) -> Result<Response> {
    let (head, body) = request.into_parts();
    let (body, path) = (body.collect().await?.to_bytes(), head.uri.path().to_owned());
    let has = |name, value: &str| head.headers.get(name).is_some_and(|found| found == value);
    ensure!(head.method == "POST", "not a POST: {head:?}");
    let (was_compressed, payload) = match (protocol, &body[..]) {
        (Protocol::Http, whole) if has("content-type", "application/x-protobuf") => {
            (has("content-encoding", "gzip"), whole)
        }
        (Protocol::Grpc, [flag, a, b, c, d, message @ ..]) if has("content-type", "application/grpc") => {
            ensure!(u32::from_be_bytes([*a, *b, *c, *d]) as usize == message.len(), "not one whole frame");
            ensure!(
                has("te", "trailers") && (*flag == 0 || has("grpc-encoding", "gzip")),
                "bad gRPC: {head:?}"
            );
            (*flag == 1, message)
        }
        _ => bail!("not {protocol:?}: {head:?}"),
    };
    let mut plain = Vec::new();
    if was_compressed {
        GzDecoder::new(payload).read_to_end(&mut plain)?;
    } else {
        plain.extend(payload);
    }
    ensure!(plain.len() <= 4 << 20, "above gRPC's usual limit");
    let kind = kind(protocol, &path).with_context(|| format!("not an export: {path}"))?;
    let (time, items) = (Instant::now(), messages::decode(kind, &plain)?);
    ensure!(!items.is_empty(), "an empty request");
    let answer = {
        let mut state = shared.lock();
        let (answer, headers) = (state.answers[kind as usize], head.headers.clone());
        state.bytes.extend(plain);
        state.requests.push(Request { kind, time, path, headers, was_compressed, items, answer });
        answer
    };
    answer.give(protocol, &head.headers).await
}

fn kind(protocol: Protocol, path: &str) -> Option<Kind> {
    let index = match protocol {
        Protocol::Http => ["/traces", "/logs", "/metrics"].iter().position(|end| path.ends_with(end)),
        Protocol::Grpc => ["trace.v1.TraceService", "logs.v1.LogsService", "metrics.v1.MetricsService"]
            .iter()
            .position(|service| path == format!("/opentelemetry.proto.collector.{service}/Export")),
    };
    Some(Kind::ALL[index?])
}
