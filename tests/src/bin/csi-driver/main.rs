//! Implements a CSI node plugin that kubelet drives, and whose calls a test can block.
//!
//! `csi-driver disk NAME` stages a filesystem once for the node, and binds it into each pod. `csi-driver
//! mount-pod NAME` binds what a daemon in another pod has mounted, and serves one call at a time.

mod grpc;
mod messages;
mod service;

use std::path::Path;
use std::sync::Arc;
use std::{env, fs};

use anyhow::{Result, bail};
use tokio::net::UnixListener;

use service::{Driver, Style};

const KUBELET_ROOT: &str = "/var/lib/kubelet";

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let (style, name) = match &arguments[..] {
        [style, name] if style == "disk" => (Style::Disk, name),
        [style, name] if style == "mount-pod" => (Style::MountPod, name),
        _ => bail!("usage: csi-driver disk|mount-pod NAME"),
    };
    let endpoint = format!("{KUBELET_ROOT}/plugins/{name}/csi.sock");
    // Kubelet sends this path, percent-encoded, as the HTTP authority, which is valid only before an `@`.
    let registration = format!("{KUBELET_ROOT}/plugins_registry/{name}@registration.sock");
    let driver = Arc::new(Driver::new(style, name, &endpoint));

    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        tokio::spawn(grpc::serve(listen(Path::new(&endpoint))?, driver.clone()));
        grpc::serve(listen(Path::new(&registration))?, driver).await
    })
}

fn listen(socket: &Path) -> Result<UnixListener> {
    socket.parent().map(fs::create_dir_all).transpose()?;
    fs::remove_file(socket).ok();
    Ok(UnixListener::bind(socket)?)
}
