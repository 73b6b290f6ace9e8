//! What the tests of CSI calls share.

use std::os::unix::fs::symlink;
use std::path::PathBuf;

use anyhow::Result;
use mountwatch_tests::grpc::{Call, Handling};
use mountwatch_tests::pattern::{require, with};
use mountwatch_tests::{Action, Actor, Agent, Driver, Launch, Node, PodVolume, Scene, call, settings};
use serde_json::{Value, json};

/// With these arguments, a kernel that would use fentry for CSI calls uses a kprobe.
pub const WITHOUT_FENTRY: [&str; 3] = ["run", "--calls", "tracepoint"];

/// An agent, a kubelet and a healthy driver.
pub struct Parties {
    pub agent: Agent,
    pub kubelet: Actor,
    pub driver: Driver,
    pub node: Node,
}

impl Parties {
    pub fn start() -> Result<Parties> {
        Parties::launch(&["run"])
    }

    pub fn launch(arguments: &[&str]) -> Result<Parties> {
        Parties::around(|node| Launch::new(node, arguments).start())
    }

    pub fn around(start_agent: impl FnOnce(&Node) -> Result<Agent>) -> Result<Parties> {
        let node = Node::start()?;
        let agent = start_agent(&node)?;
        Ok(Parties { kubelet: node.actor("kubelet")?, driver: Driver::start(&node)?, agent, node })
    }

    pub fn site(&self) -> Result<PodVolume> {
        self.driver.site(&self.node)
    }

    /// Makes a call that must succeed.
    pub fn call(&self, call: &Call) -> Result<()> {
        self.kubelet.run(call.action()).map(drop)
    }

    /// Waits for the record of a call for this pod's volume.
    pub fn expect_call(&self, site: &PodVolume, fields: Value) -> Result<Value> {
        let volume = json!({"name": site.volume.name, "handle": site.volume.handle});
        let event = self.agent.expect(with(json!({"event": "csi_call", "target": site.path}), fields))?;
        require(&event, json!({"pod": site.pod.json(), "volume": volume, "driver": self.driver.name}))?;
        Ok(event)
    }

    /// Makes one more call and waits for its record, so that the agent has seen every earlier call.
    pub fn catch_up(&self) -> Result<()> {
        let site = self.site()?;
        self.call(&self.driver.unpublish(&site))?;
        self.expect_call(&site, json!({})).map(drop)
    }
}

/// Requires that [`WITHOUT_FENTRY`] had its effect. Only a guest's kernel is known to allow kprobes.
pub fn require_no_fentry(agent: &Agent) -> Result<()> {
    let methods: &[&str] = if settings::guest().is_ok() { &["kprobe"] } else { &["kprobe", "tracepoint"] };
    let is_chosen = |ready: &Value| methods.iter().any(|method| ready["probes"]["csi"] == *method);
    agent.expect_where(json!({"event": "ready"}), is_chosen).map(drop)
}

/// Starts a kubelet that has published a twin's volume through another driver, and keeps asking about it.
pub fn kubelet_with_twin(scene: &mut Scene) -> Result<Actor> {
    let (kubelet, driver) = (scene.node.actor("kubelet")?, Driver::start(&scene.node)?);
    published_twin(scene, &kubelet, &driver)?;
    Ok(kubelet)
}

/// Adds a twin whose volume this driver has mounted, and about which it keeps answering.
pub fn published_twin(scene: &mut Scene, kubelet: &Actor, driver: &Driver) -> Result<()> {
    let site = publish_in_memory(&scene.node, kubelet, driver)?;
    scene.twin(&site.pod);
    kubelet.run(driver.attempt(&driver.stats(&site)).every(settings::retry_pause()).on_threads(1)).map(drop)
}

/// Creates a pod, and has the driver mount a tmpfs for it.
pub fn publish_in_memory(node: &Node, kubelet: &Actor, driver: &Driver) -> Result<PodVolume> {
    let site = driver.site(node)?;
    driver.handle(&site.pod.uid, Handling::perform(call::mount_tmpfs(&site.path)))?;
    kubelet.run(driver.attempt(&driver.publish(&site)))?;
    driver.handle(&site.pod.uid, Handling::Succeed)?;
    Ok(site)
}

/// Requires that the attempt fails with `errno`, and then retries it on a thread until it succeeds.
pub fn keep_trying(kubelet: &Actor, attempt: Action, errno: i32) -> Result<()> {
    kubelet.fail(attempt.clone(), errno)?;
    kubelet.run(Action::Retry(settings::retry_pause(), Box::new(attempt)).on_threads(1)).map(drop)
}

/// Returns a path that runs `program` under another process name.
pub fn renamed(node: &Node, program: &str, name: &str) -> Result<PathBuf> {
    let path = node.directory("bin")?.join(name);
    symlink(program, node.outside(&path))?;
    Ok(path)
}
