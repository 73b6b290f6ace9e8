//! Handles each of kubelet's calls to the driver.

use std::fs::{self, File};
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use mountwatch_tests::kubernetes::NODE;
use prost::Message;

use crate::messages::{
    Capabilities, Capability, GET_VOLUME_STATS, NodeInfo, Publish, Rpc, STAGE_UNSTAGE_VOLUME, Stage,
    Statistics, UNIT_BYTES, Usage, VolumeAtPath,
};
use crate::{client, control};

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    Disk,
    MountPod,
}

pub struct Driver {
    style: Style,
    turn: Mutex<()>,
}

impl Driver {
    pub fn new(style: Style) -> Driver {
        Driver { style, turn: Mutex::new(()) }
    }

    pub fn call(&self, method: &str, request: &[u8]) -> Result<Vec<u8>> {
        let _turn = (self.style == Style::MountPod).then(|| self.turn.lock());
        match method {
            "NodeGetInfo" => Ok(NodeInfo { id: NODE.to_owned() }.encode_to_vec()),
            "NodeGetCapabilities" => Ok(self.capabilities().encode_to_vec()),
            "NodeGetVolumeStats" => Ok(statistics(&VolumeAtPath::decode(request)?.path)?.encode_to_vec()),
            "NodeStageVolume" => {
                let request = Stage::decode(request)?;
                control::obey(&request.handle, method, || stage(&request))
            }
            "NodePublishVolume" => {
                let request = Publish::decode(request)?;
                control::obey(&request.handle, method, || publish(&request))
            }
            "NodeUnpublishVolume" | "NodeUnstageVolume" => {
                let VolumeAtPath { handle, path } = VolumeAtPath::decode(request)?;
                control::obey(&handle, method, || unmount(&path))
            }
            _ => bail!("{method} is not implemented"),
        }
    }

    fn capabilities(&self) -> Capabilities {
        let kinds: &[i32] = match self.style {
            Style::Disk => &[GET_VOLUME_STATS, STAGE_UNSTAGE_VOLUME],
            Style::MountPod => &[GET_VOLUME_STATS],
        };
        Capabilities { all: kinds.iter().map(|&kind| Capability { rpc: Rpc { kind } }).collect() }
    }
}

/// The attribute `files` says how many files the volume holds.
fn stage(Stage { handle, staging_path, attributes }: &Stage) -> Result<()> {
    mount(&["-t", "tmpfs", handle], staging_path)?;
    for file in 0..attributes.get("files").map_or(Ok(0), |files| files.parse())? {
        File::create(format!("{staging_path}/{file}"))?;
    }
    Ok(())
}

/// The attribute `client` names a program that mounts the volume. Otherwise `source` or the staging is bound.
fn publish(Publish { handle, staging_path, target_path, secrets, attributes }: &Publish) -> Result<()> {
    let Some(name) = attributes.get("client") else {
        return mount(&["-o", "bind", attributes.get("source").unwrap_or(staging_path)], target_path);
    };
    control::note(handle, &format!("{} bytes of secrets", secrets.values().map(String::len).sum::<usize>()))?;
    fs::create_dir_all(target_path)?;
    run(&mut client::command(name, secrets.get("password").context("there is no password")?, target_path)?)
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
    let (program, complaint) = (helper.get_program().display(), String::from_utf8_lossy(&output.stderr));
    ensure!(output.status.success(), "{program} failed: {complaint}");
    Ok(())
}

fn statistics(path: &str) -> Result<Statistics> {
    let space = rustix::fs::statvfs(path)?;
    let [available, total] = [space.f_bavail, space.f_blocks].map(|blocks| blocks * space.f_frsize);
    Ok(Statistics { usage: vec![Usage { available, total, unit: UNIT_BYTES }] })
}
