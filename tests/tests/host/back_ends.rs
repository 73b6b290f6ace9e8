//! A fault of the real rclone or sshfs is followed to the server that the daemon waits for.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::thread::sleep;

use anyhow::{Context, Result, ensure};
use mountwatch_tests::pattern::{commands, evidence, require, require_mention, with};
use mountwatch_tests::{Action, Actor, Fuse, Launch, Network, Node, Scene, Service, call, settings, wait};
use serde_json::{Value, json};

use crate::stores::{self, Client, FAR, Mount, Store};

const PORT: u16 = 8080;
const TWIN_PORT: u16 = 8081;
const PROXY_PORT: u16 = 15001;
/// Without this, rclone tries ten times before it fails a call.
const IMPATIENT: &str = "--low-level-retries=1";

/// Starts a store on loopback, beside a twin whose own store differs only in its port.
fn stage(client: Client) -> Result<(Scene, Network, Store)> {
    let mut scene = Scene::start()?;
    let network = Network::create(&scene.node)?;
    let start = |port| Store::start(&scene.node, &network, client, Network::loopback(port));
    let (store, healthy) = (start(PORT)?, start(TWIN_PORT)?);
    healthy.mount(&scene.node, &network, "")?.make_twin(&mut scene)?;
    Ok((scene, network, store))
}

fn unreachable(culprit: Value, mounts: &[&Mount]) -> Value {
    json!({
        "cause": "server-unreachable",
        "severity": "critical",
        "culprit": culprit,
        "pods": mounts.iter().map(|mount| mount.site.pod.json()).collect::<Vec<_>>(),
        "evidence": [{"kind": "peer"}],
    })
}

fn hang_on(node: &Node, mount: &Mount) -> Result<Actor> {
    let app = node.actor("app")?;
    app.hang(mount.look(), Fuse::WAIT)?;
    Ok(app)
}

fn fail_on(node: &Node, mount: &Mount) -> Result<Actor> {
    let app = node.actor("app")?;
    app.keep_failing(mount.look(), libc::EIO)?;
    Ok(app)
}

fn recover(scene: &Scene, app: &Actor, incident: &Value) -> Result<()> {
    app.finish()?;
    scene.agent.expect_recovery(incident).map(drop)
}

fn first_command(incident: &Value) -> &str {
    commands(incident).first().copied().unwrap_or_default()
}

fn drop_packets(client: Client, name: &str) -> Result<()> {
    let mut scene = Scene::start()?;
    let near = Network::create(&scene.node)?;
    let far = stores::link(&scene.node, &near)?;
    let start =
        |host: &str, port| Store::start(&scene.node, &far, client, SocketAddr::new(host.parse()?, port));
    let (store, healthy) = (start(FAR[0], PORT)?, start(FAR[1], TWIN_PORT)?);
    healthy.mount(&scene.node, &near, "")?.make_twin(&mut scene)?;
    let node = &scene.node;
    let (first, second) = (store.mount(node, &near, "")?, store.mount(node, &near, "")?);

    stores::ip(node, &far, &format!("address delete {}/32 dev far", FAR[0]))?;
    let apps = [hang_on(node, &first)?, hang_on(node, &second)?];
    wait::until("both connections retransmit", || {
        let sockets = stores::start(node, &near, &format!("ss --tcp --info dst {}", FAR[0]))?.succeed()?;
        Ok(sockets.matches("backoff:").count() >= 2)
    })?;

    let incident = scene.diagnose(name, unreachable(Network::peer(store.address), &[&first, &second]))?;
    require(&incident["culprit"]["pid"], Value::Null)?;
    require_mention(first_command(&incident), FAR[0])?;
    require_mention(first_command(&incident), PORT)?;

    stores::ip(&scene.node, &far, &format!("address add {}/32 dev far", FAR[0]))?;
    apps[0].finish()?;
    recover(&scene, &apps[1], &incident)
}

#[test]
fn two_rclones_whose_store_drops_packets_are_one_incident() -> Result<()> {
    drop_packets(Client::Rclone, "rclone-dropped")
}

#[test]
fn two_sshfs_whose_server_drops_packets_are_one_incident() -> Result<()> {
    drop_packets(Client::Sshfs, "sshfs-dropped")
}

fn stop_the_server(client: Client, name: &str) -> Result<()> {
    let (mut scene, network, store) = stage(client)?;
    let mount = store.mount(&scene.node, &network, "")?;

    store.server.stop()?;
    let app = hang_on(&scene.node, &mount)?;

    let incident = scene.diagnose(name, unreachable(store.local_culprit(), &[&mount]))?;
    require_mention(first_command(&incident), format!("kill -CONT {}", store.server.pid))?;

    store.server.resume()?;
    recover(&scene, &app, &incident)
}

#[test]
fn rclones_stopped_store_is_named_with_its_process() -> Result<()> {
    stop_the_server(Client::Rclone, "rclone-stopped")
}

#[test]
fn the_stopped_server_of_sshfs_is_found_through_its_ssh() -> Result<()> {
    stop_the_server(Client::Sshfs, "sshfs-stopped")
}

