//! The kernel's NFS server, in a network namespace of its own at the far end of a veth pair.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Result, ensure};
use mountwatch_tests::{Action, Actor, Node, call};

static NEXT_SUBNET: AtomicU8 = AtomicU8::new(1);

pub struct NfsServer {
    pub address: String,
    /// The exported directory, which the node shares with the server.
    pub export: PathBuf,
    host: Actor,
}

/// Runs a script in the actor's namespaces.
pub fn shell(actor: &Actor, script: &str) -> Result<()> {
    ensure!(
        actor.run(Action::run(&["sh", "-ec", script]))? == 0,
        "{script}\nfailed: {}",
        actor.stderr.text()
    );
    Ok(())
}

impl NfsServer {
    /// Starts a server that is reachable from the network namespace of `client`.
    pub fn start(node: &Node, client: &Actor) -> Result<NfsServer> {
        let subnet = NEXT_SUBNET.fetch_add(1, Ordering::Relaxed);
        let (address, export, host) =
            (format!("10.77.{subnet}.2"), node.directory("export")?, node.actor("server")?);
        node.init().run(call::mount_tmpfs(&export))?;
        node.mkdir(export.join("share"))?;
        host.run(call::unshare(libc::CLONE_NEWNET | libc::CLONE_NEWNS))?;
        let (near, pid, directory) = (format!("nfs{subnet}"), host.pid, export.display());
        shell(
            client,
            &format!(
                "ip link add {near} type veth peer name eth0 netns {pid}
                 ip address add 10.77.{subnet}.1/24 dev {near}
                 ip link set {near} up"
            ),
        )?;
        shell(
            &host,
            &format!(
                "ip address add {address}/24 dev eth0
                 ip link set eth0 up
                 ip link set lo up
                 modprobe nfsd
                 mount -t nfsd nfsd /proc/fs/nfsd
                 mount -t tmpfs state /var/lib/nfs
                 exportfs -i -o rw,no_root_squash,fsid=0,insecure '*:{directory}'
                 rpc.mountd --no-nfs-version 3"
            ),
        )?;
        let server = NfsServer { address, export, host };
        server.resume()?;
        Ok(server)
    }

    /// Mounts the export's `share`. Retries come quickly, so that a waiter wakes many times before the timeout.
    pub fn mount(&self, mounter: &Actor, target: &Path) -> Result<()> {
        let options = format!("vers=4.2,hard,noac,timeo=10,addr={}", self.address);
        mounter.run(call::mount(format!("{}:/share", self.address), target, "nfs4", 0, &options)).map(drop)
    }

    pub fn stop(&self) -> Result<()> {
        shell(&self.host, "rpc.nfsd 0")
    }

    pub fn resume(&self) -> Result<()> {
        shell(&self.host, "rpc.nfsd --no-nfs-version 3 --grace-time 10 2")
    }
}
