//! Interprets a backend's reply according to the OTLP specification.

use super::gzip;
use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use http::{HeaderMap, StatusCode};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use percent_encoding::percent_decode_str;
use prost::Message;
use std::time::{Duration, SystemTime};

pub const MAX_REPLY_BYTES: usize = 1 << 20;

pub struct Reply {
    pub status: StatusCode,
    /// The headers include the trailers.
    pub headers: HeaderMap,
    /// This is `None` if the body is above the limit.
    pub body: Option<Vec<u8>>,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// The backend accepted the request, except for this many items.
    Accepted {
        rejected: u64,
    },
    /// The request should be sent again, but not before `after`.
    Transient {
        reason: &'static str,
        after: Duration,
    },
    Refused,
    /// The backend does not support this signal.
    Unsupported,
}

/// Holds a verdict and the message from the backend or the network.
pub struct Outcome(pub Verdict, pub String);

/// `google.rpc.Status`.
#[derive(Message)]
struct Status {
    #[prost(string, tag = "2")]
    message: String,
    #[prost(message, repeated, tag = "3")]
    details: Vec<Detail>,
}

#[derive(Message)]
struct Detail {
    #[prost(string, tag = "1")]
    type_url: String,
    #[prost(bytes, tag = "2")]
    value: Vec<u8>,
}

#[derive(Message)]
struct RetryInfo {
    #[prost(message, required, tag = "1")]
    delay: Delay,
}

#[derive(Message)]
struct Delay {
    #[prost(int64, tag = "1")]
    seconds: i64,
    #[prost(int32, tag = "2")]
    nanos: i32,
}

/// Lists gRPC's status codes by number, and whether each should always be retried.
const CODES: [(&str, bool); 17] = [
    ("OK", false),
    ("CANCELLED", true),
    ("UNKNOWN", false),
    ("INVALID_ARGUMENT", false),
    ("DEADLINE_EXCEEDED", true),
    ("NOT_FOUND", false),
    ("ALREADY_EXISTS", false),
    ("PERMISSION_DENIED", false),
    ("RESOURCE_EXHAUSTED", false),
    ("FAILED_PRECONDITION", false),
    ("ABORTED", true),
    ("OUT_OF_RANGE", true),
    ("UNIMPLEMENTED", false),
    ("INTERNAL", false),
    ("UNAVAILABLE", true),
    ("DATA_LOSS", true),
    ("UNAUTHENTICATED", false),
];

impl Reply {
    pub fn over_http(&self) -> Outcome {
        let verdict = match (self.status.as_u16(), self.retry_after()) {
            // A backend's web port answers every path with its page.
            (200..300, _) if self.header("content-type").is_some_and(|it| it.starts_with("text/html")) => {
                return Outcome(Verdict::Refused, "the reply is a web page, so this is no OTLP port".into());
            }
            (200..300, _) => return accepted(self.body.as_deref()),
            (429, after) | (502..=504, after @ Some(_)) => throttled(after.unwrap_or_default()),
            (502..=504, None) => UNAVAILABLE,
            (404, _) => Verdict::Unsupported,
            _ => Verdict::Refused,
        };
        let status = self.body.as_deref().and_then(|body| Status::decode(body).ok()).unwrap_or_default();
        Outcome(verdict, format!("HTTP {} {}", self.status, status.message))
    }

