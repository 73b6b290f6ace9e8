//! Follows threads that sleep in filesystem code from one sweep to the next, to tell how long each has waited.

use super::{
    frames::{Patience, Primitive, Reading},
    fuse_tables::FuseTables,
    members::AgentField,
    memory::Memory,
    obstacle::{LockAddress, Sleeping, filesystem_of_client},
    rpc::Transport,
    superblocks::Superblocks,
    threads::Thread,
};
use crate::model::{Moment, Resource, Sleeper, Stack, WaitTarget, fuse::Opcode};
use std::{collections::HashMap, time::Duration};

/// A shorter sleep is ordinary I/O, and not worth a scan.
const WORTH_A_SCAN: Duration = Duration::from_millis(50);
/// A thread that wakes more often than this is working, not retrying.
const RETRIES_PER_SECOND: f64 = 4.0;

/// What stays the same for as long as a wait lasts.
#[derive(Clone, PartialEq)]
enum Identity {
    FuseRequest {
        request: u64,
        unique: u64,
    },
    Rpc {
        started: Moment,
    },
    /// One syscall, as far as its registers and the thread's counts of reads and writes can tell.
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
    /// Whether the obstacle has been looked for.
    pub examined: bool,
    pub sleeper: Sleeper,
    pub lock: Option<LockAddress>,
    pub transport: Option<Transport>,
}

#[derive(Default)]
pub struct Sleepers {
    watched: HashMap<u32, Watched>,
    last_sweep: Option<Moment>,
}

pub struct Sources<'a> {
    pub memory: &'a Memory,
    pub tables: &'a FuseTables,
    pub superblocks: &'a mut Superblocks,
    pub registers: u32,
    pub now: Moment,
}

impl Sources<'_> {
    fn fresh_superblocks(&mut self) -> &Superblocks {
        if self.superblocks.listed < self.now {
            *self.superblocks = Superblocks::list(self.memory, self.now);
        }
        self.superblocks
    }
}

impl Sleepers {
    pub fn get(&self, tid: u32) -> Option<&Watched> {
        self.watched
            .get(&tid)
            .filter(|watched| watched.examined && watched.sleeper.obstacle.request != Some(Opcode::SETLKW))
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
        self.last_sweep = Some(sources.now);
    }

    fn examine(
        &self,
        thread: &Thread,
        reading: Reading,
        earlier: Option<Watched>,
        sources: &mut Sources,
    ) -> Watched {
        let (memory, raw, now) = (sources.memory, &thread.raw, sources.now);
        let is_exact = matches!(reading.primitive, Primitive::FuseRequest | Primitive::Rpc);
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
            transport: None,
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
        let worth_a_look = is_exact || thread.asleep() >= WORTH_A_SCAN || continues(&watched).is_some();
        let mut began = None;
        if let Some(sleeping) =
            worth_a_look.then(|| Sleeping::read(memory, thread, sources.registers)).flatten()
        {
            began = identify(&sleeping, thread, reading, &mut watched, sources);
        }
        watched.examined = worth_a_look;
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

/// Fills in the obstacle, and returns when the wait began if the kernel or the probes know.
fn identify(
    sleeping: &Sleeping,
    thread: &Thread,
    reading: Reading,
    watched: &mut Watched,
    sources: &mut Sources,
) -> Option<Moment> {
    let (memory, obstacle) = (sources.memory, &mut watched.sleeper.obstacle);
    if thread.stack.has(&["ovl_"]) {
        obstacle.overlay = sleeping.overlay(sources.fresh_superblocks());
    }
    if let Some(wait) =
        (reading.primitive == Primitive::FuseRequest).then(|| sleeping.fuse_request()).flatten()
    {
        watched.identity = Identity::FuseRequest { request: wait.request, unique: wait.unique };
        (obstacle.resource, obstacle.request) =
            (Some(Resource::Filesystem(wait.connection)), Some(wait.opcode));
        return sources.tables.sent_at(wait.request);
    }
    if let Some(wait) = (reading.primitive == Primitive::Rpc).then(|| sleeping.rpc_task()).flatten() {
        watched.identity = Identity::Rpc { started: wait.started };
        (watched.transport, obstacle.server) = (Some(wait.transport), wait.transport.endpoint(memory));
        // Most calls are answered at once, and listing every filesystem for them would be waste.
        let superblocks = if sources.now - wait.started > WORTH_A_SCAN {
            sources.fresh_superblocks()
        } else {
            &*sources.superblocks
        };
        obstacle.resource = filesystem_of_client(memory, superblocks, wait.client);
        return Some(wait.started);
    }
    obstacle.in_io = sleeping.is_in_io();
    watched.lock = (reading.primitive == Primitive::Other).then(|| sleeping.lock()).flatten();
    obstacle.resource = sleeping.resource(reading, sources.fresh_superblocks());
    None
}
