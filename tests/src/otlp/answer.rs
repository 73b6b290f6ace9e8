//! Defines the answers that the test backend can give, over HTTP and gRPC.

use std::convert::Infallible;
use std::io::Write;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use hyper::HeaderMap;
use prost::Message;

use super::Protocol;

pub(super) type Response = hyper::Response<BoxBody<Bytes, Infallible>>;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Answer {
    #[default]
    Accept,
    /// Answers with a partial success that rejects one item.
    RejectOne,
    /// Answers with 503, or `UNAVAILABLE`.
    Unavailable,
    /// Asks for a pause of this many seconds: 429 with `Retry-After`, or `RESOURCE_EXHAUSTED` with
    /// `RetryInfo`.
    Throttle(u64),
    /// Answers with 503 and a date in `Retry-After`, or `UNAVAILABLE` with `RetryInfo`.
    Postpone(u64),
    /// Answers with 401 or `UNAUTHENTICATED`, and quotes the credentials.
    Refuse,
    /// Answers with 404, or `UNIMPLEMENTED`.
    Unsupported,
    Never,
}

/// Mirrors `google.rpc.Status`.
#[derive(Message)]
struct Status {
    #[prost(int32, tag = "1")]
    code: i32,
    #[prost(string, tag = "2")]
    message: String,
    #[prost(message, optional, tag = "3")]
    detail: Option<Any>,
}

#[derive(Message)]
struct Any {
    #[prost(string, tag = "1")]
    type_url: String,
    #[prost(message, required, tag = "2")]
    value: Wrapped,
}

/// A `RetryInfo` with its seconds has the same encoding as an export response with its rejected items.
#[derive(Message)]
struct Wrapped {
    #[prost(message, required, tag = "1")]
    number: u64,
}

impl Answer {
    pub(super) async fn give(self, protocol: Protocol, asked: &HeaderMap) -> Result<Response> {
        let (http_status, code, delay) = match self {
            Answer::Accept => return success(protocol, asked, Vec::new()),
            Answer::RejectOne => return success(protocol, asked, Wrapped { number: 1 }.encode_to_vec()),
            Answer::Unavailable => (503, 14, None),
            Answer::Throttle(seconds) => (429, 8, Some(seconds)),
            Answer::Postpone(seconds) => (503, 14, Some(seconds)),
            Answer::Refuse => (401, 16, None),
            Answer::Unsupported => (404, 12, None),
            Answer::Never => std::future::pending().await,
        };
        let credentials = asked.get("authorization").map(|value| value.to_str()).transpose()?;
        let message =
            format!("staged for {}", credentials.and_then(|it| it.rsplit(' ').next()).unwrap_or("all"));
        let type_url = "type.googleapis.com/google.rpc.RetryInfo".to_owned();
        let detail = delay.map(|number| Any { type_url, value: Wrapped { number } });
        let status = Status { code, message: message.clone(), detail }.encode_to_vec();
        if protocol == Protocol::Grpc {
            let response = hyper::Response::builder()
                .header("content-type", "application/grpc")
                .header("grpc-status", code)
                .header("grpc-message", message)
                .header("grpc-status-details-bin", BASE64_STANDARD_NO_PAD.encode(status));
            return Ok(response.body(Full::default().boxed())?);
        }
        let response = hyper::Response::builder().status(http_status);
        let response = match self {
            Answer::Throttle(seconds) => response.header("retry-after", seconds),
            Answer::Postpone(seconds) => {
                // The backend's clock is an hour behind.
                let now = SystemTime::now() - Duration::from_secs(3600);
                let then = httpdate::fmt_http_date(now + Duration::from_secs(seconds));
                response.header("date", httpdate::fmt_http_date(now)).header("retry-after", then)
            }
            _ => response,
        };
        Ok(response.header("content-type", "application/x-protobuf").body(Full::from(status).boxed())?)
    }
}

fn success(protocol: Protocol, asked: &HeaderMap, mut message: Vec<u8>) -> Result<Response> {
    let mut response = hyper::Response::builder();
    if protocol == Protocol::Http {
        return Ok(response
            .header("content-type", "application/x-protobuf")
            .body(Full::from(message).boxed())?);
    }
    // Go's server replies in the encoding of the request.
    let is_compressed = asked.contains_key("grpc-encoding");
    if is_compressed {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(&message)?;
        (message, response) = (encoder.finish()?, response.header("grpc-encoding", "gzip"));
    }
    let frame = [&[u8::from(is_compressed)], &(message.len() as u32).to_be_bytes()[..], &message].concat();
    let trailers = HeaderMap::from_iter([("grpc-status".parse()?, 0.into())]);
    let body = Full::from(frame).with_trailers(std::future::ready(Some(Ok(trailers))));
    Ok(response.header("content-type", "application/grpc").body(body.boxed())?)
}