fn kill_the_server(client: Client, name: &str, options: &str) -> Result<()> {
    let (mut scene, network, mut store) = stage(client)?;
    let mount = store.mount(&scene.node, &network, options)?;

    store.server.kill()?;
    let app = fail_on(&scene.node, &mount)?;

    let incident = scene.diagnose(name, unreachable(Network::peer(store.address), &[&mount]))?;
    scene.agent.skip_seen();
    sleep(settings::quiet_period());
    scene.agent.expect_none(json!({"id": incident["id"], "severity": "info"}))?;

    // A port that listens again does not show that the volume works.
    app.stop()?;
    store.restart(&scene.node, &network)?;
    sleep(settings::timeout() * 2);
    scene.agent.expect_none(json!({"id": incident["id"], "state": "closed"}))?;
    app.resume()?;
    recover(&scene, &app, &incident)
}

#[test]
fn a_store_that_refuses_rclone_is_an_incident_until_a_call_works() -> Result<()> {
    kill_the_server(Client::Rclone, "rclone-refused", IMPATIENT)
}

#[test]
fn a_server_that_refuses_sshfs_is_an_incident_until_a_call_works() -> Result<()> {
    kill_the_server(Client::Sshfs, "sshfs-refused", "")
}

fn answer_with(status: &str, name: &str) -> Result<()> {
    let (mut scene, network, mut store) = stage(Client::Rclone)?;
    let mount = store.mount(&scene.node, &network, IMPATIENT)?;

    store.server.kill()?;
    let reply = Service::Answer(format!("HTTP/1.1 {status}\r\nContent-Length: 0\r\n\r\n"));
    let server = network.server(&scene.node, store.address, reply)?;
    let app = fail_on(&scene.node, &mount)?;
    wait::until("rclone logs the status", || Ok(mount.daemon.stderr.text().contains(status)))?;

    // A slow failure can first show as a wait, so the diagnosis is the one that has an errno.
    let on_volume =
        json!({"event": "incident", "pods": [mount.site.pod.json()], "evidence": [{"kind": "peer"}]});
    let found =
        scene.agent.expect_where(on_volume.clone(), |event| event["summary"].to_string().contains("EIO"))?;
    let verdict = match found["cause"].as_str() {
        Some("server-stalled") => json!({"culprit": Network::peer(store.address)}),
        _ => json!({"cause": "volume-failing", "culprit": {"pid": mount.daemon.pid, "server": null}}),
    };
    let incident = scene.diagnose(name, with(on_volume, verdict))?;
    require_mention(evidence(&incident, "peer"), store.address)?;
    scene.agent.expect_none(json!({"cause": "server-unreachable"}))?;

    server.kill()?;
    store.restart(&scene.node, &network)?;
    recover(&scene, &app, &incident)
}

#[test]
fn a_store_that_answers_503_is_evidence_for_a_failing_volume() -> Result<()> {
    answer_with("503 Service Unavailable", "rclone-503")
}

/// The first call fails after about five seconds, and each further one after twenty.
#[test]
fn a_daemon_that_retries_a_503_for_long_is_failing_from_its_first_error() -> Result<()> {
    let (scene, network, store) = stage(Client::Rclone)?;
    let mount = store.mount(&scene.node, &network, "")?;
    store.server.kill()?;
    let reply = Service::Answer("HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n".into());
    let _server = network.server(&scene.node, store.address, reply)?;

    let _app = fail_on(&scene.node, &mount)?;

    let failing =
        json!({"cause": "volume-failing", "pods": [mount.site.pod.json()], "evidence": [{"kind": "peer"}]});
    require_mention(&scene.agent.expect_incident(failing)?["summary"], "EIO")
}

#[test]
fn a_store_that_answers_403_is_evidence_for_a_failing_volume() -> Result<()> {
    answer_with("403 Forbidden", "rclone-403")
}

#[test]
fn sshfs_that_hangs_before_init_has_its_server_named_with_nobody_waiting() -> Result<()> {
    let (mut scene, network, store) = stage(Client::Sshfs)?;

    store.server.stop()?;
    let mount = store.mount_via(&scene.node, &network, &store.address.to_string(), "")?;
    let connection = scene.node.mounted_minor(&mount.site.path)?.context("sshfs has unmounted")?;
    let waiting = format!("/sys/fs/fuse/connections/{connection}/waiting");
    sleep(settings::timeout());
    ensure!(scene.node.read(waiting)?.trim() == "1", "INIT is not the one request that waits");

    let pods = [mount.site.pod.json()];
    let incident = scene.diagnose(
        "sshfs-before-init",
        json!({"cause": "server-unreachable", "culprit": store.local_culprit(), "pods": pods}),
    )?;

    store.server.resume()?;
    scene.node.actor("app")?.run(mount.look())?;
    scene.agent.expect_recovery(&incident).map(drop)
}

