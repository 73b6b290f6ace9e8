//! Finds the file behind a loop device. Its path in sysfs can be from any namespace, so the kernel's pointer is used.

use crate::{
    backend::api::{Reader, Scan},
    kernel::{Inspector, Memory, StackReader},
    model::{Device, faults::How, snapshot::BlockDevice},
};

mountwatch_ebpf::members! {
    LoopField {
        Number = "loop_device.lo_number",
        File = "loop_device.lo_backing_file",
    }
}

pub struct LoopReader;

impl StackReader for LoopReader {}

impl Reader for LoopReader {
    fn describe_device(&mut self, scan: &mut Scan, device: Device, block: &mut BlockDevice) {
        // A partition already has its disk below it.
        if device.is_loop() && block.below.is_empty() {
            let kernel = scan.kernel;
            let disk = kernel.disks(|found| found == device).next();
            block.below.extend(
                disk.and_then(|(_, state)| kernel.storage_of_file(backing_file(&kernel.memory, state)?.1)),
            );
        }
    }

    fn backing_files(&self, kernel: &Inspector) -> Vec<(How, u64)> {
        kernel.disks(Device::is_loop).filter_map(|(_, state)| backing_file(&kernel.memory, state)).collect()
    }
}

/// `state` is the address of a `struct loop_device`.
pub fn backing_file(memory: &Memory, state: u64) -> Option<(How, u64)> {
    let number: u32 = memory.read(state, LoopField::Number)?;
    Some((How::LoopDevice(format!("loop{number}").into()), memory.pointer(state, LoopField::File)?))
}
