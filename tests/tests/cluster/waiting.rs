//! A pod that lacks a Secret is no incident, and yet `why` says that it waits.

use anyhow::Result;
use mountwatch_tests::kubernetes::NODE;
use mountwatch_tests::pattern::{forbid_mention, require, require_mention};
use serde_json::json;

use crate::plugin::subject;
use crate::tenant::{Tenant, pod_with};

#[test]
fn a_pod_waits_for_a_missing_secret_until_it_is_there() -> Result<()> {
    let tenant = Tenant::new("wiki")?;
    let cluster = tenant.cluster;
    // Without its image the pod stays Pending, so that more than its phase must show that the wait is over.
    let mut spec = pod_with(json!({"secret": {"secretName": "db"}}));
    spec["containers"][0]["image"] = json!("localhost/missing:1");
    let pod = tenant.add_pod("no-secret", spec)?;
    let message = r#"MountVolume.SetUp failed for volume "data" : secret "db" not found"#;
    let events = format!("/api/v1/namespaces/{}/events", pod.namespace);
    cluster.api.expect(&events, json!({"involvedObject": pod.json(), "message": message}))?;

    let text = cluster.why_text(&[&subject(&pod)], 1)?;
    require_mention(&text, message)?;
    forbid_mention(&text, "Nothing is stuck")?;
    let listed = json!({"waiting_pods": [{"pod": pod.json(), "warnings": [{"message": message}]}]});
    require(&cluster.why(&[&format!("node/{NODE}")], 1)?, listed.clone())?;
    require(&cluster.why(&[], 1)?, listed.clone())?;
    require(
        &cluster.why(&[&subject(&pod), "--live"], 1)?,
        json!({"incidents": [], "live": [{"report": listed}]}),
    )?;

    cluster.in_turn(|| {
        tenant.create("Secret", "db", json!({"stringData": {"key": "secret"}}))?;
        cluster.expect_kubernetes_event(&pod, "ErrImageNeverPull")
    })?;
    require(&cluster.why(&[&subject(&pod), "--live"], 0)?, json!({"waiting_pods": []}))?;
    cluster.require_unblamed(&pod)?;
    cluster.api.delete(&pod.api_path())
}
