//! Runs a command beside a throwaway cluster: a control plane on this machine, and a guest as its one node.
//!
//! STAGE_QEMU is the guest's command line as a JSON array, and STAGE_CLUSTER the directory that it shares.

use std::process::{Command, ExitCode};
use std::thread::sleep;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use mountwatch_tests::kubernetes::{ControlPlane, isolate_network};
use mountwatch_tests::{Node, Process, settings};

const LINK: &str =
    "ip tuntap add guest mode tap; ip address add 192.0.2.1/24 dev guest; ip link set guest up";
/// `romfile` is empty because the guest does not boot from the network.
const NETWORK_CARD: [&str; 4] = [
    "-netdev",
    "tap,id=link,ifname=guest,script=no,downscript=no",
    "-device",
    "virtio-net-pci,netdev=link,romfile=",
];

fn main() -> Result<ExitCode> {
    let mut words = env::args_os().skip(1);
    let program = words.next().context("give a command")?;
    let (directory, limit) = (settings::cluster()?, env::var("STAGE_LIMIT")?.parse()?);

    isolate_network()?;
    let host = Node::with_lifetime(Duration::from_secs(limit))?;
    host.run(&["sh", "-ec", LINK])?;
    // The guest waits for this file, so remove any copy from an earlier run.
    let is_ready = directory.join("control-plane-is-ready");
    fs::remove_file(&is_ready).ok();
    let guest = boot(&host)?;
    let control_plane = ControlPlane::start(&host, &directory)?;
    control_plane.start_controllers(&host)?;
    fs::write(is_ready, "")?;

    let path =
        env::join_paths([settings::tool("")?].into_iter().chain(env::split_paths(&env::var("PATH")?)))?;
    let mut command = Command::new(program);
    let mut running =
        command.args(words).env("KUBECONFIG", directory.join("kubeconfig")).env("PATH", path).spawn()?;
    loop {
        if let Some(status) = running.try_wait()? {
            return Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        if guest.status("State")?.starts_with('Z') {
            running.kill()?;
            bail!(
                "the guest has ended or its time is up: see {}\n{}",
                directory.display(),
                guest.stderr.text()
            );
        }
        sleep(Duration::from_millis(200));
    }
}

/// QEMU dies with the thread that started it, so a shell stays on as its parent.
fn boot(host: &Node) -> Result<Process> {
    let qemu: Vec<String> = serde_json::from_str(&env::var("STAGE_QEMU")?)?;
    let mut command = Node::command("sh");
    // Kubelet gives a driver one second to answer. An emulated node misses that limit if it must wait for a
    // core.
    command.args(["-c", r#"nice --adjustment=-10 "$@"; exit"#, "sh"]).args(qemu).args(NETWORK_CARD);
    host.spawn(command)
}
