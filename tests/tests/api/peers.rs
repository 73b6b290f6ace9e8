//! A daemon's server gets the name of its Service or its pod.

use std::net::SocketAddr;

use anyhow::Result;
use mountwatch_tests::pattern::{require, with};
use mountwatch_tests::{Action, Fuse, Network, Opcode, Reaction, call, settings};
use serde_json::json;

use crate::site::Site;

#[test]
fn a_server_is_named_after_its_service_or_its_pod() -> Result<()> {
    let site = Site::start("peers")?;
    let (api, node, namespace) = (&site.control_plane.api, &site.node, &site.namespace);
    let [of_service, of_pod]: [SocketAddr; 2] = ["198.51.100.77:9000".parse()?, "203.0.113.5:6379".parse()?];
    let spec = json!({"clusterIP": of_service.ip(), "ports": [{"port": of_service.port()}]});
    let metadata = json!({"namespace": namespace, "name": "minio"});
    api.apply(&json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}))?;
    let redis = site.add_tenant(|_| ())?.site.pod;
    api.patch(&format!("{}/status", redis.api_path()), json!({"status": {"podIP": of_pod.ip()}}))?;
    let (agent, network) = (site.start_agent()?, Network::create(node)?);

    for (address, name) in [
        (of_service, format!("Service {namespace}/minio")),
        (of_pod, format!("pod {namespace}/{}", redis.name)),
    ] {
        // The address is the namespace's own, and nothing listens there.
        network.host.run(Action::run(&["ip", "address", "add", &address.ip().to_string(), "dev", "lo"]))?;
        network.host.fail(Action::Connect(address), libc::ECONNREFUSED)?;
        let (volume, fuse) = network.volume(node)?;
        let redial = Action::Retry(settings::retry_pause(), Box::new(Action::Connect(address)));
        fuse.react(Opcode::Statfs, Reaction::After(Box::new(redial)))?;
        let app = node.actor("app")?;
        app.hang(call::statfs(&volume.path), Fuse::WAIT)?;

        let blamed = json!({"cause": "server-unreachable", "culprit": Network::peer(address)});
        let is_named =
            |event: &serde_json::Value| event["summary"].as_str().is_some_and(|text| text.contains(&name));
        let incident = agent.expect_where(with(json!({"event": "incident"}), blamed), is_named)?;
        require(&incident, json!({"pods": [{"uid": volume.pod.uid}]}))?;
    }
    Ok(())
}
