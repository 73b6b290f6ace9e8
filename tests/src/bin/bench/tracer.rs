//! Starts and stops the tracers that are compared.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use mountwatch_tests::{Agent, Node, Process, Signal, call, settings};

#[derive(Clone, Copy)]
pub enum Tracer {
    None,
    Mountsnoop,
    Mountwatch,
}

impl Tracer {
    /// Does the work while this tracer is attached.
    pub fn around<T>(self, node: &Node, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match self {
            Tracer::None => work(),
            Tracer::Mountsnoop => {
                let mountsnoop = Mountsnoop::start(node)?;
                let result = work()?;
                mountsnoop.stop().and(Ok(result))
            }
            Tracer::Mountwatch => {
                let agent = Agent::run(node)?;
                let result = work()?;
                agent.terminate().and(Ok(result))
            }
        }
    }
}

pub struct Mountsnoop(pub Process);

impl Mountsnoop {
    /// Returns once it is attached, which its heading shows.
    pub fn start(node: &Node) -> Result<Mountsnoop> {
        let tracefs = Path::new("/sys/kernel/tracing");
        if node.mounted_minor(tracefs)?.is_none() {
            node.init().run(call::mount("tracefs", tracefs, "tracefs", 0, ""))?;
        }
        let process = node.exec(&["stdbuf", "--output=L", "mountsnoop"])?;
        let heading = process.stdout.wait_for(0, Instant::now() + settings::patience());
        heading.with_context(|| format!("mountsnoop did not start: {}", process.stderr.text()))?;
        Ok(Mountsnoop(process))
    }

    /// Gives everything that it printed.
    pub fn stop(&self) -> Result<String> {
        self.0.signal(Signal::INT)?;
        Ok(self.0.wait()?.stdout)
    }
}
