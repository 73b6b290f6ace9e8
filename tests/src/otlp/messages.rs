//! Decodes the OTLP fields that tests look at, by the specification's numbers and not by the agent's library.

use prost::{DecodeError, Message};
use serde_json::{Value, json};

const STATUS_CODE_ERROR: i32 = 2;

#[derive(Message)]
struct Request {
    #[prost(message, repeated, tag = "1")]
    resource_spans: Vec<ResourceSpans>,
}

#[derive(Message)]
struct ResourceSpans {
    #[prost(message, required, tag = "1")]
    resource: Resource,
    #[prost(message, repeated, tag = "2")]
    scope_spans: Vec<ScopeSpans>,
}

#[derive(Message)]
struct Resource {
    #[prost(message, repeated, tag = "1")]
    attributes: Vec<KeyValue>,
}

#[derive(Message)]
struct ScopeSpans {
    #[prost(message, repeated, tag = "2")]
    spans: Vec<Span>,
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
    #[prost(fixed64, tag = "7")]
    start_ns: u64,
    #[prost(fixed64, tag = "8")]
    end_ns: u64,
    #[prost(message, repeated, tag = "9")]
    attributes: Vec<KeyValue>,
    #[prost(message, required, tag = "15")]
    status: Status,
}

#[derive(Message)]
struct Status {
    #[prost(int32, tag = "3")]
    code: i32,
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
}

pub fn decode(body: &[u8]) -> Result<Vec<Value>, DecodeError> {
    let mut spans = Vec::new();
    for group in Request::decode(body)?.resource_spans {
        spans.extend(group.scope_spans.iter().flat_map(|scope| &scope.spans).map(|span| {
            json!({
                "name": span.name,
                "trace_id": hex(&span.trace_id),
                "span_id": hex(&span.span_id),
                "parent_id": hex(&span.parent_id),
                "start_ns": span.start_ns,
                "end_ns": span.end_ns,
                "failed": span.status.code == STATUS_CODE_ERROR,
                "attributes": object(&span.attributes),
                "resource": object(&group.resource.attributes),
            })
        }));
    }
    Ok(spans)
}

fn hex(id: &[u8]) -> Option<String> {
    (!id.is_empty()).then(|| id.iter().map(|byte| format!("{byte:02x}")).collect())
}

fn object(attributes: &[KeyValue]) -> Value {
    let field = |KeyValue { key, value }: &KeyValue| {
        let text = value.text.clone().map(Value::from);
        (key.clone(), text.or(value.flag.map(Value::from)).or(value.integer.map(Value::from)))
    };
    attributes.iter().map(field).collect()
}
