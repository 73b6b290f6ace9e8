//! Implements a CSI node plugin that kubelet drives, and whose calls a test can block or fail.
//!
//! `csi-driver disk NAME` stages a filesystem once for the node, and binds it into each pod. `csi-driver
//! mount-pod NAME` binds what a daemon in another pod has mounted, and serves one call at a time.
//! `csi-driver registrar NAME` is the sidecar that announces either to kubelet.

mod client;
mod control;
mod grpc;
mod messages;
mod registrar;
mod service;

use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::{env, fs};

use anyhow::{Result, bail};

use service::{Driver, Style};

const KUBELET_ROOT: &str = "/var/lib/kubelet";

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["disk", name] => serve(Style::Disk, name),
        ["mount-pod", name] => serve(Style::MountPod, name),
        ["registrar", name] => {
            let socket = format!("{KUBELET_ROOT}/plugins_registry/{name}-reg.sock");
            registrar::serve(&socket, name, &endpoint(name))
        }
        ["mount", address, target] => client::mount(address, target),
        _ => bail!("usage: csi-driver disk|mount-pod|registrar NAME"),
    }
}

fn serve(style: Style, name: &str) -> Result<()> {
    control::crash_if_told(name);
    let listener = listen(&endpoint(name))?;
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async { grpc::serve(listener.try_into()?, Arc::new(Driver::new(style))).await })
}

fn endpoint(name: &str) -> String {
    format!("{KUBELET_ROOT}/plugins/{name}/csi.sock")
}

fn listen(socket: &str) -> Result<UnixListener> {
    Path::new(socket).parent().map(fs::create_dir_all).transpose()?;
    fs::remove_file(socket).ok();
    Ok(UnixListener::bind(socket)?)
}
