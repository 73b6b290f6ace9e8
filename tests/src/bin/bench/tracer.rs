//! Starts and stops the tracers that are compared.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use mountwatch_tests::{Agent, Launch, Node, Process, Signal, call, wait};

/// The benchmarks use the agent's default timeout, because the scan interval depends on it.
pub const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub enum Tracer {
    None,
    Mountsnoop,
    Bpftrace,
    Mountwatch,
}

impl Tracer {
    /// Does the work while this tracer is attached.
    pub fn around<T>(self, node: &Node, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let peer = match self {
            Tracer::None => return work(),
            Tracer::Mountsnoop => Peer::mountsnoop(node)?,
            Tracer::Bpftrace => {
                Peer::start(node, &["bpftrace", "-B", "line", "-e", include_str!("mounts.bt")])?
            }
            Tracer::Mountwatch => {
                let agent = as_deployed(node)?;
                let result = work()?;
                return agent.terminate().and(Ok(result));
            }
        };
        let result = work()?;
        peer.stop().and(Ok(result))
    }
}

/// Starts the agent with every probe, the journal and the metrics enabled.
pub fn as_deployed(node: &Node) -> Result<Agent> {
    Launch::new(node, &["run", "--listen=127.0.0.1:0"]).timeout(TIMEOUT).start()
}

pub struct Peer(pub Process);

impl Peer {
    pub fn mountsnoop(node: &Node) -> Result<Peer> {
        Peer::start(node, &["stdbuf", "--output=L", "mountsnoop"])
    }

    /// Returns once the tracer has printed a mount, which proves that it is attached.
    fn start(node: &Node, command: &[&str]) -> Result<Peer> {
        let tracefs = Path::new("/sys/kernel/tracing");
        if node.mounted_minor(tracefs)?.is_none() {
            node.init().run(call::mount("tracefs", tracefs, "tracefs", 0, ""))?;
        }
        let (process, target) = (node.exec(command)?, node.mkdir("/run/attached")?);
        wait::until("the tracer is attached", || {
            node.init().run(call::mount_tmpfs(&target).then(call::umount(&target, 0)))?;
            Ok(process.stdout.text().contains("/run/attached"))
        })
        .with_context(|| format!("{} did not start: {}", command[0], process.stderr.text()))?;
        Ok(Peer(process))
    }

    /// Returns everything that the tracer printed.
    pub fn stop(&self) -> Result<String> {
        self.0.signal(Signal::INT)?;
        Ok(self.0.wait()?.stdout)
    }
}
