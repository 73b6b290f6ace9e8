//! Stages the most common fault: a process hangs on a pod's FUSE volume.

use anyhow::Result;
use serde_json::{Value, json};

use crate::{Actor, Fuse, Node, Opcode, PodVolume, Reaction, call, names};

pub struct Hang {
    pub site: PodVolume,
    pub fuse: Fuse,
    /// This actor is blocked in `statfs`.
    pub victim: Actor,
    cause: &'static str,
}

impl Hang {
    /// The daemon is stopped, so the request stays unread.
    pub fn stopped(node: &Node) -> Result<Hang> {
        let (site, fuse) = PodVolume::on_fuse(node)?;
        Hang::stopped_on(node, site, fuse)
    }

    /// Works like [`Hang::stopped`], on a volume that the caller provides.
    pub fn stopped_on(node: &Node, site: PodVolume, fuse: Fuse) -> Result<Hang> {
        fuse.daemon.stop()?;
        Hang::begin(node, "fuse-daemon-stopped", site, fuse)
    }

    /// The daemon has read the request and does not answer.
    pub fn unanswered(node: &Node) -> Result<Hang> {
        Hang::stage(node, "fuse-daemon-unresponsive", |fuse| fuse.react(Opcode::Statfs, Reaction::Hang))
    }

    pub fn stage(node: &Node, cause: &'static str, harm: impl FnOnce(&Fuse) -> Result<()>) -> Result<Hang> {
        let (site, fuse) = PodVolume::on_fuse(node)?;
        harm(&fuse)?;
        Hang::begin(node, cause, site, fuse)
    }

    fn begin(node: &Node, cause: &'static str, site: PodVolume, fuse: Fuse) -> Result<Hang> {
        let victim = node.actor(&names::random("app"))?;
        victim.hang(call::statfs(&site.path), Fuse::WAIT)?;
        Ok(Hang { site, fuse, victim, cause })
    }

    /// Makes the daemon serve again, and waits for the victim's call to succeed.
    pub fn release(&self) -> Result<()> {
        self.fuse.daemon.resume()?;
        self.fuse.react(Opcode::Statfs, Reaction::Serve)?;
        self.victim.finish().map(drop)
    }

    /// Returns the diagnosis that the agent should give.
    pub fn diagnosis(&self) -> Value {
        json!({
            "cause": self.cause,
            "severity": "critical",
            "culprit": self.fuse.daemon.json(),
            "pods": [self.site.pod.json()],
            "victims": [{"pid": self.victim.pid, "comm": self.victim.name, "syscall": "statfs"}],
        })
    }
}
