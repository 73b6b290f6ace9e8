//! A driver that is stopped, hangs, has gone or keeps failing is one incident, at the ordinary timeout.

use std::fs;
use std::thread::sleep;

use anyhow::Result;
use mountwatch_tests::grpc::{Call, Code, Handling};
use mountwatch_tests::pattern::{commands, elements, evidence, require_mention, with};
use mountwatch_tests::{Actor, Agent, Driver, Hang, Node, PodVolume, Scene, call, settings};
use serde_json::{Value, json};

use crate::csi_stage::{
    WITHOUT_FENTRY, keep_trying, kubelet_with_twin, publish_in_memory, published_twin, require_no_fentry,
};

fn blame(driver: &Driver, cause: &str, sites: &[PodVolume]) -> Value {
    let pods: Vec<_> = sites.iter().map(|site| site.pod.json()).collect();
    json!({"cause": cause, "severity": "critical", "culprit": driver.culprit(), "pods": pods})
}

fn stop_a_driver(scene: &mut Scene) -> Result<()> {
    let (kubelet, driver) = (kubelet_with_twin(scene)?, Driver::start(&scene.node)?);
    let site = driver.site(&scene.node)?;
    driver.stop()?;

    // Kubelet waits for the driver's SETTINGS, so it never says which volume it wants.
    kubelet.hang(driver.attempt(&driver.publish(&site)), "unix_stream")?;

    let incident = scene.diagnose("stopped", blame(&driver, "driver-unresponsive", &[]))?;
    require_mention(&incident["summary"], "stopped")?;
    assert_eq!(commands(&incident).first(), Some(&&*format!("kill -CONT {}", driver.pid)), "{incident:#}");
    driver.resume()?;
    kubelet.finish()?;
    scene.agent.expect_recovery(&incident).map(drop)
}

