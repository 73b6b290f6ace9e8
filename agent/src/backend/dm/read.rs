//! Reads a mapped device's name and state from sysfs.

use crate::{
    backend::api::{Reader, Scan},
    host::{Sysfs, attribute},
    kernel::StackReader,
    model::{Device, Text, snapshot::BlockDevice},
    util::Unavailable,
};

pub struct MapperReader;

impl StackReader for MapperReader {}

impl Reader for MapperReader {
    fn describe_device(&mut self, scan: &mut Scan, device: Device, block: &mut BlockDevice) {
        if !block.name.as_bytes().starts_with(b"dm-") {
            return;
        }
        match mapping(&scan.node.sysfs, device) {
            Ok((name, suspended)) => (block.mapping, block.suspended) = (Some(name), suspended),
            Err(why) => scan.gap(format!("The state of device {device} is missing: {why}.")),
        }
    }
}

/// Gives the name of the mapping, and whether it is suspended.
pub fn mapping(sysfs: &Sysfs, device: Device) -> Result<(Text, bool), Unavailable> {
    sysfs.of_device(device, |directory| {
        Ok((attribute(directory, "dm/name")?, attribute(directory, "dm/suspended")? == *"1"))
    })
}
