//! Pods that wait for a volume, where the real API server of the other tests would need thousands of objects.

use super::*;

const PODS: &str = "get --raw /api/v1/pods";
const EVENTS: &str = "get --raw /api/v1/namespaces/shop/events";

fn warning(pod: &str) -> Value {
    let about = json!({"namespace": "shop", "name": pod, "uid": format!("uid-{pod}")});
    json!({"involvedObject": about, "reason": "FailedMount", "message": "no way", "lastTimestamp": A_MINUTE_AGO})
}

#[test]
fn a_list_that_is_cut_short_is_no_all_clear() {
    let cut = json!({"items": [], "metadata": {"continue": "more"}});
    let script = Script::default().on(LEASES, list([lease("a", &[])])).on("get nodes", "a");
    expect(&script.on("get --raw /api/v1/events", cut).ask(""), 2, &[], "FailedMount Events were read");
}

#[test]
fn of_many_pods_some_are_checked_and_fewer_shown() {
    let names = || (0..60).map(|number| format!("web-{number}"));
    let script = Script::default()
        .on(LEASE, lease("a", &[]))
        .on(PODS, list(names().map(|name| pod(&name, "a"))))
        .on(EVENTS, list(names().map(|name| warning(&name))));
    let answer = script.ask("node/a");
    expect(&answer, 1, &[], "and 38 more, which --output json lists\n48 pods are waiting for a volume.");
    expect(&answer, 1, &[], "12 others skipped");
}

#[test]
fn a_live_agent_adds_what_the_user_may_not_read_and_nothing_twice() {
    let waiting = json!({
        "pod": {"uid": "uid-web", "namespace": "shop", "name": "web"}, "node": "a", "since": AN_HOUR_AGO,
        "age_ms": 1, "warnings": [{"reason": "FailedMount", "message": "no way", "time": NOW, "silent_ms": 0}],
    });
    let report = with(report("a", &[]), json!({"waiting_pods": [waiting]}));
    for events in [FORBIDDEN.to_owned(), list([warning("web")]).to_string()] {
        let script = Script::with_pod().on(LEASE, lease("a", &[])).on("exec", &report).on(EVENTS, events);
        expect(&script.try_ask(Some("pod/shop/web"), true).unwrap(), 1, &[], "no way\n1 pod is waiting");
    }
}
