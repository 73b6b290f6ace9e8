//! Decodes the OTLP fields that tests check. It uses the specification's field numbers, not the agent's
//! library.

use prost::{DecodeError, Message};
use serde_json::{Value, json};

use super::Kind;
use crate::pattern::with;

const STATUS_CODE_ERROR: i32 = 2;
const CUMULATIVE: i32 = 2;

/// The three signals' requests differ only in their innermost items.
#[derive(Message)]
struct Request {
    #[prost(message, repeated, tag = "1")]
    groups: Vec<Group>,
}

#[derive(Message)]
struct Group {
    #[prost(message, required, tag = "1")]
    resource: Resource,
    #[prost(message, repeated, tag = "2")]
    scopes: Vec<Scope>,
}

#[derive(Message)]
struct Resource {
    #[prost(message, repeated, tag = "1")]
    attributes: Vec<KeyValue>,
}

#[derive(Message)]
struct Scope {
    #[prost(bytes, repeated, tag = "2")]
    items: Vec<Vec<u8>>,
}

#[derive(Message)]
struct Span {
    #[prost(bytes, tag = "1")]
    trace_id: Vec<u8>,
    #[prost(bytes, tag = "2")]
    span_id: Vec<u8>,
    #[prost(bytes, tag = "4")]
    parent_id: Vec<u8>,
    #[prost(string, tag = "5")]
    name: String,
    #[prost(int32, tag = "6")]
    kind: i32,
    #[prost(fixed64, tag = "7")]
    start_ns: u64,
    #[prost(fixed64, tag = "8")]
    end_ns: u64,
    #[prost(message, repeated, tag = "9")]
    attributes: Vec<KeyValue>,
    #[prost(message, repeated, tag = "13")]
    links: Vec<Link>,
    #[prost(message, required, tag = "15")]
    status: Status,
}

#[derive(Message)]
struct Link {
    #[prost(bytes, tag = "1")]
    trace_id: Vec<u8>,
    #[prost(bytes, tag = "2")]
    span_id: Vec<u8>,
}

#[derive(Message)]
struct Status {
    #[prost(int32, tag = "3")]
    code: i32,
}

#[derive(Message)]
struct Log {
    #[prost(fixed64, tag = "1")]
    time_ns: u64,
    #[prost(int32, tag = "2")]
    severity_number: i32,
    #[prost(string, tag = "3")]
    severity_text: String,
    #[prost(message, required, tag = "5")]
    body: AnyValue,
    #[prost(message, repeated, tag = "6")]
    attributes: Vec<KeyValue>,
    #[prost(bytes, tag = "9")]
    trace_id: Vec<u8>,
    #[prost(bytes, tag = "10")]
    span_id: Vec<u8>,
    #[prost(string, tag = "12")]
    event_name: String,
}

#[derive(Message)]
struct Metric {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "3")]
    unit: String,
    #[prost(message, optional, tag = "5")]
    gauge: Option<Points>,
    #[prost(message, optional, tag = "7")]
    sum: Option<Points>,
    #[prost(message, optional, tag = "9")]
    histogram: Option<Points>,
}

#[derive(Message)]
struct Points {
    #[prost(bytes, repeated, tag = "1")]
    points: Vec<Vec<u8>>,
    #[prost(int32, tag = "2")]
    temporality: i32,
}

#[derive(Message)]
struct NumberPoint {
    #[prost(fixed64, tag = "2")]
    start_ns: u64,
    #[prost(fixed64, tag = "3")]
    time_ns: u64,
    #[prost(double, optional, tag = "4")]
    real: Option<f64>,
    #[prost(sfixed64, optional, tag = "6")]
    integer: Option<i64>,
    #[prost(message, repeated, tag = "7")]
    attributes: Vec<KeyValue>,
}

#[derive(Message)]
struct HistogramPoint {
    #[prost(fixed64, tag = "2")]
    start_ns: u64,
    #[prost(fixed64, tag = "3")]
    time_ns: u64,
    #[prost(fixed64, tag = "4")]
    count: u64,
    #[prost(double, tag = "5")]
    sum: f64,
    #[prost(fixed64, repeated, tag = "6")]
    counts: Vec<u64>,
    #[prost(double, repeated, tag = "7")]
    bounds: Vec<f64>,
    #[prost(message, repeated, tag = "9")]
    attributes: Vec<KeyValue>,
}

