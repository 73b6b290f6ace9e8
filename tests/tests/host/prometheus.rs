//! A real Prometheus scrapes the agent, and the shipped alerts and dashboard work on what it gets.

use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use mountwatch_tests::grpc::{Code, Handling};
use mountwatch_tests::pattern::{elements, matches, require, require_mention};
use mountwatch_tests::{Driver, Hang, Launch, Node, PodVolume, call, settings};
use serde_json::{Value, json};

use crate::backend_viewer::free_addresses;
use crate::prometheus_server::{self, Prometheus, RULES, minutes_as_seconds};

const DASHBOARD: &str = include_str!("../../../deploy/monitoring/dashboard.json");
const RUNBOOK: &str = include_str!("../../../docs/causes.md");
const MANUAL: &str = include_str!("../../../docs/telemetry.md");
const PAGE: &str = r#"ALERTS{severity="critical", alertstate="firing"}"#;

#[test]
fn the_rules_pass_their_cases() -> Result<()> {
    let cases = Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy/monitoring/alerts.test.yaml");
    let promtool =
        Node::command(settings::prometheus("promtool")?).args(["test", "rules"]).arg(cases).output()?;
    ensure!(
        promtool.status.success(),
        "{}",
        String::from_utf8_lossy(&[promtool.stdout, promtool.stderr].concat())
    );
    Ok(())
}

