//! What the rest of the agent may ask the kernel about the present. No question can block.

mod filesystems;
mod fuse;
mod holds;
mod servers;
mod threads;

pub use servers::ServerState;

use super::{
    attach_fuse, attach_fuse::FuseSense, btf, btf::Types, fuse_tables::FuseTables, members::MODULES,
    memory::Memory, nfs::StaleRoots, one_line, open::release_memory, sleepers::Sleepers,
    superblocks::Superblocks, threads::Threads, waiters::Waiters,
};
use crate::{
    model::{AttachMethod, Moment, Status},
    util::now,
};
use mountwatch_ebpf::{layout::ProbeField, tables::Settings};
use std::{hash::RandomState, path::Path};

pub struct Inspector {
    memory: Memory,
    settings: Settings,
    status: Status,
    modules: Vec<&'static str>,
    fuse: FuseSense,
    tables: FuseTables,
    stale_roots: StaleRoots,
    waiters: Waiters,
    threads: Threads,
    sleepers: Sleepers,
    superblocks: Superblocks,
    /// Turns addresses into IDs that give nothing away.
    disguise: RandomState,
}

/// The loaded modules that the agent knows structures of.
pub(super) fn present_modules() -> Vec<&'static str> {
    let is_ready = |module: &&str| {
        Path::new(btf::DIRECTORY).join(module).exists() && (*module != "fuse" || attach_fuse::is_registered())
    };
    MODULES.into_iter().filter(is_ready).collect()
}

impl Inspector {
    pub(super) fn new(
        memory: Memory,
        settings: Settings,
        status: Status,
        modules: Vec<&'static str>,
        fuse: FuseSense,
        (tables, stale_roots, waiters): (FuseTables, StaleRoots, Waiters),
    ) -> Self {
        let (threads, sleepers, superblocks) = (Threads::new(), Sleepers::default(), Superblocks::default());
        Self {
            memory,
            settings,
            status,
            modules,
            fuse,
            tables,
            stale_roots,
            waiters,
            threads,
            sleepers,
            superblocks,
            disguise: RandomState::new(),
        }
    }

    pub fn status(&self) -> &Status {
        &self.status
    }

    /// Learns the types of modules that were loaded since, and attaches to FUSE if it is one.
    pub fn notice_modules(&mut self) {
        let modules = present_modules();
        let fuse_arrived = self.status.probes.fuse == AttachMethod::Waiting && attach_fuse::is_registered();
        if modules == self.modules && !fuse_arrived {
            return;
        }
        self.modules = if fuse_arrived { present_modules() } else { modules };
        match Types::load(&self.modules) {
            Ok(types) => {
                self.memory.learn(&types);
                self.fuse.learn(&types);
            }
            Err(error) => log::warn!("{}", one_line(&error)),
        }
        if fuse_arrived && let Err(error) = self.fuse.attach(&mut self.memory.loaded.lock(), &mut self.status)
        {
            log::warn!("FUSE requests are not seen: {}", one_line(&error));
        }
        release_memory();
    }

    /// A time as the kernel's log would give it. That uses the scheduler's clock, which drifts.
    pub fn on_log_clock(&self, moment: Moment) -> Moment {
        let memory = &self.memory;
        let queue = || {
            memory.pointer(
                memory.pointer(memory.current_task()?, ProbeField::TaskFairQueue)?,
                ProbeField::FairQueueRunQueue,
            )
        };
        let clock: Option<u64> = queue().and_then(|queue| memory.read(queue, ProbeField::RunQueueClock));
        clock.map_or(moment, |clock| Moment(clock.saturating_sub((now() - moment).as_nanos() as u64)))
    }
}