    pub fn over_grpc(&self) -> Outcome {
        let code = self.header("grpc-status").and_then(|code| CODES.get(code.parse::<usize>().ok()?));
        let Some(&(code, is_transient)) = code else {
            return match self.status.is_success() {
                true => Outcome(Verdict::Refused, "the reply is not gRPC, or is above 1 MiB".into()),
                // A proxy has answered.
                false => self.over_http(),
            };
        };
        let verdict = match (code, self.retry_info()) {
            ("OK", _) => return accepted(self.unframed().as_deref()),
            ("UNIMPLEMENTED", _) => Verdict::Unsupported,
            (_, Some(after)) if is_transient || code == "RESOURCE_EXHAUSTED" => throttled(after),
            _ if is_transient => UNAVAILABLE,
            _ => Verdict::Refused,
        };
        let message = percent_decode_str(self.header("grpc-message").unwrap_or_default()).decode_utf8_lossy();
        Outcome(verdict, format!("gRPC {code} {message}"))
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    fn retry_after(&self) -> Option<Duration> {
        let date = |name| httpdate::parse_http_date(self.header(name)?).ok();
        let seconds = self.header("retry-after")?.parse().ok();
        // A date is on the backend's clock, which may differ from the node's.
        let now = date("date").unwrap_or_else(SystemTime::now);
        seconds.map(Duration::from_secs).or_else(|| date("retry-after")?.duration_since(now).ok())
    }

    fn retry_info(&self) -> Option<Duration> {
        let encoded = self.header("grpc-status-details-bin")?.trim_end_matches('=');
        let status = Status::decode(&*BASE64_STANDARD_NO_PAD.decode(encoded).ok()?).ok()?;
        let detail = status.details.iter().find(|it| it.type_url.ends_with("/google.rpc.RetryInfo"))?;
        let Delay { seconds, nanos } = RetryInfo::decode(&*detail.value).ok()?.delay;
        Some(Duration::from_secs(seconds.max(0) as u64) + Duration::from_nanos(nanos.max(0) as u64))
    }

    fn unframed(&self) -> Option<Vec<u8>> {
        match self.body.as_deref()? {
            [1, _, _, _, _, compressed @ ..] => gzip::expand(compressed, MAX_REPLY_BYTES).ok(),
            frame => Some(frame.get(5..).unwrap_or_default().to_vec()),
        }
    }
}

const UNAVAILABLE: Verdict = Verdict::Transient { reason: "unavailable", after: Duration::ZERO };

fn throttled(after: Duration) -> Verdict {
    Verdict::Transient { reason: "throttled", after }
}

fn accepted(body: Option<&[u8]>) -> Outcome {
    let Some(body) = body else { return Outcome(Verdict::Refused, "the reply is above 1 MiB".into()) };
    // The three signals' responses are the same on the wire.
    let response = ExportTraceServiceResponse::decode(body).unwrap_or_default();
    let partial = response.partial_success.unwrap_or_default();
    Outcome(Verdict::Accepted { rejected: partial.rejected_spans.max(0) as u64 }, partial.error_message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(status: u16, headers: &[(&str, &str)]) -> Reply {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        Reply { status: status.try_into().unwrap(), headers: headers.collect(), body: Some(Vec::new()) }
    }

    fn is_transient(outcome: Outcome) -> bool {
        matches!(outcome.0, Verdict::Transient { .. })
    }

    #[test]
    fn only_the_specifications_codes_are_retried() {
        let http =
            (200..600).filter(|status| is_transient(reply(*status, &[("retry-after", "1")]).over_http()));
        assert_eq!(http.collect::<Vec<_>>(), [429, 502, 503, 504]);
        let grpc = |code: &u8| is_transient(reply(200, &[("grpc-status", &code.to_string())]).over_grpc());
        assert_eq!((0..20).filter(grpc).collect::<Vec<_>>(), [1, 4, 10, 11, 14, 15]);
        assert!(is_transient(reply(503, &[]).over_grpc()));
    }

    #[test]
    fn a_date_is_read_against_the_backends_clock() {
        let dates =
            [("date", "Sun, 06 Nov 1994 08:49:37 GMT"), ("retry-after", "Sun, 06 Nov 1994 08:50:07 GMT")];
        assert_eq!(reply(503, &dates).over_http().0, throttled(Duration::from_secs(30)));
        assert_eq!(reply(503, &dates[1..]).over_http().0, UNAVAILABLE);
    }

    #[test]
    fn a_success_that_is_not_otlp_is_no_delivery() {
        assert_eq!(
            reply(200, &[("content-type", "text/html; charset=utf-8")]).over_http().0,
            Verdict::Refused
        );
        assert_eq!(reply(200, &[]).over_grpc().0, Verdict::Refused);
        assert_eq!(Reply { body: None, ..reply(200, &[]) }.over_http().0, Verdict::Refused);
    }
}
