//! Turns spans, log records and metrics into OTLP's export requests, with wall-clock times.

use crate::{
    export::{
        LogRecord, Span, Value,
        metric::{Data, Distribution, Labels, Metric, Point},
        span::Link,
    },
    model::{Clock, Moment, Severity},
    util::lock,
};
use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response};
use opentelemetry::{
    Array, InstrumentationScope, KeyValue,
    trace::{self, SpanContext, SpanId, SpanKind, Status, TraceFlags, TraceState},
};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_proto::{
    tonic::{
        collector::{logs::v1::ExportLogsServiceRequest, metrics::v1::ExportMetricsServiceRequest},
        common::v1 as common,
        logs::v1::{self as logs, SeverityNumber},
        metrics::v1::{self as metrics, AggregationTemporality, metric, number_data_point::Value as Number},
        resource::v1 as resource,
    },
    transform::common::tonic::{Attributes, ResourceAttributesWithSchema},
};
use opentelemetry_sdk::{
    Resource,
    trace::{SpanData, SpanExporter as _, SpanLinks},
};
use prost::Message;
use std::{
    sync::{Arc, Mutex},
    time::SystemTime,
};

/// A metric with more points is split, so that it can be spread over several requests.
const POINTS_PER_PIECE: usize = 256;
const CUMULATIVE: i32 = AggregationTemporality::Cumulative as i32;

/// Encodes log records and metrics. It never changes, so threads can share it.
pub struct Encoder {
    resource: resource::Resource,
    scope: InstrumentationScope,
}

/// Encodes spans with opentelemetry-otlp, which leaves each request in one shared slot.
///
/// Two calls at once could take each other's request. Encoding needs `&mut self`, so the compiler rules that out.
pub struct SpanEncoder {
    exporter: SpanExporter,
    encoded: RequestCapture,
    scope: InstrumentationScope,
}

/// Captures the request that the library would send. The library's transport hides the reply and cannot spool.
#[derive(Clone, Debug, Default)]
struct RequestCapture(Arc<Mutex<Bytes>>);

#[async_trait::async_trait]
impl HttpClient for RequestCapture {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        *lock(&self.0) = request.into_body();
        Ok(Response::default())
    }
}

fn scope() -> InstrumentationScope {
    InstrumentationScope::builder("mountwatch").with_version(env!("CARGO_PKG_VERSION")).build()
}

impl SpanEncoder {
    pub fn new(resource: &Resource) -> Result<Self> {
        let encoded = RequestCapture::default();
        let mut exporter = SpanExporter::builder()
            .with_http()
            .with_protocol(Protocol::HttpBinary)
            // This endpoint is never contacted. Setting it keeps the library from parsing the variables.
            .with_endpoint("http://localhost")
            .with_http_client(encoded.clone())
            .build()?;
        exporter.set_resource(resource);
        Ok(Self { exporter, encoded, scope: scope() })
    }

    pub fn encode(&mut self, spans: &[Span], clock: &Clock) -> Result<Vec<u8>> {
        let batch = spans.iter().map(|span| self.span(span, clock)).collect();
        self.exporter.export(batch).now_or_never().context("the encoder did not finish")??;
        Ok(std::mem::take(&mut *lock(&self.encoded.0)).into())
    }

    fn span(&self, span: &Span, clock: &Clock) -> SpanData {
        let mut links = SpanLinks::default();
        links.links = span.links.iter().map(|link| trace::Link::with_context(context(*link))).collect();
        SpanData {
            span_context: context(Link { trace_id: span.trace_id, span_id: span.id }),
            parent_span_id: span.parent.map_or(SpanId::INVALID, SpanId::from),
            parent_span_is_remote: false,
            span_kind: if span.is_rpc() { SpanKind::Client } else { SpanKind::Internal },
            name: span.name.clone().into(),
            start_time: clock.wall_time(span.start),
            end_time: clock.wall_time(span.end),
            attributes: span.attributes.iter().map(attribute).collect(),
            dropped_attributes_count: 0,
            events: Default::default(),
            links,
            status: span.error.clone().map_or(Status::Unset, Status::error),
            instrumentation_scope: self.scope.clone(),
        }
    }
}

impl Encoder {
    pub fn new(resource: &Resource) -> Self {
        let attributes = ResourceAttributesWithSchema::from(resource).attributes.0;
        Self { resource: resource::Resource { attributes, ..Default::default() }, scope: scope() }
    }

    pub fn logs(&self, records: &[LogRecord], clock: &Clock) -> Vec<u8> {
        let log_records = records.iter().map(|record| log_record(record, clock)).collect();
        let scope_logs = vec![logs::ScopeLogs { scope: self.scope(), log_records, ..Default::default() }];
        let group =
            logs::ResourceLogs { resource: Some(self.resource.clone()), scope_logs, ..Default::default() };
        ExportLogsServiceRequest { resource_logs: vec![group] }.encode_to_vec()
    }

