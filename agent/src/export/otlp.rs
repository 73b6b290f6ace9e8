//! Sends spans to an OTLP backend over gRPC or HTTP, as the standard `OTEL_*` variables say.

use super::{Span, Value};
use crate::model::{Clock, Text, redact};
use anyhow::{Context, Result, anyhow, bail};
use hyper_rustls::HttpsConnectorBuilder;
use opentelemetry::{
    Array, InstrumentationScope, KeyValue,
    trace::{SpanContext, SpanId, SpanKind, Status, TraceFlags, TraceId, TraceState},
};
use opentelemetry_http::hyper::HyperClient;
use opentelemetry_otlp::{
    Protocol, SpanExporter, WithExportConfig, WithHttpConfig, WithTonicConfig,
    tonic_types::transport::ClientTlsConfig,
};
use opentelemetry_sdk::{
    Resource,
    trace::{SpanData, SpanExporter as _},
};
use std::{env, time::Duration};
use tokio::runtime::Handle;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Exporter {
    exporter: SpanExporter,
    runtime: Handle,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The setting for traces, or else the one for all signals.
fn setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// The libraries' messages can quote the endpoint, with its password.
fn scrubbed(error: impl ToString) -> anyhow::Error {
    let scrub = |word: &str| {
        if word.contains("://") || word.contains('@') { redact::source(word.as_bytes()) } else { word.into() }
            .to_string()
    };
    anyhow!(error.to_string().split(' ').map(scrub).collect::<Vec<_>>().join(" "))
}

impl Exporter {
    /// `None` if no endpoint is set, or export is switched off.
    pub fn from_environment(node: &Text, runtime: Handle) -> Result<Option<Self>> {
        let is = |name, value: &str| variable(name).is_some_and(|found| found.eq_ignore_ascii_case(value));
        let Some(endpoint) = setting("ENDPOINT")
            .filter(|_| !is("OTEL_SDK_DISABLED", "true") && !is("OTEL_TRACES_EXPORTER", "none"))
        else {
            return Ok(None);
        };
        let _inside = runtime.enter();
        let mut exporter =
            build(&endpoint).context("cannot export traces; check the OTEL_EXPORTER_OTLP_* variables")?;
        let detected = Resource::builder().build();
        let is_named = detected
            .get(&"service.name".into())
            .is_some_and(|name| !name.as_str().starts_with("unknown_service"));
        let defaults = [
            ("service.version", env!("CARGO_PKG_VERSION").to_owned()),
            ("k8s.node.name", node.to_string()),
            ("host.name", node.to_string()),
        ];
        let resource = Resource::builder_empty()
            .with_attributes(defaults.map(|(key, value)| KeyValue::new(key, value)))
            .with_attributes(detected.iter().map(|(key, value)| KeyValue::new(key.clone(), value.clone())))
            .with_attributes((!is_named).then(|| KeyValue::new("service.name", "mountwatch")));
        exporter.set_resource(&resource.build());
        Ok(Some(Self { exporter, runtime: runtime.clone() }))
    }

    /// Blocks until the backend has them, or the library's retries have run out.
    pub fn send(&self, spans: Vec<Span>, clock: &Clock) -> Result<()> {
        let batch = spans.into_iter().map(|span| span_data(span, clock)).collect();
        self.runtime.block_on(self.exporter.export(batch)).map_err(scrubbed)
    }
}

fn build(endpoint: &str) -> Result<SpanExporter> {
    let is_tls = endpoint.starts_with("https://");
    let built = match setting("PROTOCOL").as_deref() {
        Some("grpc") if is_tls => SpanExporter::builder()
            .with_tonic()
            .with_tls_config(ClientTlsConfig::new().with_native_roots())
            .build(),
        Some("grpc") => SpanExporter::builder().with_tonic().build(),
        None | Some("http/protobuf") => {
            if !is_tls && !endpoint.starts_with("http://") {
                bail!("the endpoint must start with http:// or https://");
            }
            let timeout = setting("TIMEOUT")
                .and_then(|millis| millis.parse().ok())
                .map_or(DEFAULT_TIMEOUT, Duration::from_millis);
            let builder = SpanExporter::builder().with_http().with_protocol(Protocol::HttpBinary);
            if is_tls {
                #[expect(deprecated, reason = "its successor, aws-lc, is a large C library")]
                let provider = rustls::crypto::ring::default_provider();
                let connector = HttpsConnectorBuilder::new()
                    .with_provider_and_native_roots(provider)?
                    .https_only()
                    .enable_http1()
                    .build();
                builder.with_http_client(HyperClient::new(connector, timeout, None)).build()
            } else {
                builder.with_http_client(HyperClient::with_default_connector(timeout, None)).build()
            }
        }
        Some(other) => bail!("protocol `{}` is not supported: use grpc or http/protobuf", Text::from(other)),
    };
    built.map_err(scrubbed)
}

fn span_data(span: Span, clock: &Clock) -> SpanData {
    let attribute = |(key, value): (&'static str, Value)| match value {
        Value::Text(text) => KeyValue::new(key, text),
        Value::Number(number) => KeyValue::new(key, number),
        Value::Flag(flag) => KeyValue::new(key, flag),
        Value::List(list) => KeyValue::new(
            key,
            opentelemetry::Value::Array(Array::String(list.into_iter().map(Into::into).collect())),
        ),
    };
    SpanData {
        span_context: SpanContext::new(
            TraceId::from(span.trace_id),
            SpanId::from(span.id),
            TraceFlags::SAMPLED,
            false,
            TraceState::NONE,
        ),
        parent_span_id: span.parent.map_or(SpanId::INVALID, SpanId::from),
        parent_span_is_remote: false,
        span_kind: SpanKind::Internal,
        name: span.name.into(),
        start_time: clock.wall_time(span.start),
        end_time: clock.wall_time(span.end),
        attributes: span.attributes.into_iter().map(attribute).collect(),
        dropped_attributes_count: 0,
        events: Default::default(),
        links: Default::default(),
        status: span.error.map_or(Status::Unset, Status::error),
        instrumentation_scope: InstrumentationScope::builder("mountwatch")
            .with_version(env!("CARGO_PKG_VERSION"))
            .build(),
    }
}
