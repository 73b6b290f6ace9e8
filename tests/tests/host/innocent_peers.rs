//! A wrong culprit is worse than none, so a connection that has no part in a hang is never blamed.

use std::thread::sleep;

use anyhow::Result;
use mountwatch_tests::pattern::with;
use mountwatch_tests::{Action, Fuse, Network, Opcode, Reaction, Scene, Service, call, settings};
use serde_json::json;

/// Hangs a daemon that has worked for a while beside `traffic`, which is given the daemon's connection to a
/// server that sends `reply`.
fn hang_beside(name: &str, reply: &str, traffic: impl FnOnce(&Fuse, i64) -> Result<Action>) -> Result<()> {
    let mut scene = Scene::start()?;
    scene.fuse_twin()?;
    let (node, network, address) = (&scene.node, Network::create(&scene.node)?, Network::loopback(7001));
    network.server(node, address, Service::Answer(reply.into()))?;
    let ((site, fuse), app) = (network.volume(node)?, node.actor("app")?);
    let socket = fuse.daemon.run(Action::Connect(address))?;
    fuse.daemon.run(traffic(&fuse, socket)?.on_threads(1))?;
    let work = call::statfs(&site.path).then(Action::Sleep(settings::retry_pause()));
    assert_eq!(app.run(work.times(15))?, 15);

    fuse.react(Opcode::Statfs, Reaction::Hang)?;
    app.hang(call::statfs(&site.path), Fuse::WAIT)?;

    let culprit = with(fuse.daemon.json(), json!({"server": null}));
    let diagnosis = json!({"cause": "fuse-daemon-unresponsive", "severity": "critical", "culprit": culprit, "pods": [site.pod.json()]});
    let incident = scene.expect(diagnosis)?;
    // The agent gets time to change its mind.
    sleep(settings::quiet_period());
    scene.confirm(name, &incident)?;
    for cause in ["server-unreachable", "server-stalled"] {
        scene.agent.expect_none(json!({"cause": cause}))?;
    }

    fuse.react(Opcode::Statfs, Reaction::Serve)?;
    app.finish()?;
    scene.agent.expect_recovery(&incident).map(drop)
}

/// Proves that the action works, and returns a loop of it.
fn keep_up(fuse: &Fuse, action: Action) -> Result<Action> {
    fuse.daemon.run(action.clone())?;
    Ok(action.every(settings::retry_pause()))
}

#[test]
fn an_idle_connection_on_which_the_daemon_spoke_last() -> Result<()> {
    // After its last word the daemon waits for more, as the reader of a pooled connection does.
    hang_beside("idle-peer", "", |fuse, socket| {
        fuse.daemon.run(call::write(socket, 16)).map(|_| call::read(socket, 16))
    })
}

#[test]
fn a_connection_whose_heartbeats_are_answered() -> Result<()> {
    hang_beside("heartbeats", "ok", |fuse, socket| {
        keep_up(fuse, call::write(socket, 16).then(call::read(socket, 16)))
    })
}

#[test]
fn a_stream_that_never_gets_a_reply() -> Result<()> {
    hang_beside("one-way-stream", "", |fuse, socket| keep_up(fuse, call::write(socket, 16)))
}

#[test]
fn a_dial_that_was_refused_while_the_volume_still_worked() -> Result<()> {
    hang_beside("old-refusals", "", |fuse, _| {
        let dial = Action::Connect(Network::loopback(7002));
        fuse.daemon.fail(dial.clone(), libc::ECONNREFUSED)?;
        Ok(dial.every(settings::retry_pause()))
    })
}
