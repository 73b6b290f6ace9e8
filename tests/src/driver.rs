//! Starts CSI drivers that are actors, and so misbehave on request, and builds kubelet's calls to them.

use std::fmt::Display;
use std::ops::Deref;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

use crate::grpc::{Call, Handling, Style, field};
use crate::{Action, Actor, Node, PodVolume, Volume, call, names, wait};

pub struct Driver {
    /// The name under which the driver is registered.
    pub name: String,
    pub actor: Actor,
    /// The path that kubelet dials. Its directory is not named after the driver.
    pub socket: PathBuf,
}

impl Driver {
    /// Neither the driver's process nor its registered name says what it is.
    pub fn start(node: &Node) -> Result<Driver> {
        Driver::serve(node, node.actor(&names::random("plug"))?, &Volume::random().driver)
    }

    pub fn serve(node: &Node, actor: Actor, name: &str) -> Result<Driver> {
        let directory = node.kubelet_root.join("plugins").join(names::random("csi"));
        let driver = Driver { name: name.to_owned(), actor, socket: directory.join("csi.sock") };
        driver.listen(node)?;
        Ok(driver)
    }

    /// Replaces a dead driver with a new process, on the same sockets.
    pub fn restart(&mut self, node: &Node) -> Result<()> {
        self.actor = node.actor(&self.actor.name)?;
        self.listen(node)
    }

    fn listen(&self, node: &Node) -> Result<()> {
        let registration = node.kubelet_root.join(format!("plugins_registry/{}-reg.sock", self.name));
        for socket in [&self.socket, &registration] {
            // A driver's container has each directory mounted at a path of its own.
            let (directory, inside) = (node.mkdir(socket.with_file_name(""))?, node.directory("inside")?);
            let own_path = inside.join(socket.file_name().unwrap_or_default());
            // Only a restart finds a socket to remove.
            let _ = std::fs::remove_file(node.outside(socket));
            self.run(call::bind(&directory, &inside).then(Action::ServeGrpc(own_path)))?;
        }
        Ok(())
    }

    /// Returns a new volume of this driver.
    pub fn volume(&self) -> Volume {
        Volume { driver: self.name.clone(), ..Volume::random() }
    }

    /// Creates a pod with a new volume of this driver.
    pub fn site(&self, node: &Node) -> Result<PodVolume> {
        PodVolume::of(node, &self.volume())
    }

    /// Sets what the driver does for calls whose method or message contains `subject`. While it works on a
    /// call, it answers the same request with `Aborted`.
    pub fn handle(&self, subject: impl Display, handling: Handling) -> Result<()> {
        self.run(Action::Handle(subject.to_string(), handling)).map(drop)
    }

    pub fn set_style(&self, style: Style) -> Result<()> {
        self.run(Action::SetStyle(style)).map(drop)
    }

    /// Proves, without the agent, that the driver is in the middle of this many calls.
    pub fn wait_for_handlers(&self, count: i64) -> Result<()> {
        wait::until(&format!("{count} calls are in progress"), || {
            Ok(self.run(Action::CountHandlers)? == count)
        })
    }

    /// Builds a call to a method of the Node service.
    pub fn call(&self, method: &str, fields: &[Vec<u8>]) -> Call {
        Call::new(&self.socket, &format!("/csi.v1.Node/{method}"), fields)
    }

    pub fn capabilities(&self) -> Call {
        self.call("NodeGetCapabilities", &[])
    }

    pub fn stage(&self, volume: &Volume, staging: &Path) -> Call {
        self.call("NodeStageVolume", &[field(1, &volume.handle), path_field(3, staging), capability(4, "ro")])
    }

    pub fn publish(&self, site: &PodVolume) -> Call {
        let fields = [field(1, &site.volume.handle), path_field(4, &site.path), capability(5, "ro")];
        self.call("NodePublishVolume", &fields)
    }

    pub fn unpublish(&self, site: &PodVolume) -> Call {
        self.call("NodeUnpublishVolume", &[field(1, &site.volume.handle), path_field(2, &site.path)])
    }

    pub fn stats(&self, site: &PodVolume) -> Call {
        self.call("NodeGetVolumeStats", &[field(1, &site.volume.handle), path_field(2, &site.path)])
    }

    /// Returns kubelet's whole attempt: it asks for the capabilities first, and stops if that fails.
    pub fn attempt(&self, call: &Call) -> Action {
        Call { timeout: call.timeout, ..self.capabilities() }.action().then(call.action())
    }

    /// Returns the JSON with which the agent blames this driver.
    pub fn culprit(&self) -> Value {
        json!({"driver": self.name, "pid": self.pid, "comm": self.actor.name})
    }
}

impl Deref for Driver {
    type Target = Actor;

    fn deref(&self) -> &Actor {
        &self.actor
    }
}

pub fn path_field(number: u8, path: &Path) -> Vec<u8> {
    field(number, path.as_os_str().as_bytes())
}

/// Encodes one entry of a map, such as the secrets.
pub fn entry(number: u8, key: &str, value: &str) -> Vec<u8> {
    field(number, [field(1, key), field(2, value)].concat())
}

/// Encodes the capability of a mounted volume, with one mount flag.
pub fn capability(number: u8, flag: &str) -> Vec<u8> {
    let (mount, single_writer) = ([field(1, "ext4"), field(2, flag)].concat(), [0x08, 0x01]);
    field(number, [field(2, mount), field(3, single_writer)].concat())
}
