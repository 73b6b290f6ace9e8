//! Kubelet and drivers are known by their sockets, whatever their processes are called.

use anyhow::Result;
use mountwatch_tests::pattern::require;
use mountwatch_tests::{Action, Actor, Agent, Driver, Fuse, Launch, Node, PodVolume, Volume, call};
use serde_json::{Value, json};

/// Each process of the cast, with the roles that it has.
type Cast = [(Actor, Value); 3];

/// Starts processes that listen as kubelet and a driver do, and one that only has a driver's name.
fn listeners(node: &Node) -> Result<Cast> {
    let kubelet = node.actor("k3s-agent")?;
    kubelet
        .run(Action::ServeGrpc(node.mkdir(node.kubelet_root.join("pod-resources"))?.join("kubelet.sock")))?;
    let driver = Driver::serve(node, node.container("node", libc::MS_SLAVE)?, &Volume::random().driver)?;
    let sidecar = node.actor("gcs-fuse-csi-dr")?;
    Ok([(kubelet, json!(["kubelet"])), (driver.actor, json!(["driver"])), (sidecar, json!([]))])
}

/// Blocks each process on a volume of its own, and returns the incidents to expect.
fn block_each(node: &Node, cast: &[(Actor, Value)]) -> Result<Vec<Value>> {
    let block = |(process, roles): &(Actor, Value)| {
        let (site, fuse) = PodVolume::on_fuse(node)?;
        fuse.daemon.stop()?;
        process.hang(call::statfs(&site.path), Fuse::WAIT)?;
        Ok(json!({"culprit": fuse.daemon.json(), "victims": [process.json()], "blocked": roles}))
    };
    cast.iter().map(block).collect()
}

fn require_roles(agent: &Agent, incidents: &[Value]) -> Result<()> {
    for incident in incidents {
        let found = agent.expect_incident(json!({"victims": incident["victims"]}))?;
        assert_eq!(found["blocked"], incident["blocked"], "{found:#}");
    }
    Ok(())
}

#[test]
fn listeners_that_start_after_the_agent_have_their_roles_before_any_call() -> Result<()> {
    let node = Node::start()?;
    node.share_kubelet_root()?;
    let agent = Agent::run(&node)?;

    let incidents = block_each(&node, &listeners(&node)?)?;

    require_roles(&agent, &incidents)
}

#[test]
fn listeners_that_started_before_the_agent_have_their_roles() -> Result<()> {
    let node = Node::start()?;
    node.share_kubelet_root()?;

    let incidents = block_each(&node, &listeners(&node)?)?;

    require_roles(&Agent::run(&node)?, &incidents)?;
    require(&Launch::new(&node, &["why"]).answer(1)?, json!({"source": "self", "incidents": incidents}))
}

#[test]
fn a_kubelet_without_a_socket_is_known_by_its_calls() -> Result<()> {
    let node = Node::start()?;
    let (kubelet, driver) = (node.actor("kubelite")?, Driver::start(&node)?);
    let agent = Agent::run(&node)?;
    kubelet.run(driver.publish(&driver.site(&node)?).action())?;

    let incidents = block_each(&node, &[(kubelet, json!(["kubelet"]))])?;

    require_roles(&agent, &incidents)
}
