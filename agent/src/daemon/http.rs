//! Serves `--listen`: `/metrics`, `/healthz` and `/readyz`, and nothing else.

use super::Health;
use crate::{
    export::{Metrics, prometheus},
    model::Text,
    util,
};
use anyhow::Result;
use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::Full;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use std::{collections::VecDeque, sync::Arc, time::Duration};
use tokio::{net::TcpListener, task::JoinHandle, time::timeout};

/// Above this limit the oldest connection is closed, so that idle clients cannot block a health check.
const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const TIMEOUT: Duration = Duration::from_secs(30);

pub struct Pages {
    pub health: Arc<Health>,
    pub metrics: Arc<Metrics>,
    pub node: Text,
}

pub async fn serve(listener: std::net::TcpListener, pages: Arc<Pages>) -> Result<()> {
    listener.set_nonblocking(true)?;
    let (listener, mut connections) = (TcpListener::from_std(listener)?, VecDeque::<JoinHandle<_>>::new());
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() == MAX_CONNECTIONS {
            connections.pop_front().inspect(JoinHandle::abort);
        }
        let pages = Arc::clone(&pages);
        let service = service_fn(move |request| std::future::ready(respond(&request, &pages)));
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        connections.push_back(tokio::spawn(timeout(TIMEOUT, connection)));
    }
}

fn respond<B>(request: &Request<B>, pages: &Pages) -> http::Result<Response<Full<Bytes>>> {
    let (path, health) = (request.uri().path(), &pages.health);
    let (status, text) = match (path, health.stalled(util::now())) {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            (StatusCode::METHOD_NOT_ALLOWED, "only GET".to_owned())
        }
        ("/metrics", _) => {
            let text = prometheus::text(&pages.metrics.collect(), &pages.node);
            return Response::builder().header(CONTENT_TYPE, prometheus::CONTENT_TYPE).body(text.into());
        }
        ("/healthz" | "/readyz", Some(thread)) => {
            (StatusCode::SERVICE_UNAVAILABLE, format!("the {thread} thread has stalled"))
        }
        ("/readyz", _) if !health.is_ready() => (StatusCode::SERVICE_UNAVAILABLE, "starting".to_owned()),
        ("/healthz" | "/readyz", _) => (StatusCode::OK, "ok".to_owned()),
        _ => (StatusCode::NOT_FOUND, "not found".to_owned()),
    };
    Response::builder()
        .status(status)
        .header(CONTENT_TYPE, "text/plain; charset=utf-8")
        .body((text + "\n").into())
}
