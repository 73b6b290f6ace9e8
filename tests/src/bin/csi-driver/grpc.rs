//! Serves unary gRPC calls on a Unix socket.

use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixListener;

use crate::service::Driver;

/// Each message starts with a compression flag and its length.
const PREFIX_BYTES: usize = 5;
const OK: u16 = 0;
const INTERNAL: u16 = 13;

pub async fn serve(listener: UnixListener, driver: Arc<Driver>) -> Result<()> {
    loop {
        let (stream, driver) = (TokioIo::new(listener.accept().await?.0), driver.clone());
        let service = service_fn(move |request| answer(driver.clone(), request));
        tokio::spawn(http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service));
    }
}

async fn answer(
    driver: Arc<Driver>,
    request: Request<Incoming>,
) -> Result<Response<impl Body<Data = Bytes, Error = std::convert::Infallible>>> {
    let method = request.uri().path().rsplit('/').next().unwrap_or_default().to_owned();
    let frame = request.into_body().collect().await?.to_bytes();
    let call = move || driver.call(&method, frame.get(PREFIX_BYTES..).context("the request is cut short")?);

    let (mut frame, mut trailers) = (Vec::new(), HeaderMap::new());
    match tokio::task::spawn_blocking(call).await? {
        Ok(message) => {
            frame = prefixed(&message);
            trailers.insert("grpc-status", OK.into());
        }
        Err(error) => {
            trailers.insert("grpc-status", INTERNAL.into());
            trailers.insert("grpc-message", percent_encoded(&format!("{error:#}")).parse()?);
        }
    }
    let body = Full::new(Bytes::from(frame)).with_trailers(std::future::ready(Some(Ok(trailers))));
    Ok(Response::builder().header("content-type", "application/grpc").body(body)?)
}

pub fn prefixed(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

fn percent_encoded(text: &str) -> String {
    let encode = |byte| match byte {
        b' '..=b'~' if byte != b'%' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    text.bytes().map(encode).collect()
}
