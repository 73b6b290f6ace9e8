//! Stages the real rclone and sshfs with their servers, in network namespaces with no way out.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use mountwatch_tests::pattern::with;
use mountwatch_tests::{Action, Fuse, Network, Node, PodVolume, Process, Scene, call, wait};
use serde_json::{Value, json};

const RCLONE: &str = "rclone --config=/dev/null";
const NEAR: &str = "192.0.2.1";
/// These are the addresses of the far end of [`link`].
pub const FAR: [&str; 2] = ["192.0.2.2", "192.0.2.3"];

/// Starts a command, whose words have no spaces, in the namespaces of the network's host.
pub fn start(node: &Node, network: &Network, command: &str) -> Result<Process> {
    let command = format!("nsenter --target={} --net --mount {command}", network.host.pid);
    node.exec(&command.split_whitespace().collect::<Vec<_>>())
}

pub fn ip(node: &Node, network: &Network, arguments: &str) -> Result<()> {
    start(node, network, &format!("ip {arguments}"))?.succeed().map(drop)
}

/// Creates a second network behind a cable. It silently drops the packets for an address that it has lost.
pub fn link(node: &Node, near: &Network) -> Result<Network> {
    const MAC: &str = "02:00:00:00:00:02";
    let far = Network::create(node)?;
    ip(node, near, &format!("link add near type veth peer name far address {MAC} netns {}", far.host.pid))?;
    ip(node, near, &format!("address add {NEAR}/24 dev near"))?;
    ip(node, near, "link set near up")?;
    ip(node, &far, "link set far up")?;
    ip(node, &far, &format!("route add {NEAR} dev far"))?;
    for address in FAR {
        ip(node, &far, &format!("address add {address}/32 dev far"))?;
        // A failed ARP request would turn the silence into an error.
        ip(node, near, &format!("neighbour add {address} lladdr {MAC} dev near"))?;
    }
    Ok(far)
}

#[derive(Clone, Copy, Debug)]
pub enum Client {
    Rclone,
    Sshfs,
}

/// A store holds one file, and speaks the protocol of its client.
pub struct Store {
    pub address: SocketAddr,
    pub server: Process,
    client: Client,
    key: PathBuf,
    command: String,
}

impl Store {
    pub fn start(node: &Node, network: &Network, client: Client, address: SocketAddr) -> Result<Store> {
        let (objects, key) = (node.directory("objects")?, node.directory("keys")?.join("dummy"));
        fs::write(node.outside(objects.join("file")), "text")?;
        let protocol = match client {
            Client::Rclone => "webdav".to_owned(),
            Client::Sshfs => {
                node.run(&["ssh-keygen", "-t", "ed25519", "-N", "", "-f", &key.to_string_lossy()])?;
                format!("sftp --key={0} --authorized-keys={0}.pub", key.display())
            }
        };
        let command = format!("{RCLONE} serve {protocol} {} --addr={address}", objects.display());
        let server = listen(node, network, &command, address)?;
        Ok(Store { address, server, client, key, command })
    }

    /// Starts the server again after it was killed.
    pub fn restart(&mut self, node: &Node, network: &Network) -> Result<()> {
        self.server = listen(node, network, &self.command, self.address)?;
        Ok(())
    }

    /// Mounts the store for a new pod, and proves that the volume works.
    pub fn mount(&self, node: &Node, network: &Network, options: &str) -> Result<Mount> {
        let mount = self.mount_via(node, network, &self.address.to_string(), options)?;
        node.actor("app")?.run(mount.look()).with_context(|| mount.daemon.stderr.text())?;
        Ok(mount)
    }

    /// Mounts through `HOST:PORT`, and does not touch the volume. Nothing is cached, so each look needs the
    /// server.
    pub fn mount_via(&self, node: &Node, network: &Network, via: &str, options: &str) -> Result<Mount> {
        let site = PodVolume::create(node)?;
        let (target, (host, port)) = (site.path.display(), via.split_once(':').context("no port")?);
        let command = match self.client {
            Client::Rclone => format!(
                "{RCLONE} mount :webdav: {target} --webdav-url=http://{via} \
                 --dir-cache-time=0 --attr-timeout=0 {options}"
            ),
            Client::Sshfs => format!(
                "sshfs tester@{host}:/ {target} -f -p {port} -F /dev/null \
                 -o dir_cache=no,attr_timeout=0,entry_timeout=0,reconnect,BatchMode=yes \
                 -o IdentityFile={},IdentitiesOnly=yes \
                 -o StrictHostKeyChecking=no,UserKnownHostsFile=/dev/null {options}",
                self.key.display()
            ),
        };
        Mount::start(node, network, site, command)
    }

    /// Returns the culprit for a server that the agent can see on loopback.
    pub fn local_culprit(&self) -> Value {
        with(Network::peer(self.address), json!({"pid": self.server.pid, "comm": "rclone"}))
    }
}

fn listen(node: &Node, network: &Network, command: &str, address: SocketAddr) -> Result<Process> {
    let server = start(node, network, command)?;
    let listening = format!(":{:04X} 00000000:0000 0A", address.port());
    node.wait_for_proc(network.host.pid, "net/tcp", &listening).with_context(|| server.stderr.text())?;
    Ok(server)
}

pub struct Mount {
    pub site: PodVolume,
    pub daemon: Process,
    command: String,
}

impl Mount {
    fn start(node: &Node, network: &Network, site: PodVolume, command: String) -> Result<Mount> {
        let daemon = start(node, network, &command)?;
        wait::until("the daemon has mounted", || Ok(node.mounted_minor(&site.path)?.is_some()))
            .with_context(|| daemon.stderr.text())?;
        Fuse::abort_at_end(node, &site.path)?;
        Ok(Mount { site, daemon, command })
    }

    /// Does what a supervisor does once the daemon has died.
    pub fn restart(self, node: &Node, network: &Network) -> Result<Mount> {
        node.init().run(call::umount(&self.site.path, libc::MNT_DETACH))?;
        Mount::start(node, network, self.site, self.command)
    }

    pub fn look(&self) -> Action {
        call::stat(&self.site.path.join("file"))
    }

    /// Declares the volume healthy, and keeps it in use.
    pub fn make_twin(&self, scene: &mut Scene) -> Result<()> {
        scene.busy_twin(&self.site.pod, |_| Ok(self.look()))
    }
}
