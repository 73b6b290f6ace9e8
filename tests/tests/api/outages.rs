//! An API server that is slow, absent or forbidding costs names, and never an incident.

use anyhow::{Result, ensure};
use mountwatch_tests::kubernetes::RELEASE;
use mountwatch_tests::pattern::{elements, forbid_mention, require, require_mention, with};
use mountwatch_tests::{Agent, settings, wait};
use serde_json::{Value, json};

use crate::site::{Site, Tenant};

fn degraded() -> Value {
    json!({"degraded": [{"sense": "cluster"}]})
}

/// Stages a hang while the API server is of no use, and requires its incident at the deadline.
/// Then has `mend` bring the server back, and requires the names.
fn hang_during_outage(
    site: &mut Site,
    agent: &Agent,
    tenant: &Tenant,
    mend: impl FnOnce(&mut Site) -> Result<()>,
) -> Result<()> {
    let hang = site.hang(tenant)?;
    let pods = json!([{"uid": tenant.site.pod.uid}]);
    let opened = agent.expect_incident(json!({"state": "open", "pods": pods}))?;
    let incident = agent.expect_incident(json!({"id": opened["id"], "cause": "fuse-daemon-stopped"}))?;
    require(&incident, json!({"culprit": hang.fuse.daemon.json(), "volumes": [{"pvc": null}]}))?;
    // The agent's own account of the delay. Any wait for the server would show as seconds more.
    let age = incident["age_ms"].as_f64().unwrap_or(f64::MAX);
    ensure!(age < 2.0 * settings::quiet_period().as_millis() as f64, "the diagnosis waited: {incident:#}");

    agent.expect(degraded())?;
    wait::until("`why` says that names are missing", || {
        Ok(agent.why(&site.node).answer(1)?["degraded"].to_string().contains("names from the API"))
    })?;

    mend(site)?;
    // The agent backs off from a server that fails, for longer than an expectation waits.
    let named = || Ok(agent.events(with(tenant.names(), json!({"id": opened["id"]})))?.pop());
    wait::slowly("the incident has its names", named).map_err(|error| error.context(agent.transcript()))?;
    wait::slowly("nothing is said to be missing", || {
        let answer = agent.why(&site.node).answer(1)?;
        Ok(elements(&answer["degraded"]).iter().all(|each| each["sense"] != "cluster").then_some(()))
    })?;
    hang.release()?;
    agent.expect_recovery(&opened).map(drop)
}

#[test]
fn smoke_a_server_that_stops_answering_delays_no_incident() -> Result<()> {
    let mut site = Site::start("slow")?;
    // Of a pod that runs already, the agent fetches the volume only when it needs the names.
    let (tenant, witness) = (site.add_tenant(|_| ())?, site.add_tenant(|_| ())?);
    let agent = site.start_agent()?;
    let _earlier = site.hang(&witness)?;
    agent.expect_incident(witness.names())?;

    site.control_plane.server.stop()?;
    hang_during_outage(&mut site, &agent, &tenant, |site| site.control_plane.server.resume())
}

#[test]
fn a_server_that_is_absent_from_the_start_delays_no_incident() -> Result<()> {
    let mut site = Site::start("absent")?;
    let tenant = site.add_tenant(|_| ())?;
    site.control_plane.server.kill()?;
    let agent = site.start_agent()?;
    hang_during_outage(&mut site, &agent, &tenant, |site| site.control_plane.restart_server(&site.node))
}

#[test]
fn a_server_that_forbids_everything_delays_no_incident() -> Result<()> {
    let mut site = Site::start("forbidding")?;
    let tenant = site.add_tenant(|_| ())?;
    let tools = &site.control_plane.tools;
    tools.kubectl(&["delete", "clusterrolebinding", RELEASE])?;
    let refusal =
        tools.finish("kubectl", &["--token", &tools.agents_token()?, "get", "pods", "--all-namespaces"])?;
    require_mention(refusal.stderr, "Forbidden")?;
    let agent = site.start_agent()?;
    hang_during_outage(&mut site, &agent, &tenant, |site| site.control_plane.tools.install_chart(&json!({})))
}

#[test]
fn a_lease_that_cannot_be_written_is_told_apart_from_missing_names() -> Result<()> {
    let site = Site::start("no-lease")?;
    let tenant = site.add_tenant(|_| ())?;
    site.control_plane.tools.kubectl(&["delete", "rolebinding", RELEASE, "--namespace", RELEASE])?;
    let (agent, _hang) = (site.start_agent()?, site.hang(&tenant)?);

    agent.expect_incident(tenant.names())?;
    let refusal = format!("cannot write its Lease in namespace {RELEASE}");
    agent.expect_where(degraded(), |event| event.to_string().contains(&refusal))?;
    let reasons = &agent.why(&site.node).answer(1)?["degraded"];
    require_mention(reasons, "incidents may not reach the cluster")?;
    forbid_mention(reasons, "names from the API")
}
