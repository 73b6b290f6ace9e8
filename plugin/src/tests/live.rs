//! `--live`.

use super::*;

#[test]
fn live_replaces_the_lease_and_asks_the_node_that_holds_the_volume() {
    let elsewhere = json!({"cause": "attached-elsewhere", "culprit": {"node": "b"}});
    let here = "exec agent-a --namespace mountwatch --container=mountwatch -- mountwatch why --output=json pod/shop/web";
    let there = "exec agent-b --namespace mountwatch --container=mountwatch -- mountwatch why --output=json pv/pv-web";
    let script = Script::with_pod()
        .on(LEASE, stale(lease("a", &[incident("old", "critical", "web")])))
        .on("get leases mountwatch.b", lease("b", &[]))
        .on(here, report("a", &[with(incident("waits", "critical", "web"), elsewhere)]))
        .on(there, report("b", &[with(incident("holds", "critical", "db"), json!({"node": "b"}))]));
    let answer = script.try_ask(Some("pod/shop/web"), true).unwrap();
    expect(&answer, 1, &["waits", "holds"], "Related, on node b");
    assert!(!answer.is_blind());
    assert_eq!(serde_json::to_value(&answer).unwrap()["live"][1]["report"]["node"], "b");
}

#[test]
fn without_kubelet_live_falls_back_on_the_lease() {
    let ask = |incidents: &[Value]| {
        let script =
            Script::with_pod().on(LEASE, lease("a", incidents)).on("exec", "Error: connection refused");
        script.try_ask(Some("pod/shop/web"), true).unwrap()
    };
    expect(&ask(&[incident("1", "critical", "web")]), 1, &["1"], "no answer: Error: connection refused");
    expect(&ask(&[]), 2, &[], "could not be asked live");
}

#[test]
fn a_live_answer_keeps_the_incident_that_the_pods_own_leads_to() {
    let own = with(incident("own", "critical", "web"), json!({"related": ["behind"]}));
    let published = [own.clone(), incident("behind", "critical", "db"), incident("other", "critical", "x")];
    let script = Script::with_pod().on(LEASE, lease("a", &published)).on("exec", report("a", &[own]));
    expect(&script.try_ask(Some("pod/shop/web"), true).unwrap(), 1, &["own", "behind"], "Related, on node a");
}

#[test]
fn only_the_agent_itself_can_say_that_a_published_incident_is_over() {
    let ask = |published: &[Value], source: &str, seen: &[Value]| {
        let report = with(report("a", seen), json!({"source": source}));
        let script = Script::with_pod().on(LEASE, lease("a", published)).on("exec", report);
        script.try_ask(Some("pod/shop/web"), true).unwrap()
    };
    let published = [incident("loop", "critical", "web")];
    expect(&ask(&published, "agent", &[]), 0, &[], "Nothing is stuck");
    expect(&ask(&published, "self", &[]), 1, &["loop"], "the agent did not answer");
    expect(&ask(&published, "self", &[incident("again", "critical", "web")]), 1, &["again"], "1 incident");
    expect(&ask(&[], "self", &[]), 2, &[], "Cannot tell");
}

#[test]
fn a_node_that_does_not_have_the_volume_has_answered() {
    let absent = with(report("a", &[]), json!({"subject_known": false, "volume_mounted": false}));
    let script = Script::with_claim().on(LEASES, list([lease("a", &[])])).on("exec", absent);
    expect(
        &script.try_ask(Some("pvc/shop/data"), true).unwrap(),
        0,
        &[],
        "on a: the volume is not mounted there",
    );
}

#[test]
fn an_id_is_picked_from_the_live_answer_for_its_whole_node() {
    const ID: &str = "0123456789012345";
    let both = [incident(ID, "critical", "web"), incident("other", "critical", "db")];
    let script = Script::default().on("config view", "").on(LEASES, list([lease("a", &both)]));
    let answer = script.on("exec", report("a", &both)).try_ask(Some(ID), true).unwrap();
    expect(&answer, 1, &[ID], "Live on a");
}