#[test]
fn only_a_lasting_critical_incident_pages_and_every_panel_has_data() -> Result<()> {
    let (node, [listen], broken) = (Node::start()?, free_addresses()?, server_that_hangs_up()?);
    // With a broken backend and API server, the agent has something to say about its own health.
    let agent = Launch::new(&node, &["run", "--listen", &listen.to_string(), "--kubeconfig"])
        .argument(kubeconfig(&node, broken)?)
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &format!("http://{broken}"))
        .start()?;
    let prometheus = Prometheus::scraping(&node, listen)?;
    let (site, fuse) = PodVolume::on_fuse(&node)?;
    let volumes_series = format!(r#"{{k8s_volume_name="{}"}}"#, site.volume.name);

    let _checker = node.actor_with_arguments("fsck.ext4", &["-a", "/dev/null"])?;
    agent.expect_incident(json!({"cause": "helper-running", "severity": "info"}))?;
    prometheus.expect("mountwatch_build_info")?;
    prometheus.expect(r#"mountwatch_incidents_oldest_seconds{severity="info"} > 11"#)?;
    let raised = prometheus.query(r#"last_over_time({__name__="ALERTS", alertname=~".*Volume.*"}[1h])"#)?;
    ensure!(raised.is_empty(), "an alert, or a pending one, for a healthy volume or for info: {raised:?}");

    node.init().run(call::statfs(&site.path))?;
    node.init().run(call::mount_tmpfs(&node.directory("routine")?))?;
    fail_twice_in_view(&node, &prometheus)?;
    fail_a_csi_call_twice_in_view(&node, &prometheus)?;
    let hang = Hang::stopped_on(&node, site, fuse)?;
    let incident = agent.expect_incident(hang.diagnosis())?;
    require(&prometheus.expect(PAGE)?, json!({"node": incident["node"], "cause": incident["cause"]}))?;
    require_runbook_link(&prometheus)?;
    prometheus.expect(&format!("mountwatch_fuse_requests_in_flight{volumes_series} == 1"))?;
    require_data_in_every_panel(&prometheus, &incident["node"])?;
    require_data_from_the_manuals_queries(&prometheus)?;
    require_known_metrics(&prometheus)?;
    require_clean_exposition(&node, listen)?;
    prometheus.expect(r#"ALERTS{alertname="MountwatchDegraded", sense="cluster", alertstate="firing"}"#)?;
    prometheus.expect(r#"last_over_time(ALERTS{alertname="MountwatchExportFailing"}[1h])"#)?;
    let pages = prometheus.query(&format!("last_over_time({PAGE}[1h])"))?;
    ensure!(pages.len() == 1, "one fault, but these pages: {pages:?}");

    hang.release()?;
    agent.expect_recovery(&incident)?;
    prometheus.expect_gone(PAGE)?;
    prometheus.expect(&volumes_series)?;
    node.init().run(call::umount(&hang.site.path, 0))?;
    prometheus.expect_gone(&volumes_series)?;
    // They went while the agent was still being scraped.
    prometheus.expect("up == 1")?;

    agent.terminate()?;
    prometheus.expect(r#"ALERTS{alertname="MountwatchAgentDown"}"#).map(drop)
}

fn server_that_hangs_up() -> Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    thread::spawn(move || listener.incoming().for_each(drop));
    Ok(address)
}

pub fn kubeconfig(node: &Node, server: SocketAddr) -> Result<PathBuf> {
    let path = node.directory("kube")?.join("config");
    let kubeconfig = json!({
        "clusters": [{"name": "broken", "cluster": {"server": format!("http://{server}")}}],
        "contexts": [{"name": "broken", "context": {"cluster": "broken"}}],
        "current-context": "broken",
    });
    fs::write(node.outside(&path), kubeconfig.to_string())?;
    Ok(path)
}

/// A rate needs a series that was scraped before it rose.
fn fail_twice_in_view(node: &Node, prometheus: &Prometheus) -> Result<()> {
    let fail = || node.init().fail(call::umount(&node.directory("unmounted")?, 0), libc::EINVAL);
    fail()?;
    prometheus.expect(r#"mountwatch_calls_total{syscall="umount2", result="EINVAL"} == 1"#)?;
    fail()
}

fn require_runbook_link(prometheus: &Prometheus) -> Result<()> {
    let (alerts, paging) = (prometheus.api("alerts", &[])?, json!({"labels": {"severity": "critical"}}));
    let page = elements(&alerts["alerts"]).iter().find(|alert| matches(alert, &paging)).context("no page")?;
    let link = page["annotations"]["runbook_url"].as_str().unwrap_or_default();
    let anchor = link.strip_prefix("docs/causes.md#").with_context(|| format!("no link in {page}"))?;
    require_mention(RUNBOOK, format!("# `{anchor}`\n"))
}

/// Fills in the variables as Grafana does when one node is chosen from the list.
fn require_data_in_every_panel(prometheus: &Prometheus, node: &Value) -> Result<()> {
    let nodes = prometheus.api("label/node/values", &[("match[]", "mountwatch_build_info")])?;
    ensure!(nodes == json!([node]), "the list of nodes is {nodes}");
    require_mention(DASHBOARD, "label_values(mountwatch_build_info, node)")?;
    let dashboard: Value = serde_json::from_str(DASHBOARD)?;
    let mut evaluated = 0;
    for panel in elements(&dashboard["panels"]) {
        for target in elements(&panel["targets"]) {
            let query = target["expr"].as_str().context("no query")?.replace("$__rate_interval", "2m");
            let series = prometheus.expect(&query.replace(r#""$node""#, &node.to_string()))?;
            let elsewhere = prometheus.query(&query.replace("$node", "another-node"))?;
            ensure!(elsewhere.is_empty(), "{} ignores the choice of node: {series}", panel["title"]);
            evaluated += 1;
        }
    }
    assert_eq!(evaluated, DASHBOARD.matches(r#""expr""#).count());
    Ok(())
}

fn require_data_from_the_manuals_queries(prometheus: &Prometheus) -> Result<()> {
    let queries =
        MANUAL.lines().filter_map(|line| line.split_once("| Prometheus | `")?.1.strip_suffix("` |"));
    let answers = queries.map(|query| prometheus.expect(&minutes_as_seconds(query)));
    ensure!(!answers.collect::<Result<Vec<_>>>()?.is_empty(), "the manual has no PromQL");
    Ok(())
}

/// A misspelt name is no error to Prometheus, and can hide in one arm of an `or`.
fn require_known_metrics(prometheus: &Prometheus) -> Result<()> {
    let words = [DASHBOARD, RULES].map(|text| text.split(|c: char| !c.is_alphanumeric() && c != '_'));
    let names: BTreeSet<_> =
        words.into_iter().flatten().filter(|word| word.starts_with("mountwatch_")).collect();
    require(&prometheus.api("label/__name__/values", &[])?, json!(names))
}

fn require_clean_exposition(node: &Node, agent: SocketAddr) -> Result<()> {
    let page = node.outside(node.directory("scrape")?.join("metrics"));
    fs::write(&page, prometheus_server::get(agent, "/metrics", &[])?)?;
    let mut promtool = Node::command(settings::prometheus("promtool")?);
    let check = promtool.args(["check", "metrics"]).stdin(fs::File::open(page)?).output()?;
    ensure!(check.status.success(), "{}", String::from_utf8_lossy(&check.stderr));
    Ok(())
}

/// A third failure could open an incident, which would page.
fn fail_a_csi_call_twice_in_view(node: &Node, prometheus: &Prometheus) -> Result<()> {
    let (kubelet, driver) = (node.actor("kubelet")?, Driver::start(node)?);
    let publish = driver.publish(&driver.site(node)?);
    driver.handle(&publish.path, Handling::Fail(Code::NotFound, "no such volume".into()))?;
    kubelet.fail(publish.action(), Code::NotFound.errno())?;
    prometheus.expect(r#"mountwatch_csi_calls_total{code="NotFound"} == 1"#)?;
    kubelet.fail(publish.action(), Code::NotFound.errno())
}
