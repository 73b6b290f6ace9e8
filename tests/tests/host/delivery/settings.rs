//! The standard variables say what goes where, and how.

use anyhow::Result;
use mountwatch_tests::otlp::{Kind, Protocol, Receiver};
use mountwatch_tests::pattern::{forbid_mention, require, require_mention};
use mountwatch_tests::{Launch, Node, names};
use serde_json::json;

use super::{Incident, launch};

on_both_protocols!(headers_compression_and_resource_apply_to_every_signal);

fn headers_compression_and_resource_apply_to_every_signal(protocol: Protocol) -> Result<()> {
    let (node, receiver, secret) = (Node::start()?, Receiver::up(protocol, None)?, names::hex(20));
    let agent = launch(&node, &receiver)
        .env("OTEL_EXPORTER_OTLP_HEADERS", &format!("Authorization=Basic%20{secret}== , x-tenant=a%2Cb"))
        .env("OTEL_EXPORTER_OTLP_LOGS_HEADERS", "x-tenant=logs")
        .env("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")
        .env("OTEL_EXPORTER_OTLP_METRICS_COMPRESSION", "none")
        .env("OTEL_SERVICE_NAME", "storage")
        .env("OTEL_RESOURCE_ATTRIBUTES", "k8s.cluster.name=east%201")
        .env("RUST_LOG", "trace")
        .start()?;
    let incident = Incident::stage(&node, &agent)?;

    let traces = receiver.expect_request(Kind::Traces, incident.span("stuck"))?;
    let logs = receiver.expect_request(Kind::Logs, incident.log())?;
    let metrics = receiver.expect_request(Kind::Metrics, json!({"name": "mountwatch.incidents.open"}))?;
    for request in [&traces, &metrics] {
        assert_eq!(request.headers["authorization"], format!("Basic {secret}=="));
        assert_eq!(request.headers["x-tenant"], "a,b");
    }
    assert!(logs.headers["x-tenant"] == "logs" && !logs.headers.contains_key("authorization"));
    assert_eq!([&traces, &logs, &metrics].map(|request| request.was_compressed), [true, true, false]);
    let resource = json!({
        "service.name": "storage",
        // Prometheus tells the nodes' series apart by this alone.
        "service.instance.id": incident.event["node"],
        "k8s.cluster.name": "east 1",
        "k8s.node.name": incident.event["node"],
    });
    for request in [traces, logs, metrics] {
        require(&request.items[0]["resource"], resource.clone())?;
        require_mention(request.headers["user-agent"].to_str()?, "mountwatch/")?;
    }
    let finished = agent.terminate()?;
    forbid_mention(finished.stdout + &finished.stderr, secret)
}

#[test]
fn each_signal_can_have_an_endpoint_and_a_protocol_of_its_own() -> Result<()> {
    let node = Node::start()?;
    let (general, logs, metrics) =
        (Receiver::start()?, Receiver::start()?, Receiver::up(Protocol::Grpc, None)?);
    let agent = launch(&node, &general)
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &format!("{}/base/", general.endpoint))
        .env("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT", &format!("{}/own/logs", logs.endpoint))
        .env("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", metrics.endpoint.trim_start_matches("http://"))
        .env("OTEL_EXPORTER_OTLP_METRICS_PROTOCOL", "grpc")
        .env("OTEL_EXPORTER_OTLP_METRICS_INSECURE", "true")
        .start()?;
    let incident = Incident::stage(&node, &agent)?;

    assert_eq!(general.expect_request(Kind::Traces, incident.span("stuck"))?.path, "/base/v1/traces");
    assert_eq!(logs.expect_request(Kind::Logs, incident.log())?.path, "/own/logs");
    metrics.expect_metric(json!({"name": "mountwatch.incidents.open", "kind": "gauge", "value": 1.0}))?;
    metrics.expect_metric(json!({"name": "mountwatch.calls", "kind": "sum", "cumulative": true}))?;
    metrics.expect_metric(json!({"name": "mountwatch.call.duration", "kind": "histogram", "unit": "s"}))?;
    agent.terminate()?;
    assert!(general.requests(Kind::Logs).is_empty() && general.requests(Kind::Metrics).is_empty());
    Ok(())
}

#[test]
fn what_is_switched_off_is_neither_sent_nor_spooled() -> Result<()> {
    let (node, disabled, only_logs) = (Node::start()?, Receiver::start()?, Receiver::start()?);
    let silent = launch(&node, &disabled).env("OTEL_SDK_DISABLED", "true").start()?;
    let logging = launch(&node, &only_logs)
        .env("OTEL_TRACES_EXPORTER", "none")
        .env("OTEL_METRICS_EXPORTER", "none")
        .start()?;
    let incident = Incident::stage(&node, &logging)?;
    silent.expect_incident(incident.hang.diagnosis())?;

    silent.terminate()?;
    logging.terminate()?;

    only_logs.expect_log(incident.log())?;
    assert!(only_logs.requests(Kind::Traces).is_empty() && only_logs.requests(Kind::Metrics).is_empty());
    assert!(disabled.raw_text().is_empty() && !node.outside(silent.state_dir.join("spool")).exists());
    super::expect_empty_spool(&node, &logging)?;
    super::expect_no_loss(&logging)
}

#[test]
fn a_bad_value_is_refused_in_one_line_that_keeps_its_secret() -> Result<()> {
    let (node, receiver, secret) = (Node::start()?, Receiver::start()?, names::hex(20));
    let secure = receiver.endpoint.replace("http:", "https:");
    for (name, value) in [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.endpoint.replace("http://", &format!("ftp://me:{secret}@"))),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json".into()),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", format!("-----BEGIN CERTIFICATE-----\n{secret}")),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "/dev/zero".into()),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "/dev/null".into()),
    ] {
        let launch = Launch::new(&node, &["run"]).env("OTEL_EXPORTER_OTLP_ENDPOINT", &secure);
        let refusal = launch.env(name, &value).refusal()?;
        require_mention(&refusal, name)?;
        forbid_mention(&refusal, &secret)?;
    }
    let launch = Launch::new(&node, &["run"]).env("OTEL_EXPORTER_OTLP_ENDPOINT", &receiver.endpoint);
    let agent =
        launch.env("OTEL_EXPORTER_OTLP_HEADERS", &format!("Authorization: Bearer {secret}")).start()?;
    let warnings = agent.terminate()?.stderr;
    require_mention(&warnings, "OTEL_EXPORTER_OTLP_HEADERS must be a list")?;
    forbid_mention(&warnings, &secret)
}
