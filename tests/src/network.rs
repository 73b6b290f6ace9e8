//! Provides a network namespace with no way out, for daemons and the servers that they depend on.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use crate::action::{Argument, Service};
use crate::{Action, Actor, Fuse, Node, PodVolume, call, names, syscall};

pub struct Network {
    /// This actor keeps the namespace alive, and its children start there.
    pub host: Actor,
}

impl Network {
    /// Loopback is brought up without `ip`, so that a test needs no program but the actor.
    pub fn create(node: &Node) -> Result<Network> {
        let host = node.actor("host")?;
        host.run(call::unshare(libc::CLONE_NEWNET))?;
        let socket = host.run(syscall!(libc::SYS_socket, libc::AF_INET, libc::SOCK_DGRAM, 0))?;
        let request = [&b"lo"[..], &[0; 14], &(libc::IFF_UP as u16).to_ne_bytes(), &[0; 22]].concat();
        let set_flags = syscall!(libc::SYS_ioctl, socket, libc::SIOCSIFFLAGS, Argument::Bytes(request));
        host.run(set_flags.then(call::close(socket)))?;
        Ok(Network { host })
    }

    pub fn loopback(port: u16) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, port).into()
    }

    /// Returns the JSON with which the agent names a daemon's back end.
    pub fn peer(address: SocketAddr) -> Value {
        json!({"server": address.ip(), "port": address.port(), "protocol": "tcp"})
    }

    /// Starts an actor in this network, with a random name.
    pub fn actor(&self, node: &Node, prefix: &str) -> Result<Actor> {
        let actor = node.actor(&names::random(prefix))?;
        let path = format!("/proc/{}/ns/net", self.host.pid);
        let namespace = actor.run(call::open(Path::new(&path), libc::O_RDONLY))?;
        actor.run(syscall!(libc::SYS_setns, namespace, libc::CLONE_NEWNET).then(call::close(namespace)))?;
        Ok(actor)
    }

    pub fn server(&self, node: &Node, address: SocketAddr, service: Service) -> Result<Actor> {
        let server = self.actor(node, "server")?;
        server.run(Action::ServeTcp(address, service))?;
        Ok(server)
    }

    /// Creates a pod and a FUSE volume whose daemon is in this network.
    pub fn volume(&self, node: &Node) -> Result<(PodVolume, Fuse)> {
        let site = PodVolume::create(node)?;
        let fuse = Fuse::mount_by(node, self.actor(node, "fused")?, &site.path)?;
        Ok((site, fuse))
    }
}