fn behind_a_proxy(options: &str) -> Result<(Scene, Network, Store, Actor, Mount)> {
    let (scene, network, store) = stage(Client::Rclone)?;
    let address = Network::loopback(PROXY_PORT);
    let proxy = network.server(&scene.node, address, Service::Relay(store.address))?;
    let mount = store.mount_via(&scene.node, &network, &address.to_string(), options)?;
    scene.node.actor("app")?.run(mount.look())?;
    Ok((scene, network, store, proxy, mount))
}

#[test]
fn a_hung_store_is_found_behind_a_proxy() -> Result<()> {
    let (mut scene, _, store, _, mount) = behind_a_proxy("")?;

    store.server.stop()?;
    let app = hang_on(&scene.node, &mount)?;

    let incident = scene.diagnose("proxy-store-stopped", unreachable(store.local_culprit(), &[&mount]))?;
    store.server.resume()?;
    recover(&scene, &app, &incident)
}

#[test]
fn a_killed_store_is_found_behind_a_proxy() -> Result<()> {
    let (mut scene, network, mut store, _, mount) = behind_a_proxy(IMPATIENT)?;

    store.server.kill()?;
    let app = fail_on(&scene.node, &mount)?;

    let incident =
        scene.diagnose("proxy-store-killed", unreachable(Network::peer(store.address), &[&mount]))?;
    store.restart(&scene.node, &network)?;
    recover(&scene, &app, &incident)
}

#[test]
fn a_stopped_proxy_is_blamed_and_not_the_store_behind_it() -> Result<()> {
    let (mut scene, _, _, proxy, mount) = behind_a_proxy("")?;

    proxy.stop()?;
    let app = hang_on(&scene.node, &mount)?;

    let culprit = with(Network::peer(Network::loopback(PROXY_PORT)), proxy.json());
    let incident = scene.diagnose("proxy-stopped", unreachable(culprit, &[&mount]))?;
    require_mention(first_command(&incident), format!("kill -CONT {}", proxy.pid))?;
    proxy.resume()?;
    recover(&scene, &app, &incident)
}

/// Gives the network's programs a mount namespace whose `resolv.conf` names only this server. An overlay
/// does that even where the file is a dangling link.
fn resolve_with(node: &Node, network: &Network, server: &str) -> Result<()> {
    let etc = node.directory("etc")?;
    fs::write(node.outside(etc.join("resolv.conf")), format!("nameserver {server}\n"))?;
    let overlay =
        call::mount("etc", Path::new("/etc"), "overlay", 0, &format!("lowerdir={}:/etc", etc.display()));
    network.host.run(call::unshare(libc::CLONE_NEWNS).then(overlay)).map(drop)
}

#[test]
fn a_name_server_that_does_not_answer_is_blamed() -> Result<()> {
    const SILENT: &str = "127.0.0.53";
    let mut scene = Scene::start()?;
    let (node, network) = (&scene.node, Network::create(&scene.node)?);
    node.share_kubelet_root()?;
    let store = Store::start(node, &network, Client::Rclone, Network::loopback(PORT))?;
    let mount_with = |address: &str| -> Result<_> {
        let server = network.actor(node, "dns")?;
        server.run(Action::ServeDns(SocketAddr::new(address.parse()?, 53)))?;
        resolve_with(node, &network, address)?;
        Ok((server, store.mount_via(node, &network, &format!("store.test:{PORT}"), "")?))
    };
    let ((_, twin), (server, mount)) = (mount_with("127.0.0.54")?, mount_with(SILENT)?);
    twin.make_twin(&mut scene)?;

    server.stop()?;
    let app = hang_on(&scene.node, &mount)?;
    wait::until("rclone waits for the name server", || {
        let sockets = format!("ss --udp --processes dst {SILENT}:53");
        let sockets = stores::start(&scene.node, &network, &sockets)?.succeed()?;
        Ok(sockets.contains(&format!("pid={},", mount.daemon.pid)))
    })?;

    let culprit = json!({"server": SILENT, "port": 53, "protocol": "dns"});
    let incident = scene.diagnose("dns", unreachable(culprit, &[&mount]))?;
    server.resume()?;
    recover(&scene, &app, &incident)
}

#[test]
fn a_supervisors_quick_restart_of_the_store_or_the_daemon_is_no_incident() -> Result<()> {
    let node = Node::start()?;
    // rclone can take a second to start on a busy machine.
    let timeout = settings::timeout() * 4;
    let (agent, network) = (Launch::new(&node, &["run"]).timeout(timeout).start()?, Network::create(&node)?);
    let mut store = Store::start(&node, &network, Client::Rclone, Network::loopback(PORT))?;
    let mount = store.mount(&node, &network, IMPATIENT)?;

    store.server.kill()?;
    let app = fail_on(&node, &mount)?;
    store.restart(&node, &network)?;
    app.finish()?;

    mount.daemon.kill()?;
    app.keep_failing(mount.look(), libc::ENOTCONN)?;
    mount.restart(&node, &network)?;
    app.finish()?;

    sleep(timeout);
    agent.expect_quiet()?;
    agent.why(&node).saving_snapshot("healthy--rclone-restarts")?.answer(0).map(drop)
}
