//! A receiver built on the OpenTelemetry Collector accepts the agent's traces, over both protocols.

use std::net::{TcpListener, TcpStream};

use anyhow::{Context, Result};
use mountwatch_tests::{Hang, Launch, Node, settings, wait};

fn free_ports() -> Result<[u16; 2]> {
    let (first, second) = (TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?);
    Ok([first.local_addr()?.port(), second.local_addr()?.port()])
}

fn traces_show_in_otel_tui(protocol: &str) -> Result<()> {
    let node = Node::start()?;
    let [grpc, http] = free_ports()?;
    let port = if protocol == "grpc" { grpc } else { http };
    let tmux = |words: &[&str]| node.run(&[&["tmux", "-f", "/dev/null", "-S", "/run/tmux"], words].concat());
    let viewer = settings::tool("otel-tui")?.display().to_string();
    let (grpc, http) = (format!("--grpc={grpc}"), format!("--http={http}"));
    let listen = [&viewer, "--host=127.0.0.1", &grpc, &http, "--disable-internal-metrics"];
    tmux(&[&["new-session", "-d", "-x", "240", "-y", "100", "env", "HOME=/run"], &listen[..]].concat())?;
    wait::until("otel-tui listens", || Ok(TcpStream::connect(("127.0.0.1", port)).is_ok()))?;
    // Staged before the agent starts, so that the stuck span is in the only trace.
    let hang = Hang::stopped(&node)?;
    let agent = Launch::new(&node, &["run"])
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &format!("http://127.0.0.1:{port}"))
        .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        .start()?;
    let expect_on_screen = |text: &str| {
        let screen = || tmux(&["capture-pane", "-p"]);
        wait::until(&format!("the screen shows {text}"), || Ok(screen()?.contains(text)))
            .with_context(|| format!("{}\n{}", screen().unwrap_or_default(), agent.transcript()))
    };

    expect_on_screen("mountwatch")?;
    let incident = agent.expect_incident(hang.diagnosis())?;
    tmux(&["send-keys", "Enter"])?;
    expect_on_screen("stuck")?;
    expect_on_screen(incident["trace_ids"][0].as_str().context("the incident has no trace")?)?;
    expect_on_screen(&hang.site.pod.name)
}

#[test]
fn over_grpc() -> Result<()> {
    traces_show_in_otel_tui("grpc")
}

#[test]
fn over_http() -> Result<()> {
    traces_show_in_otel_tui("http/protobuf")
}
