//! A daemon's sockets are read on every kernel. The real daemons are in `host/back_ends.rs`.

use anyhow::Result;
use mountwatch_tests::pattern::with;
use mountwatch_tests::{Action, Fuse, Network, Opcode, PodVolume, Reaction, Scene, Service, call, settings};
use serde_json::json;

#[test]
fn smoke_a_silent_peer_and_one_that_refuses_are_blamed() -> Result<()> {
    let mut scene = Scene::start()?;
    let network = Network::create(&scene.node)?;
    let [healthy, silent, refusing] = [7001, 7002, 7003].map(Network::loopback);
    let answer = Service::Answer("ok".into());
    let client_of = |address| -> Result<_> {
        let server = network.server(&scene.node, address, answer.clone())?;
        let (site, fuse) = network.volume(&scene.node)?;
        let socket = fuse.daemon.run(Action::Connect(address))?;
        let ask = call::write(socket, 16).then(call::read(socket, 16));
        fuse.react(Opcode::Statfs, Reaction::After(Box::new(ask)))?;
        fuse.daemon.run(call::statfs(&site.path))?;
        Ok((site, server))
    };
    let ((twin, _), (asking, server)) = (client_of(healthy)?, client_of(silent)?);
    scene.busy_twin(&twin.pod, |_| Ok(call::statfs(&twin.path)))?;
    let (dialling, fuse) = network.volume(&scene.node)?;
    let apps = [scene.node.actor("app")?, scene.node.actor("app")?];

    server.stop()?;
    network.host.fail(Action::Connect(refusing), libc::ECONNREFUSED)?;
    let redial = Action::Retry(settings::retry_pause(), Box::new(Action::Connect(refusing)));
    fuse.react(Opcode::Statfs, Reaction::After(Box::new(redial)))?;
    apps[0].hang(call::statfs(&asking.path), Fuse::WAIT)?;
    apps[1].hang(call::statfs(&dialling.path), Fuse::WAIT)?;

    let blame = |site: &PodVolume, culprit| {
        json!({
            "cause": "server-unreachable",
            "severity": "critical",
            "culprit": culprit,
            "pods": [site.pod.json()],
            "evidence": [{"kind": "peer"}],
        })
    };
    let unanswered = blame(&asking, with(Network::peer(silent), server.json()));
    let incidents = scene.diagnose_all("peers", [&unanswered, &blame(&dialling, Network::peer(refusing))])?;

    server.resume()?;
    network.server(&scene.node, refusing, answer)?;
    apps.iter().try_for_each(|app| app.finish().map(drop))?;
    incidents.iter().try_for_each(|incident| scene.agent.expect_recovery(incident).map(drop))
}
