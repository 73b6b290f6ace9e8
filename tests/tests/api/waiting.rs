//! `why` never says that nothing is stuck for a pod that has a Warning about a volume, and lists no other pod.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mountwatch_tests::kubernetes::paths::{AGENTS_EVENTS, agents_lease};
use mountwatch_tests::kubernetes::{NODE, RELEASE};
use mountwatch_tests::pattern::{elements, forbid_mention, require, require_mention, with};
use mountwatch_tests::{Agent, Finished, Launch, Pod, names, wait};
use serde_json::{Value, json};

use crate::site::Site;

const NO_SECRET: &str = r#"MountVolume.SetUp failed for volume "data" : secret "db" not found"#;
const REFUSED: &str = "MapVolume.SetUpDevice failed: refused \u{1b}[2J\nwith -o password=hunter2";

/// The pods that wait, and the names of the claim and the volume of the second.
struct Staged {
    waiting: [Pod; 3],
    healthy: Vec<Pod>,
    claim: String,
    volume: String,
}

/// Writes an Event as kubelet does.
pub fn post(site: &Site, pod: &Pod, reason: &str, message: &str) -> Result<()> {
    let api = &site.control_plane.api;
    let event = api.apply(&json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"namespace": pod.namespace, "name": names::random(&pod.name)},
        "involvedObject": with(pod.json(), json!({"kind": "Pod"})),
        "type": if reason.starts_with("Failed") { "Warning" } else { "Normal" },
        "reason": reason,
        "message": message,
    }))?;
    let path = format!("/api/v1/namespaces/{}/events/{}", pod.namespace, Pod::from_object(&event).name);
    api.patch(&path, json!({"lastTimestamp": event["metadata"]["creationTimestamp"]})).map(drop)
}

