//! Reads each signal's destination and options from the standard `OTEL_*` variables.

use super::{
    Kind,
    tls::TlsFiles,
    variables::{Variable, Variables, or_ignore},
};
use crate::model::Text;
use anyhow::Result;
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use opentelemetry::KeyValue;
use opentelemetry_sdk::{Resource, resource::TelemetryResourceDetector};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(10);
const METRIC_INTERVAL: Duration = Duration::from_secs(60);
const BATCH_DELAY: Duration = Duration::from_millis(500);

pub struct Settings {
    pub destinations: Vec<Destination>,
    pub resource: Resource,
    pub metric_interval: Duration,
    /// Routine spans are batched for this long before they are sent.
    pub batch_delay: Duration,
}

pub struct Destination {
    pub kind: Kind,
    /// The URI has the full path, and no user or password.
    pub uri: Uri,
    pub is_grpc: bool,
    pub headers: HeaderMap,
    pub timeout: Duration,
    pub is_compressed: bool,
    /// This is `None` for plain text.
    pub tls: Option<TlsFiles>,
}

impl Settings {
    /// Returns `None` if no signal has an endpoint, or export is turned off.
    pub fn read(variables: &Variables, node: &Text) -> Result<Option<Self>> {
        let endpoint = |kind| Some((kind, variables.setting(kind, "ENDPOINT")?));
        let mut destinations = Vec::new();
        for (kind, endpoint) in Kind::ALL.into_iter().filter_map(endpoint) {
            if is_on(variables, kind) {
                destinations.push(Destination::read(variables, kind, &endpoint)?);
            }
        }
        if destinations.is_empty() {
            return Ok(None);
        }
        let duration = |name, least, default| {
            variables.get(name).and_then(|it| or_ignore(it.milliseconds(least))).unwrap_or(default)
        };
        Ok(Some(Self {
            destinations,
            resource: resource(variables, node),
            metric_interval: duration("OTEL_METRIC_EXPORT_INTERVAL", 100, METRIC_INTERVAL),
            // At zero an idle agent would spin.
            batch_delay: duration("OTEL_BSP_SCHEDULE_DELAY", 0, BATCH_DELAY).max(Duration::from_millis(10)),
        }))
    }
}

fn is_on(variables: &Variables, kind: Kind) -> bool {
    if variables.get("OTEL_SDK_DISABLED").and_then(|it| or_ignore(it.flag())) == Some(true) {
        return false;
    }
    let Some(switch) = variables.get(&kind.switch()) else { return true };
    let choice = match kind {
        _ if switch.value.split(',').any(|word| word.trim().eq_ignore_ascii_case("otlp")) => Ok(true),
        // Prometheus scrapes `/metrics`, so it needs no export.
        Kind::Metrics => switch.choice(&[("otlp", true), ("prometheus", false), ("none", false)]),
        _ => switch.choice(&[("otlp", true), ("none", false)]),
    };
    or_ignore(choice).unwrap_or(true)
}

impl Destination {
    fn read(variables: &Variables, kind: Kind, endpoint: &Variable) -> Result<Self> {
        let setting = |name| variables.setting(kind, name);
        let is_set =
            |name, no, yes| setting(name).map_or(Ok(false), |it| it.choice(&[(no, false), (yes, true)]));
        let is_grpc = is_set("PROTOCOL", "http/protobuf", "grpc")?;
        let scheme = match endpoint.value.contains("://") || !is_grpc {
            true => "",
            false if is_set("INSECURE", "false", "true")? => "http://",
            false => "https://",
        };
        let path = |given: &Uri| {
            let query = given.query().map(|query| format!("?{query}")).unwrap_or_default();
            match variables.own(kind, "ENDPOINT") {
                _ if is_grpc => kind.grpc_path().to_owned(),
                Some(_) => format!("{}{query}", given.path()),
                None => format!("{}/v1/{}{query}", given.path().trim_end_matches('/'), kind.name()),
            }
        };
        let uri = address(&format!("{scheme}{}", endpoint.value), path)
            .ok_or_else(|| endpoint.refusal("must be a URL that starts with http:// or https://"))?;
        let files =
            || TlsFiles::new(setting("CERTIFICATE"), setting("CLIENT_CERTIFICATE"), setting("CLIENT_KEY"));
        let timeout =
            setting("TIMEOUT").and_then(|timeout| or_ignore(timeout.milliseconds(0))).unwrap_or(TIMEOUT);
        Ok(Self {
            kind,
            tls: (uri.scheme_str() == Some("https")).then(files).transpose()?,
            uri,
            is_grpc,
            headers: setting("HEADERS").as_ref().map(headers).unwrap_or_default(),
            // Zero stands for no limit.
            timeout: if timeout.is_zero() { Duration::from_millis(u32::MAX.into()) } else { timeout },
            is_compressed: is_set("COMPRESSION", "none", "gzip")?,
        })
    }
}

