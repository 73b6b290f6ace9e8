//! The plugin takes an incident's ID, and a pod as mountwatch prints it.

use anyhow::{Context, Result, ensure};
use mountwatch_tests::kubernetes::NODE;
use mountwatch_tests::kubernetes::paths::AGENTS_EVENTS;
use mountwatch_tests::pattern::require_mention;
use mountwatch_tests::wait;
use serde_json::json;

use crate::site::Site;

#[test]
fn an_id_leads_to_its_incident_and_later_to_its_node() -> Result<()> {
    let site = Site::start("subjects")?;
    let (tools, tenant, agent) = (&site.control_plane.tools, site.add_tenant(|_| ())?, site.start_agent()?);
    let hang = site.hang(&tenant)?;
    let incident = agent.expect_incident(tenant.names())?;
    let id = incident["id"].as_str().context("no ID")?;
    site.control_plane.api.expect(AGENTS_EVENTS, json!({"type": "Warning"}))?;
    let why = |arguments: &[&str]| tools.finish("kubectl", &[&["mountwatch", "why"], arguments].concat());
    let says = |arguments: &[&str], code: i32, words: &str| {
        let finished = why(arguments)?;
        ensure!(finished.code == code, "{arguments:?}: {finished:#?}");
        require_mention(finished.stdout + &finished.stderr, words)
    };
    let pod = &tenant.site.pod;
    wait::slowly("it is on the Lease", || Ok(why(&[])?.stdout.contains(&pod.name).then_some(())))?;

    says(&[id], 1, &pod.name)?;
    says(&[&format!("{}/{}", pod.namespace, pod.name)], 1, id)?;
    says(&["deploy/web"], 2, "give pod/")?;
    says(&["0000000000000001"], 2, "Found no open incident")?;
    tools.kubectl(&["create", "clusterrole", "tenant", "--verb=list", "--resource=events"])?;
    tools.kubectl(&[
        "create",
        "rolebinding",
        "tenant",
        "--clusterrole=tenant",
        "--user=tenant",
        "-n",
        &pod.namespace,
    ])?;
    says(&[id, "--as=tenant", "-n", &pod.namespace], 1, &pod.name)?;

    hang.release()?;
    let closed = wait::slowly("it is off the Lease", || Ok(Some(why(&[id])?).filter(|each| each.code == 2)))?;
    require_mention(&closed.stdout, format!("It was on node {NODE}"))?;
    require_mention(&closed.stdout, format!("mountwatch why {id}"))
}