#[derive(Message)]
struct KeyValue {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(message, required, tag = "2")]
    value: AnyValue,
}

#[derive(Message)]
struct AnyValue {
    #[prost(string, optional, tag = "1")]
    text: Option<String>,
    #[prost(bool, optional, tag = "2")]
    flag: Option<bool>,
    #[prost(int64, optional, tag = "3")]
    integer: Option<i64>,
    #[prost(message, optional, tag = "5")]
    list: Option<List>,
}

#[derive(Message)]
struct List {
    #[prost(message, repeated, tag = "1")]
    values: Vec<AnyValue>,
}

/// Returns the spans, log records or data points of a request.
pub fn decode(kind: Kind, body: &[u8]) -> Result<Vec<Value>, DecodeError> {
    let mut all = Vec::new();
    for group in Request::decode(body)?.groups {
        let resource = json!({"resource": object(&group.resource.attributes)});
        for item in group.scopes.iter().flat_map(|scope| &scope.items) {
            let values = match kind {
                Kind::Traces => vec![span(Span::decode(&item[..])?)],
                Kind::Logs => vec![log(Log::decode(&item[..])?)],
                Kind::Metrics => points(Metric::decode(&item[..])?)?,
            };
            all.extend(values.into_iter().map(|value| with(value, resource.clone())));
        }
    }
    Ok(all)
}

fn span(span: Span) -> Value {
    let link = |link: &Link| json!({"trace_id": hex(&link.trace_id), "span_id": hex(&link.span_id)});
    json!({
        "name": span.name,
        "kind": span.kind,
        "trace_id": hex(&span.trace_id),
        "span_id": hex(&span.span_id),
        "parent_id": hex(&span.parent_id),
        "start_ns": span.start_ns,
        "end_ns": span.end_ns,
        "failed": span.status.code == STATUS_CODE_ERROR,
        "links": span.links.iter().map(link).collect::<Value>(),
        "attributes": object(&span.attributes),
    })
}

fn log(log: Log) -> Value {
    json!({
        "event_name": log.event_name,
        "time_ns": log.time_ns,
        "severity_number": log.severity_number,
        "severity_text": log.severity_text,
        "body": value(&log.body),
        "trace_id": hex(&log.trace_id),
        "span_id": hex(&log.span_id),
        "attributes": object(&log.attributes),
    })
}

fn points(metric: Metric) -> Result<Vec<Value>, DecodeError> {
    let mut all = Vec::new();
    for (kind, data) in [("gauge", metric.gauge), ("sum", metric.sum), ("histogram", metric.histogram)] {
        let Some(Points { points, temporality }) = data else { continue };
        let cumulative = temporality == CUMULATIVE;
        let common =
            json!({"name": metric.name, "unit": metric.unit, "kind": kind, "cumulative": cumulative});
        for point in points {
            let own = match kind {
                "histogram" => histogram(HistogramPoint::decode(&point[..])?),
                _ => number(NumberPoint::decode(&point[..])?),
            };
            all.push(with(own, common.clone()));
        }
    }
    Ok(all)
}

fn number(point: NumberPoint) -> Value {
    json!({
        "start_ns": point.start_ns,
        "time_ns": point.time_ns,
        "value": point.integer.map(Value::from).or(point.real.map(Value::from)),
        "attributes": object(&point.attributes),
    })
}

fn histogram(point: HistogramPoint) -> Value {
    json!({
        "start_ns": point.start_ns,
        "time_ns": point.time_ns,
        "count": point.count,
        "sum": point.sum,
        "counts": point.counts,
        "bounds": point.bounds,
        "attributes": object(&point.attributes),
    })
}

fn hex(id: &[u8]) -> Option<String> {
    (!id.is_empty()).then(|| id.iter().map(|byte| format!("{byte:02x}")).collect())
}

fn value(any: &AnyValue) -> Value {
    let list = any.list.as_ref().map(|list| list.values.iter().map(value).collect());
    let text = any.text.clone().map(Value::from);
    text.or(any.flag.map(Value::from)).or(any.integer.map(Value::from)).or(list).unwrap_or_default()
}

fn object(attributes: &[KeyValue]) -> Value {
    Value::Object(attributes.iter().map(|each| (each.key.clone(), value(&each.value))).collect())
}