fn kill_a_driver(scene: &mut Scene) -> Result<()> {
    let (kubelet, mut driver) = (kubelet_with_twin(scene)?, Driver::start(&scene.node)?);
    let site = publish_in_memory(&scene.node, &kubelet, &driver)?;
    driver.kill()?;

    kubelet.keep_failing(driver.attempt(&driver.unpublish(&site)), libc::ECONNREFUSED)?;

    let incident = scene.diagnose("killed", blame(&driver, "driver-gone", &[]))?;
    require_mention(evidence(&incident, "process-exit"), "SIGKILL")?;
    scene.agent.expect_none(json!({"event": "csi_call", "code": "Unavailable"}))?;
    driver.restart(&scene.node)?;
    kubelet.finish()?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn a_stopped_driver_is_unresponsive_until_it_is_continued() -> Result<()> {
    stop_a_driver(&mut Scene::start()?)
}

#[test]
fn a_killed_driver_is_gone_until_it_is_restarted() -> Result<()> {
    kill_a_driver(&mut Scene::start()?)
}

#[test]
fn a_stopped_and_a_killed_driver_without_fentry() -> Result<()> {
    let mut scene = Scene::launch(Node::start()?, &WITHOUT_FENTRY, Hang::stopped)?;
    require_no_fentry(&scene.agent)?;
    stop_a_driver(&mut scene)?;
    kill_a_driver(&mut scene)
}

#[test]
fn a_stopped_driver_stays_one_incident_while_kubelet_gives_up_and_retries() -> Result<()> {
    let mut scene = Scene::start()?;
    let (kubelet, driver) = (kubelet_with_twin(&mut scene)?, Driver::start(&scene.node)?);
    let publish = Call { timeout: settings::timeout() * 3 / 2, ..driver.publish(&driver.site(&scene.node)?) };
    driver.stop()?;

    kubelet.keep_failing(driver.attempt(&publish), Code::Unavailable.errno())?;

    let incident = scene.expect(blame(&driver, "driver-unresponsive", &[]))?;
    sleep(settings::quiet_period());
    scene.confirm("retried", &incident)?;
    scene.agent.expect_none(json!({"id": incident["id"], "state": "closed"}))?;
    driver.resume()?;
    kubelet.finish()?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn aborted_retries_do_not_hide_the_call_that_hangs() -> Result<()> {
    let mut scene = Scene::start()?;
    let (kubelet, driver) = (scene.node.actor("kubelet")?, Driver::start(&scene.node)?);
    published_twin(&mut scene, &kubelet, &driver)?;
    let site = driver.site(&scene.node)?;
    driver.handle(&site.pod.uid, Handling::Hang)?;

    // Kubelet gives up before the agent's timeout, so from then on the agent sees only the retries.
    let publish = Call { timeout: settings::timeout() / 2, ..driver.publish(&site) };
    kubelet.fail(publish.action(), Code::DeadlineExceeded.errno())?;
    kubelet.keep_failing(driver.attempt(&driver.publish(&site)), Code::Aborted.errno())?;

    scene.agent.expect(json!({"event": "csi_call", "code": "Aborted", "pod": site.pod.json()}))?;
    let incident = scene.expect(blame(&driver, "driver-unresponsive", std::slice::from_ref(&site)))?;
    sleep(settings::quiet_period());
    scene.confirm("aborted", &incident)?;
    require_mention(evidence(&incident, "csi-call"), "NodePublishVolume")?;
    scene.agent.expect_none(json!({"event": "incident", "cause": "driver-failing"}))?;
    driver.handle(&site.pod.uid, Handling::Succeed)?;
    kubelet.finish()?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn calls_that_hang_for_set_up_and_tear_down_are_one_incident() -> Result<()> {
    let mut scene = Scene::start()?;
    let (kubelet, driver) = (kubelet_with_twin(&mut scene)?, Driver::start(&scene.node)?);
    let sites = [driver.site(&scene.node)?, publish_in_memory(&scene.node, &kubelet, &driver)?];
    driver.handle("Volume", Handling::Hang)?;

    for call in [driver.publish(&sites[0]), driver.unpublish(&sites[1])] {
        kubelet.run(driver.attempt(&call).on_threads(1))?;
    }
    driver.wait_for_handlers(2)?;

    let incident = scene.diagnose("handlers", blame(&driver, "driver-unresponsive", &sites))?;
    assert!(!commands(&incident).iter().any(|command| command.contains("-CONT")), "{incident:#}");
    driver.handle("Volume", Handling::Succeed)?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn a_driver_that_exited_and_removed_its_socket_is_gone() -> Result<()> {
    const EXIT_CODE: i32 = 3;
    let mut scene = Scene::start()?;
    let (kubelet, mut driver) = (kubelet_with_twin(&mut scene)?, Driver::start(&scene.node)?);
    publish_in_memory(&scene.node, &kubelet, &driver)?;
    driver.start(call::exit(EXIT_CODE))?;
    assert_eq!(driver.wait()?.code, EXIT_CODE);
    fs::remove_file(scene.node.outside(&driver.socket))?;

    kubelet.keep_failing(driver.attempt(&driver.publish(&driver.site(&scene.node)?)), libc::ENOENT)?;

    let incident = scene.diagnose("no-socket", blame(&driver, "driver-gone", &[]))?;
    require_mention(evidence(&incident, "process-exit"), format!("code {EXIT_CODE}"))?;
    driver.restart(&scene.node)?;
    kubelet.finish()?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn a_socket_that_never_had_a_driver_is_named_and_no_process_is_blamed() -> Result<()> {
    let mut scene = Scene::start()?;
    let kubelet = kubelet_with_twin(&mut scene)?;
    let socket = scene.node.kubelet_root.join("plugins/absent/csi.sock");

    kubelet
        .keep_failing(Call::new(&socket, "/csi.v1.Node/NodeGetCapabilities", &[]).action(), libc::ENOENT)?;

    let incident = scene.diagnose("never-seen", json!({"cause": "driver-gone", "pods": []}))?;
    require_mention(&incident, socket.display())?;
    assert!(incident["culprit"]["pid"].is_null(), "{incident:#}");
    Ok(())
}

#[test]
fn a_quick_restart_and_a_passing_error_raise_no_alarm() -> Result<()> {
    let node = Node::start()?;
    let agent = Agent::run(&node)?;
    let (kubelet, mut driver) = (node.actor("kubelet")?, Driver::start(&node)?);
    let site = driver.site(&node)?;
    let publish = driver.attempt(&driver.publish(&site));

    driver.kill()?;
    (0..2).try_for_each(|_| kubelet.fail(publish.clone(), libc::ECONNREFUSED))?;
    driver.restart(&node)?;
    driver.handle(&site.pod.uid, Handling::Fail(Code::Internal, "not ready".into()))?;
    (0..2).try_for_each(|_| kubelet.fail(publish.clone(), Code::Internal.errno()))?;
    driver.handle(&site.pod.uid, Handling::Succeed)?;
    kubelet.run(publish)?;

    agent.expect(json!({"event": "csi_call", "code": "OK", "driver_pid": driver.pid}))?;
    agent.expect_quiet()
}

/// `prepare` creates a pod, and returns it with the call that is to fail.
fn fail_for_many_pods(
    name: &str,
    prepare: fn(&Node, &Actor, &Driver) -> Result<(PodVolume, Call)>,
) -> Result<()> {
    const PODS: usize = 5;
    const MESSAGE: &str = "the storage API answered 503: the array is in maintenance";
    let mut scene = Scene::start()?;
    let (kubelet, driver) = (scene.node.actor("kubelet")?, Driver::start(&scene.node)?);
    published_twin(&mut scene, &kubelet, &driver)?;
    let (sites, calls): (Vec<_>, Vec<_>) =
        (0..PODS).map(|_| prepare(&scene.node, &kubelet, &driver)).collect::<Result<_>>()?;
    driver.handle(&calls[0].path, Handling::Fail(Code::Internal, MESSAGE.into()))?;

    calls.iter().try_for_each(|call| keep_trying(&kubelet, driver.attempt(call), Code::Internal.errno()))?;

    let quoted = json!({"evidence": [{"kind": "driver-message"}]});
    let incident = scene.diagnose(name, with(blame(&driver, "driver-failing", &sites), quoted))?;
    require_mention(&incident["summary"], MESSAGE)?;
    assert_eq!(elements(&incident["pods"]).len(), PODS, "{incident:#}");
    driver.handle(&calls[0].path, Handling::Succeed)?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn one_error_for_many_publishes_is_one_incident() -> Result<()> {
    fail_for_many_pods("publish", |node, _, driver| {
        let site = driver.site(node)?;
        Ok((site.clone(), driver.publish(&site)))
    })
}

#[test]
fn one_error_for_many_unpublishes_is_one_incident() -> Result<()> {
    fail_for_many_pods("unpublish", |node, kubelet, driver| {
        let site = publish_in_memory(node, kubelet, driver)?;
        Ok((site.clone(), driver.unpublish(&site)))
    })
}