fn address(url: &str, path: impl FnOnce(&Uri) -> String) -> Option<Uri> {
    let given: Uri = url.parse().ok()?;
    let scheme = given.scheme_str().filter(|scheme| matches!(*scheme, "http" | "https"))?;
    let host = given.host().filter(|host| !host.is_empty())?;
    let authority = given.authority()?.as_str().rsplit('@').next()?;
    // The parser accepts any text as a port, and the connection would then go to the default port.
    let is_port_valid = given.port_u16().is_some() || authority.trim_end_matches(':') == host;
    is_port_valid.then(|| format!("{scheme}://{authority}{}", path(&given)).parse().ok())?
}

fn headers(variable: &Variable) -> HeaderMap {
    let mut headers = HeaderMap::new();
    for (name, value) in variable.pairs() {
        let added = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok()).and_then(
            |(name, mut value)| {
                value.set_sensitive(true);
                headers.try_insert(name, value).ok()
            },
        );
        or_ignore(added.ok_or_else(|| variable.refusal("has an entry that is no valid header")));
    }
    headers
}

fn resource(variables: &Variables, node: &Text) -> Resource {
    let mut attributes = vec![
        KeyValue::new("service.name", "mountwatch"),
        KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
        // Prometheus ignores the other attributes, and without this one merges all nodes into one series.
        KeyValue::new("service.instance.id", node.to_string()),
        KeyValue::new("k8s.node.name", node.to_string()),
        KeyValue::new("host.name", node.to_string()),
    ];
    if let Some(given) = variables.get("OTEL_RESOURCE_ATTRIBUTES") {
        for (key, value) in given.pairs() {
            attributes.push(KeyValue::new(key.to_owned(), String::from_utf8_lossy(&value).into_owned()));
        }
    }
    attributes
        .extend(variables.get("OTEL_SERVICE_NAME").map(|name| KeyValue::new("service.name", name.value)));
    // Of two attributes with one key, the later wins.
    let builder = Resource::builder_empty().with_detector(Box::new(TelemetryResourceDetector));
    builder.with_attributes(attributes).build()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `_NAME=value` is short for `OTEL_EXPORTER_OTLP_NAME=value`.
    fn read(assignments: &str) -> Result<Option<Settings>> {
        let pair = |word: &str| {
            let (name, value) = word.split_once('=').unwrap();
            let prefix = if name.starts_with('_') { "OTEL_EXPORTER_OTLP" } else { "" };
            (format!("{prefix}{name}"), value.to_owned())
        };
        Settings::read(&assignments.split(' ').map(pair).collect(), &"node1".into())
    }

    fn uris(assignments: &str) -> Vec<String> {
        let destinations = read(assignments).unwrap().into_iter().flat_map(|it| it.destinations);
        destinations.map(|it| it.uri.to_string()).collect()
    }

    #[test]
    fn only_the_general_endpoint_gets_a_path_added() {
        assert_eq!(
            uris(
                "_ENDPOINT=http://u:p@a:1/base/?q=1 _LOGS_ENDPOINT=https://b _METRICS_ENDPOINT=http://[::1]:2/m/"
            ),
            ["http://a:1/base/v1/traces?q=1", "https://b/", "http://[::1]:2/m/"]
        );
        assert_eq!(uris("_ENDPOINT= _LOGS_ENDPOINT=http://b/l"), ["http://b/l"]);
    }

    #[test]
    fn insecure_counts_only_for_grpc_without_a_scheme() {
        for (more, start) in [
            ("a:1", "https://a:1"),
            ("a:1 _INSECURE=TRUE", "http://a:1"),
            ("https://a:1 _INSECURE=true", "https://a:1"),
            ("http://a:1/ _INSECURE=false", "http://a:1"),
        ] {
            let expected = Kind::ALL.map(|kind| format!("{start}{}", kind.grpc_path()));
            assert_eq!(uris(&format!("_PROTOCOL=grpc _ENDPOINT={more}")), expected);
        }
    }

    #[test]
    fn signals_can_be_switched_off() {
        let some =
            "OTEL_TRACES_EXPORTER=console,otlp OTEL_LOGS_EXPORTER=None OTEL_METRICS_EXPORTER=prometheus";
        assert_eq!(uris(&format!("_ENDPOINT=http://a {some}")), ["http://a/v1/traces"]);
        assert!(read("_ENDPOINT=bad OTEL_SDK_DISABLED=True").unwrap().is_none());
        assert!(read("_PROTOCOL=bad").unwrap().is_none());
    }

    #[test]
    fn a_refusal_names_the_variable_and_not_its_value() {
        for bad in [
            "_ENDPOINT=user:hush@a:1",
            "_ENDPOINT=ftp://user:hush@a",
            "_LOGS_ENDPOINT=http://a:hush",
            "_ENDPOINT=http://a:99999",
            "_PROTOCOL=hush",
            "_METRICS_COMPRESSION=zstd",
            "_CLIENT_KEY=hush",
        ] {
            let refusal = format!("{:#}", read(&format!("_ENDPOINT=https://a {bad}")).err().expect(bad));
            assert!(
                refusal.contains(bad.split('=').next().unwrap()) && !refusal.contains("hush"),
                "{refusal}"
            );
        }
    }

    #[test]
    fn a_bad_value_that_has_a_safe_default_is_ignored() {
        let bad = "_HEADERS=a=b,hush,c:d=e _TIMEOUT=10s OTEL_SDK_DISABLED=1 OTEL_TRACES_EXPORTER=jaeger \
                   OTEL_METRIC_EXPORT_INTERVAL=0 OTEL_BSP_SCHEDULE_DELAY=-1 OTEL_RESOURCE_ATTRIBUTES=hush";
        let settings = read(&format!("_ENDPOINT=http://a {bad}")).unwrap().unwrap();
        let traces = &settings.destinations[0];
        assert_eq!((traces.timeout, traces.headers.len(), settings.destinations.len()), (TIMEOUT, 1, 3));
        assert_eq!((settings.metric_interval, settings.batch_delay), (METRIC_INTERVAL, BATCH_DELAY));
    }

    #[test]
    fn the_service_name_beats_the_attributes_which_beat_the_defaults() {
        let given = "OTEL_RESOURCE_ATTRIBUTES=service.name=a,host.name=b%2Cc, OTEL_SERVICE_NAME=d";
        let resource = read(&format!("_ENDPOINT=http://a {given}")).unwrap().unwrap().resource;
        let values =
            ["service.name", "host.name", "k8s.node.name"].map(|key| resource.get(&key.into()).unwrap());
        assert_eq!(values.map(|value| value.to_string()), ["d", "b,c", "node1"]);
    }

    #[test]
    fn the_instance_is_the_node_unless_it_is_given() {
        for (more, expected) in [("", "node1"), ("service.instance.id=east/node1", "east/node1")] {
            let settings =
                read(&format!("_ENDPOINT=http://a OTEL_RESOURCE_ATTRIBUTES={more}")).unwrap().unwrap();
            assert_eq!(settings.resource.get(&"service.instance.id".into()), Some(expected.into()));
        }
    }
}
