//! Follows threads that sleep in filesystem code from one sweep to the next, to tell how long each has waited.

use super::{
    frames::{Patience, Primitive, Reading},
    members::AgentField,
    memory::Memory,
    sleeping::{LockAddress, Sleeping},
    stack_reader::StackReaders,
    superblocks::Listing,
    threads::Thread,
    wait_target::TargetFinder,
};
use crate::model::{Moment, Sleeper, Stack, WaitTarget};
use std::{collections::HashMap, time::Duration};

/// A shorter sleep is ordinary I/O, and not worth a scan.
pub const WORTH_A_SCAN: Duration = Duration::from_millis(50);
/// A thread that wakes more often than this is working, not retrying.
const RETRIES_PER_SECOND: f64 = 4.0;

/// An identity stays the same for as long as one wait lasts.
#[derive(Clone, PartialEq)]
enum Identity {
    Request([u64; 2]),
    /// A flush is one syscall. Its registers and the thread's counts of reads and writes identify it.
    Flush {
        syscall: i32,
        argument: u64,
        transfers: Option<(u64, u64)>,
    },
    Retry {
        stack: Stack,
        argument: u64,
    },
    Sleep {
        sleeps: u64,
    },
}

#[derive(Clone)]
pub struct Watched {
    identity: Identity,
    task: u64,
    sleeps: u64,
    /// The search for the wait target has been done.
    pub examined: bool,
    pub sleeper: Sleeper,
    pub lock: Option<LockAddress>,
    /// These are the back end's name and the address of the connection that carried the request.
    pub connection: Option<(&'static str, u64)>,
    waits_by_design: bool,
}

#[derive(Default)]
pub struct Sleepers {
    watched: HashMap<u32, Watched>,
    last_sweep: Option<Moment>,
}

pub struct Sources<'a> {
    pub filesystems: Listing<'a>,
    pub readers: &'a StackReaders<'a>,
    pub registers: u32,
}

impl Sleepers {
    pub fn get(&self, tid: u32) -> Option<&Watched> {
        self.watched.get(&tid).filter(|watched| watched.examined && !watched.waits_by_design)
    }

    pub fn update(&mut self, threads: &[Thread], mut sources: Sources) {
        let mut before = std::mem::take(&mut self.watched);
        for thread in threads {
            let Some(reading) = thread.reading else { continue };
            let earlier = before.remove(&thread.tid()).filter(|earlier| earlier.task == thread.raw.task);
            let watched = match earlier {
                Some(earlier) if earlier.examined && earlier.sleeps == thread.raw.sleeps => earlier,
                earlier => self.examine(thread, reading, earlier, &mut sources),
            };
            self.watched.insert(thread.tid(), watched);
        }
        self.last_sweep = Some(sources.filesystems.now);
    }

    fn examine(
        &self,
        thread: &Thread,
        reading: Reading,
        earlier: Option<Watched>,
        sources: &mut Sources,
    ) -> Watched {
        let (memory, raw, now) = (sources.filesystems.memory, &thread.raw, sources.filesystems.now);
        let is_exact = matches!(reading.primitive, Primitive::Request { .. });
        let mut watched = Watched {
            identity: identity(memory, thread, reading),
            task: raw.task,
            sleeps: raw.sleeps,
            examined: false,
            sleeper: Sleeper {
                obstacle: WaitTarget::default(),
                since: Moment(now.0.saturating_sub(raw.asleep_ns)),
                since_is_exact: false,
            },
            lock: None,
            connection: None,
            waits_by_design: false,
        };
        let continues = |watched: &Watched| {
            let elapsed = (now - self.last_sweep.unwrap_or(now)).as_secs_f64();
            earlier.as_ref().filter(|earlier| {
                let is_busy =
                    (raw.sleeps.wrapping_sub(earlier.sleeps)) as f64 > 1.0 + RETRIES_PER_SECOND * elapsed;
                earlier.identity == watched.identity
                    && !(is_busy && matches!(watched.identity, Identity::Retry { .. }))
            })
        };
        let is_worth_reading = is_exact || thread.asleep() >= WORTH_A_SCAN || continues(&watched).is_some();
        let mut began = None;
        if let Some(sleeping) =
            is_worth_reading.then(|| Sleeping::read(memory, thread, sources.registers)).flatten()
        {
            began = identify(&sleeping, thread, reading, &mut watched, sources);
        }
        watched.examined = is_worth_reading;
        let estimate = watched.sleeper.since;
        (watched.sleeper.since, watched.sleeper.since_is_exact) =
            match (began, continues(&watched), self.last_sweep) {
                (Some(began), _, _) => (began.min(now), true),
                (None, Some(earlier), _) => (earlier.sleeper.since, earlier.sleeper.since_is_exact),
                (None, None, Some(last_sweep)) => (estimate.max(last_sweep), true),
                (None, None, None) => (estimate, false),
            };
        watched
    }
}

fn identity(memory: &Memory, thread: &Thread, reading: Reading) -> Identity {
    let raw = &thread.raw;
    match reading.patience {
        Patience::None => Identity::Sleep { sleeps: raw.sleeps },
        Patience::Retrying => Identity::Retry { stack: thread.stack.clone(), argument: raw.first_argument },
        Patience::Flushing => Identity::Flush {
            syscall: raw.syscall,
            argument: raw.first_argument,
            transfers: memory
                .read(raw.task, AgentField::TaskReads)
                .zip(memory.read(raw.task, AgentField::TaskWrites)),
        },
    }
}

/// Fills in the wait target, and returns when the wait began if the kernel or the probes know.
fn identify(
    sleeping: &Sleeping,
    thread: &Thread,
    reading: Reading,
    watched: &mut Watched,
    sources: &mut Sources,
) -> Option<Moment> {
    let (readers, filesystems, target) =
        (sources.readers, &mut sources.filesystems, &mut watched.sleeper.obstacle);
    if thread.stack.has(&["ovl_"]) {
        target.overlay = TargetFinder { sleeping, superblocks: filesystems.fresh(), readers }.overlay();
    }
    if let Primitive::Request { backend, .. } = reading.primitive
        && let Some((_, reader)) = readers.iter().find(|(name, _)| *name == backend)
        && let Some(request) = reader.request(sleeping, filesystems)
    {
        *target = WaitTarget { overlay: target.overlay, ..request.target };
        (watched.identity, watched.waits_by_design) =
            (Identity::Request(request.identity), request.waits_by_design);
        watched.connection = request.connection.map(|address| (backend, address));
        return request.sent;
    }
    target.in_io = sleeping.is_in_io();
    watched.lock = (reading.primitive == Primitive::Other).then(|| sleeping.lock()).flatten();
    target.resource = TargetFinder { sleeping, superblocks: filesystems.fresh(), readers }.resource(reading);
    None
}
