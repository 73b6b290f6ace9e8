//! Maps the agent's ring buffers, to show what the probes send before the agent has read or redacted it.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, io, ptr};

use anyhow::{Context, Result, ensure};
use rustix::param::page_size;
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use crate::Agent;

const BPF_MAP_TYPE_RINGBUF: usize = 27;

/// The mapping has a page with the producer's position, and then the data.
pub struct Ring {
    mapping: *mut libc::c_void,
    data_bytes: usize,
}

impl Ring {
    /// Maps every ring buffer that the agent has open. There is at least one.
    pub fn all_of(agent: &Agent) -> Result<Vec<Ring>> {
        let mut rings = Vec::new();
        for entry in fs::read_dir(agent.proc("fdinfo"))?.flatten() {
            let info = fs::read_to_string(entry.path()).unwrap_or_default();
            let field = |name| info.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
            if field("map_type:") == Some(BPF_MAP_TYPE_RINGBUF) {
                let descriptor = entry.file_name().to_string_lossy().parse()?;
                rings.push(Ring::map(
                    agent,
                    descriptor,
                    field("max_entries:").context("a ring has no size")?,
                )?);
            }
        }
        ensure!(!rings.is_empty(), "the agent has no ring buffer");
        Ok(rings)
    }

    fn map(agent: &Agent, descriptor: i32, data_bytes: usize) -> Result<Ring> {
        let map = pidfd_getfd(&agent.pidfd, descriptor, PidfdGetfdFlags::empty())?;
        let (length, offset) = (page_size() + data_bytes, page_size().try_into()?);
        // SAFETY: the kernel chooses the address, so the mapping replaces no other memory.
        let mapping = unsafe {
            libc::mmap(ptr::null_mut(), length, libc::PROT_READ, libc::MAP_SHARED, map.as_raw_fd(), offset)
        };
        ensure!(mapping != libc::MAP_FAILED, "cannot map the ring: {}", io::Error::last_os_error());
        Ok(Ring { mapping, data_bytes })
    }

    /// Searches everything that the probes have ever written, discarded records and padding included. Fails if
    /// some of it has been overwritten.
    pub fn contains(&self, text: &str) -> Result<bool> {
        // SAFETY: the data lies within the mapping. No reference to it is made, since the kernel writes to it.
        let found = unsafe {
            libc::memmem(
                self.mapping.byte_add(page_size()),
                self.data_bytes,
                text.as_ptr().cast(),
                text.len(),
            )
        };
        // SAFETY: the mapping starts with an aligned word, and a relaxed load is allowed on read-only memory.
        let written = unsafe { &*self.mapping.cast::<AtomicUsize>() }.load(Ordering::Relaxed);
        ensure!(written <= self.data_bytes, "the ring has wrapped, after {written} bytes");
        Ok(!found.is_null())
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing else points into it.
        unsafe { libc::munmap(self.mapping, page_size() + self.data_bytes) };
    }
}