    pub fn metrics(&self, pieces: &[metrics::Metric]) -> Vec<u8> {
        let scoped =
            metrics::ScopeMetrics { scope: self.scope(), metrics: pieces.to_vec(), ..Default::default() };
        let resource = Some(self.resource.clone());
        let group = metrics::ResourceMetrics { resource, scope_metrics: vec![scoped], ..Default::default() };
        ExportMetricsServiceRequest { resource_metrics: vec![group] }.encode_to_vec()
    }

    fn scope(&self) -> Option<common::InstrumentationScope> {
        Some((&self.scope, None).into())
    }
}

fn context(link: Link) -> SpanContext {
    SpanContext::new(link.trace_id.into(), link.span_id.into(), TraceFlags::SAMPLED, false, TraceState::NONE)
}

fn attribute((key, value): &(&'static str, Value)) -> KeyValue {
    let value: opentelemetry::Value = match value.clone() {
        Value::Text(text) => text.into(),
        Value::Number(number) => number.into(),
        Value::Flag(flag) => flag.into(),
        Value::List(list) => {
            opentelemetry::Value::Array(Array::String(list.into_iter().map(Into::into).collect()))
        }
    };
    KeyValue::new(*key, value)
}

fn nanoseconds(moment: Moment, clock: &Clock) -> u64 {
    clock.wall_time(moment).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}

fn log_record(record: &LogRecord, clock: &Clock) -> logs::LogRecord {
    let severity = match record.severity {
        Severity::Info => SeverityNumber::Info,
        Severity::Warning => SeverityNumber::Warn,
        Severity::Critical => SeverityNumber::Error,
    };
    logs::LogRecord {
        time_unix_nano: nanoseconds(record.time, clock),
        observed_time_unix_nano: nanoseconds(clock.now, clock),
        severity_number: severity.into(),
        severity_text: record.severity.to_string(),
        body: Some(opentelemetry::Value::from(record.body.clone()).into()),
        attributes: Attributes::from(record.attributes.iter().map(attribute)).0,
        dropped_attributes_count: 0,
        flags: record.span.map_or(0, |_| TraceFlags::SAMPLED.to_u8().into()),
        trace_id: record.span.map(|span| span.trace_id.to_be_bytes().into()).unwrap_or_default(),
        span_id: record.span.map(|span| span.span_id.to_be_bytes().into()).unwrap_or_default(),
        event_name: "mountwatch.incident".into(),
    }
}

/// A metric without points has no pieces.
pub fn pieces(whole: &Metric, clock: &Clock) -> Vec<metrics::Metric> {
    let all: Vec<_> = match &whole.data {
        Data::Counter(points) => cut(points, |point| number(point, Number::AsInt(point.value as i64), clock))
            .map(|data_points| metrics::Sum {
                data_points,
                aggregation_temporality: CUMULATIVE,
                is_monotonic: true,
            })
            .map(metric::Data::Sum)
            .collect(),
        Data::Gauge(points) => cut(points, |point| number(point, Number::AsDouble(point.value), clock))
            .map(|data_points| metric::Data::Gauge(metrics::Gauge { data_points }))
            .collect(),
        Data::Histogram(points) => cut(points, |point| histogram(point, clock))
            .map(|data_points| metrics::Histogram { data_points, aggregation_temporality: CUMULATIVE })
            .map(metric::Data::Histogram)
            .collect(),
    };
    let piece = |data| metrics::Metric {
        name: whole.name.into(),
        description: whole.help.into(),
        unit: whole.unit.into(),
        metadata: Vec::new(),
        data: Some(data),
    };
    all.into_iter().map(piece).collect()
}

fn cut<T, U>(points: &[T], convert: impl Fn(&T) -> U) -> impl Iterator<Item = Vec<U>> {
    points.chunks(POINTS_PER_PIECE).map(move |chunk| chunk.iter().map(&convert).collect())
}

fn labels(labels: &Labels) -> Vec<common::KeyValue> {
    Attributes::from(labels.iter().map(|(key, value)| KeyValue::new(*key, value.clone()))).0
}

fn number<T>(point: &Point<T>, value: Number, clock: &Clock) -> metrics::NumberDataPoint {
    metrics::NumberDataPoint {
        attributes: labels(&point.labels),
        start_time_unix_nano: nanoseconds(point.start, clock),
        time_unix_nano: nanoseconds(clock.now, clock),
        value: Some(value),
        ..Default::default()
    }
}

fn histogram(point: &Point<Distribution>, clock: &Clock) -> metrics::HistogramDataPoint {
    metrics::HistogramDataPoint {
        attributes: labels(&point.labels),
        start_time_unix_nano: nanoseconds(point.start, clock),
        time_unix_nano: nanoseconds(clock.now, clock),
        count: point.value.counts.iter().sum(),
        sum: Some(point.value.sum),
        bucket_counts: point.value.counts.clone(),
        explicit_bounds: point.value.bounds.to_vec(),
        ..Default::default()
    }
}
