//! Handles each of kubelet's calls to the driver.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use mountwatch_tests::kubernetes::NODE;
use prost::Message;

use crate::messages::{
    Capabilities, Capability, GET_VOLUME_STATS, NodeInfo, PluginInfo, Publish, Rpc, STAGE_UNSTAGE_VOLUME,
    Stage, Statistics, UNIT_BYTES, Usage, VolumeAtPath,
};

/// The test shares this directory. A call waits while `HANDLE.METHOD` exists, and is logged in
/// `HANDLE.calls`.
const CONTROL: &str = "/control";

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    Disk,
    MountPod,
}

pub struct Driver {
    style: Style,
    name: String,
    endpoint: String,
    turn: Mutex<()>,
}

impl Driver {
    pub fn new(style: Style, name: &str, endpoint: &str) -> Driver {
        Driver { style, name: name.to_owned(), endpoint: endpoint.to_owned(), turn: Mutex::new(()) }
    }

    pub fn call(&self, method: &str, request: &[u8]) -> Result<Vec<u8>> {
        let _turn = (self.style == Style::MountPod).then(|| self.turn.lock());
        match method {
            "GetInfo" => Ok(self.info().encode_to_vec()),
            "NotifyRegistrationStatus" => Ok(Vec::new()),
            "NodeGetInfo" => Ok(NodeInfo { id: NODE.to_owned() }.encode_to_vec()),
            "NodeGetCapabilities" => Ok(self.capabilities().encode_to_vec()),
            "NodeGetVolumeStats" => Ok(statistics(&VolumeAtPath::decode(request)?.path)?.encode_to_vec()),
            "NodeStageVolume" => {
                let Stage { handle, staging_path } = Stage::decode(request)?;
                when_allowed(&handle, method, || mount(&["-t", "tmpfs", &handle], &staging_path))
            }
            "NodePublishVolume" => {
                let Publish { handle, staging_path, target_path, attributes } = Publish::decode(request)?;
                let source = attributes.get("source").unwrap_or(&staging_path);
                when_allowed(&handle, method, || mount(&["-o", "bind", source], &target_path))
            }
            "NodeUnpublishVolume" | "NodeUnstageVolume" => {
                let VolumeAtPath { handle, path } = VolumeAtPath::decode(request)?;
                when_allowed(&handle, method, || unmount(&path))
            }
            _ => bail!("{method} is not implemented"),
        }
    }

    fn info(&self) -> PluginInfo {
        let (name, endpoint) = (self.name.clone(), self.endpoint.clone());
        PluginInfo { kind: "CSIPlugin".into(), name, endpoint, versions: vec!["1.0.0".into()] }
    }

    fn capabilities(&self) -> Capabilities {
        let kinds: &[i32] = match self.style {
            Style::Disk => &[GET_VOLUME_STATS, STAGE_UNSTAGE_VOLUME],
            Style::MountPod => &[GET_VOLUME_STATS],
        };
        Capabilities { all: kinds.iter().map(|&kind| Capability { rpc: Rpc { kind } }).collect() }
    }
}

fn when_allowed(handle: &str, method: &str, work: impl FnOnce() -> Result<()>) -> Result<Vec<u8>> {
    let file = |extension| Path::new(CONTROL).join(format!("{handle}.{extension}"));
    let note = |step| {
        let mut calls = File::options().create(true).append(true).open(file("calls"))?;
        calls.write_all(format!("{method} {step}\n").as_bytes())
    };
    note("began")?;
    while file(method).exists() {
        sleep(Duration::from_millis(500));
    }
    work()?;
    note("ended")?;
    Ok(Vec::new())
}

fn mount(arguments: &[&str], target: &str) -> Result<()> {
    fs::create_dir_all(target)?;
    if is_mounted(target)? { Ok(()) } else { run(Command::new("/bin/mount").args(arguments).arg(target)) }
}

fn unmount(target: &str) -> Result<()> {
    if is_mounted(target)? {
        run(Command::new("/bin/umount").arg(target))?;
    }
    Ok(())
}

fn is_mounted(path: &str) -> Result<bool> {
    Ok(fs::read_to_string("/proc/self/mountinfo")?.lines().any(|line| line.split(' ').nth(4) == Some(path)))
}

fn run(helper: &mut Command) -> Result<()> {
    let output = helper.output()?;
    ensure!(output.status.success(), "{helper:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

fn statistics(path: &str) -> Result<Statistics> {
    let space = rustix::fs::statvfs(path)?;
    let [available, total] = [space.f_bavail, space.f_blocks].map(|blocks| blocks * space.f_frsize);
    Ok(Statistics { usage: vec![Usage { available, total, unit: UNIT_BYTES }] })
}
