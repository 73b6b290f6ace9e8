//! Finds how a `struct page` maps to the memory that it describes, so that the probes can read large requests.
//!
//! The mapping is linear, and its base is a multiple of 1 GiB that the kernel chooses at boot and does not tell. So
//! the agent sends random bytes to itself, and looks for the base at which they appear.

use crate::kernel::{members::AgentField, memory::Memory, process};
use mountwatch_ebpf::{
    layout::{ProbeField, SocketField},
    tables::CsiSettings,
};
use std::{
    io::Write,
    os::{fd::AsRawFd, unix::net::UnixStream},
};

const GIB: u64 = 1 << 30;
/// A node has less memory than this many GiB.
const MAX_DISTANCE: u64 = 32 << 10;

pub fn calibrate(memory: &Memory) -> Option<CsiSettings> {
    let page_size = rustix::param::page_size();
    let mark = fastrand::u128(..);
    // Two pages are too large for a buffer's head, so they lie in fragments.
    let (mut sender, receiver) = UnixStream::pair().ok()?;
    sender.set_nonblocking(true).ok()?;
    sender.write_all(&mark.to_ne_bytes().repeat(2 * page_size / size_of_val(&mark))).ok()?;

    let file = process::file(memory, memory.current_task()?, receiver.as_raw_fd().try_into().ok()?)?;
    let socket = memory.pointer(memory.pointer(file, ProbeField::FilePrivate)?, SocketField::Sock)?;
    let buffer = memory.pointer(socket, AgentField::SocketQueue)?;
    let head = memory.pointer(buffer, SocketField::BufferHead)?;
    let shared = head + u64::from(memory.read::<u32>(buffer, SocketField::BufferEnd)?);
    let fragment = memory.field(shared, SocketField::Fragments)?;

    let page_scale = (page_size as u64).checked_div(memory.offset(AgentField::PageSize)?)?;
    let scaled = memory.pointer(fragment, SocketField::FragmentPage)?.wrapping_mul(page_scale);
    let start = scaled.wrapping_add(memory.read::<u32>(fragment, SocketField::FragmentOffset)?.into());
    // The head lies in the same linear mapping, so the search starts there.
    let near = head - head % GIB + start % GIB;
    let mut candidates = (0..MAX_DISTANCE)
        .flat_map(|distance| [near.wrapping_add(distance * GIB), near.wrapping_sub(distance * GIB)]);
    let found = candidates.find(|address| memory.at(*address) == Some(mark))?;
    Some(CsiSettings { page_scale, page_base: found.wrapping_sub(start), kubelet: 0 })
}
