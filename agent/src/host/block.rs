//! A block device's state, from sysfs.

use super::{Unavailable, on_worker};
use crate::model::{Device, Resource, Text, snapshot::BlockDevice};
use std::{fs, io, os::unix::ffi::OsStrExt, path::Path};

/// The fields of `stat` that count finished reads, writes, discards and flushes.
const COMPLETIONS: [usize; 4] = [0, 4, 11, 15];
const IN_FLIGHT: usize = 8;

/// The device, and its count of completed requests.
pub fn block_device(device: Device) -> Result<(BlockDevice, u64), Unavailable> {
    on_worker("sysfs", &device.0.to_ne_bytes(), move || {
        read(&fs::canonicalize(format!("/sys/dev/block/{device}"))?)
    })
}

fn read(directory: &Path) -> io::Result<(BlockDevice, u64)> {
    let line = |name| fs::read(directory.join(name)).map(|bytes| Text::from(bytes.trim_ascii()));
    let number_of = |other: &Path| fs::read_to_string(other.join("dev")).ok()?.parse().ok();
    let stat: Vec<u64> =
        line("stat")?.as_str().split_whitespace().map(|field| field.parse().unwrap_or(0)).collect();
    let parts = fs::read_dir(directory.join("slaves"))
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| number_of(&entry.path()));
    let disk = directory.parent().filter(|_| directory.join("partition").exists()).and_then(number_of);
    let device = BlockDevice {
        name: directory.file_name().unwrap_or_default().as_bytes().into(),
        mapping: line("dm/name").ok(),
        suspended: line("dm/suspended").is_ok_and(|value| value == *"1"),
        in_flight: stat.get(IN_FLIGHT).copied().unwrap_or(0),
        below: parts.chain(disk).map(Resource::BlockDevice).collect(),
        ..BlockDevice::default()
    };
    Ok((device, COMPLETIONS.iter().filter_map(|field| stat.get(*field)).sum()))
}