fn stage(site: &Site) -> Result<Staged> {
    let add = || site.add_waiting_pod(json!({"secret": {"secretName": "db"}}));
    let (claim, volume) = (names::random("data"), names::random("pv"));
    site.add_volume(
        json!({"name": volume}),
        json!({"nfs": {"server": "store", "path": "/"}}),
        &claim,
        "slow",
    )?;
    let claimant = site.add_waiting_pod(json!({"persistentVolumeClaim": {"claimName": claim}}))?;
    let rebooted = site.add_tenant(|_| ())?.site.pod;
    let mut status = site.control_plane.api.get(&rebooted.api_path())?["status"].take();
    status["conditions"] = json!([{"type": "PodReadyToStartContainers", "status": "False"}]);
    status["containerStatuses"][0]["state"] = json!({"running": null, "terminated": {"exitCode": 255}});
    site.control_plane.api.patch(&format!("{}/status", rebooted.api_path()), json!({"status": status}))?;
    let waiting = [add()?, claimant, rebooted];
    post(site, &waiting[0], "FailedMount", NO_SECRET)?;
    post(site, &waiting[1], "FailedMapVolume", REFUSED)?;
    post(site, &waiting[2], "FailedAttachVolume", r#"Multi-Attach error for volume "a""#)?;

    let (started, pulling, successor) = (site.add_tenant(|_| ())?.site.pod, add()?, add()?);
    for pod in [&started, &pulling, &Pod { uid: names::uuid(), ..successor.clone() }] {
        post(site, pod, "FailedMount", NO_SECRET)?;
    }
    post(site, &pulling, "Pulling", "Pulling image")?;
    Ok(Staged { waiting, healthy: vec![started, pulling, successor], claim, volume })
}

fn subject(pod: &Pod) -> String {
    format!("pod/{}/{}", pod.namespace, pod.name)
}

fn require_listed(finished: Finished, pods: &[Pod]) -> Result<()> {
    ensure!(finished.code == i32::from(!pods.is_empty()), "for {pods:?}: {finished:#?}");
    let answer: Value = serde_json::from_str(&finished.stdout)?;
    let wanted: Vec<_> = pods.iter().map(|pod| json!({"pod": pod.json(), "node": NODE})).collect();
    require(&answer, json!({"incidents": [], "waiting_pods": wanted}))?;
    ensure!(elements(&answer["waiting_pods"]).len() == pods.len(), "too many: {answer:#}");
    forbid_mention(answer, "hunter2")
}

/// `why` runs the command with these arguments and this form of output.
fn require_answers(staged: &Staged, why: impl Fn(&[&str], &str) -> Result<Finished>) -> Result<()> {
    let Staged { waiting, healthy, claim, volume } = staged;
    let text = why(&[], "text")?;
    for words in [NO_SECRET, "has been waiting for a volume for", "3 pods are waiting", "refused"] {
        require_mention(&text.stdout, words)?;
    }
    ["Nothing", "hunter2", "\u{1b}"].iter().try_for_each(|words| forbid_mention(&text.stdout, words))?;

    require_listed(why(&[], "json")?, waiting)?;
    require_listed(why(&[&subject(&waiting[0])], "json")?, &waiting[..1])?;
    for subject in [format!("pvc/{}/{claim}", waiting[1].namespace), format!("pv/{volume}")] {
        require_listed(why(&[&subject], "json")?, &waiting[1..2]).context(subject)?;
    }
    healthy.iter().try_for_each(|pod| require_listed(why(&[&subject(pod)], "json")?, &[]))
}

fn finish(launch: Launch, arguments: &[&str], output: &str) -> Result<Finished> {
    let launch = arguments.iter().fold(launch, Launch::argument);
    if output == "text" { launch.text() } else { launch }.finish()
}

/// No pod here waits long enough for an incident.
fn start_agent(site: &Site) -> Result<Agent> {
    let agent = site.launch().argument("--cluster-timeout=1h").start()?;
    wait::slowly("the agent has its Lease", || site.control_plane.api.find(&agents_lease()))?;
    Ok(agent)
}

#[test]
fn the_agent_lists_the_pods_that_wait_and_reads_events_only_when_asked() -> Result<()> {
    let site = Site::start("waiting-agent")?;
    let (staged, agent) = (stage(&site)?, start_agent(&site)?);
    let lists = || anyhow::Ok(site.control_plane.agents_requests()?.contains(&"list events".to_owned()));
    wait::until("the agent knows the pods", || {
        Ok(agent.why(&site.node).argument(subject(&staged.healthy[0])).finish()?.code == 0)
    })?;
    Launch::new(&site.node, &["top"]).state_dir(&agent.state_dir).answer(0)?;
    ensure!(!lists()?, "it reads Events although nobody has asked about a starting pod");

    require_answers(&staged, |arguments, output| finish(agent.why(&site.node), arguments, output))?;
    let alone = ["why", "--cluster-timeout=1h", "--node-name", NODE, "--kubeconfig"];
    let alone = || Launch::new(&site.node, &alone).argument(&site.kubeconfig);
    require_listed(alone().finish()?, &staged.waiting)?;
    ensure!(site.control_plane.api.list(AGENTS_EVENTS, &json!({}))?.is_empty(), "it has posted an Event");

    // What the agent fetched for an earlier question does not hide a new Warning.
    let successor = &staged.healthy[2..];
    post(&site, &successor[0], "FailedMount", NO_SECRET)?;
    sleep(Duration::from_secs(1));
    require_listed(agent.why(&site.node).argument(subject(&successor[0])).finish()?, successor)?;

    let tools = &site.control_plane.tools;
    let no_events = r#"--patch=[{"op": "replace", "path": "/rules/2/resources", "value": ["limitranges"]}]"#;
    tools.kubectl(&["patch", "clusterrole", RELEASE, "--type=json", no_events])?;
    sleep(Duration::from_secs(1));
    let blind = agent.why(&site.node).argument(subject(&staged.healthy[1])).text().finish()?;
    tools.kubectl(&["delete", "clusterrolebinding", RELEASE])?;
    for blind in [blind, alone().text().finish()?] {
        ensure!(blind.code == 2, "{blind:#?}");
        ["Cannot tell whether a pod", "forbids"]
            .iter()
            .try_for_each(|words| require_mention(&blind.stdout, words))?;
    }
    Ok(())
}

#[test]
fn the_plugin_lists_the_pods_that_wait_or_says_which_right_it_lacks() -> Result<()> {
    let site = Site::start("waiting-plugin")?;
    let (staged, _agent, tools) = (stage(&site)?, start_agent(&site)?, &site.control_plane.tools);
    let why = |arguments: &[&str], output: &str| {
        tools.finish("kubectl", &[&["mountwatch", "why", "--output", output], arguments].concat())
    };
    let (node, pod) = (format!("node/{NODE}"), subject(&staged.waiting[0]));
    wait::slowly("the Lease is not degraded", || {
        Ok((why(&[&subject(&staged.healthy[0])], "json")?.code == 0).then_some(()))
    })?;
    require_answers(&staged, why)?;
    require_listed(why(&[&node], "json")?, &staged.waiting)?;

    for (user, resources) in [("no-leases", "pods,events"), ("no-events", "pods,nodes,leases")] {
        tools.kubectl(&["create", "clusterrole", user, "--verb=get,list", "--resource", resources])?;
        tools.kubectl(&["create", "clusterrolebinding", user, "--clusterrole", user, "--user", user])?;
    }
    require_listed(why(&[&pod, "--as=no-leases"], "json")?, &staged.waiting[..1])?;
    require_listed(why(&[&node, "--as=no-leases"], "json")?, &staged.waiting)?;
    for arguments in [&[&pod, "--as=no-events"][..], &["--as=no-events"]] {
        let blind = why(arguments, "text")?;
        ensure!(blind.code == 2, "{blind:#?}");
        require_mention(blind.stdout, "you may not list the Events")?;
    }
    Ok(())
}
