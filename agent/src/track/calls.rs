//! Tracks each mount-family call from its entry to the end of its teardown.

use super::sequences::Sequences;
use crate::model::{FileId, Moment, Operation, Return, TeardownTicket};
use std::{collections::HashMap, time::Duration};

/// The keys are thread IDs. The size of the probes' own table limits the number of entries.
#[derive(Default)]
pub struct Calls {
    running: HashMap<u32, (Operation, Option<FileId>)>,
    tearing_down: HashMap<u32, TearingDown>,
    sequences: Sequences,
    /// The time when the teardowns were last polled.
    polled: Moment,
}

struct TearingDown {
    operation: Operation,
    ticket: TeardownTicket,
    returned: Moment,
    /// A poll has found the teardown unfinished.
    lingered: bool,
}

impl TearingDown {
    /// The teardown ended before `noticed`. If no poll saw it running, the syscall's return is a better
    /// estimate.
    fn finish(self, noticed: Moment) -> Operation {
        Operation { ended: Some(if self.lingered { noticed } else { self.returned }), ..self.operation }
    }
}

impl Calls {
    /// Returns the thread's previous unmount, which must be over now that a new call starts.
    pub fn start(&mut self, mut operation: Operation, continues: Option<FileId>) -> Option<Operation> {
        self.sequences.inherit(&mut operation, continues);
        let previous = self.thread_moved_on(operation.tid, operation.started);
        // A call is reported twice if its strings could be read only at its exit.
        if let Some((earlier, _)) =
            self.running.remove(&operation.tid).filter(|(call, _)| call.started == operation.started)
        {
            operation.fuse_replies = earlier.fuse_replies;
        }
        self.running.insert(operation.tid, (operation, continues));
        previous
    }

    pub fn returned(&mut self, returned: Return) -> Option<Operation> {
        let (mut operation, continues) =
            self.running.remove(&returned.tid).filter(|(call, _)| call.started == returned.started)?;
        (operation.errno, operation.credentials) = (returned.errno, returned.credentials);
        operation.has_slept = returned.has_slept;
        self.sequences.extend(&mut operation, continues, returned.file);
        let Some(teardown) = returned.teardown else {
            return Some(Operation { ended: Some(returned.time), ..operation });
        };
        operation.device = Some(teardown.device);
        operation.fstype = teardown.fstype;
        self.tearing_down.insert(
            returned.tid,
            TearingDown { operation, ticket: teardown.ticket, returned: returned.time, lingered: false },
        );
        None
    }

    /// Returns the call that a thread is in, or whose teardown the thread is running.
    pub fn of_thread(&mut self, tid: u32) -> Option<&mut Operation> {
        let running = self.running.get_mut(&tid).map(|(operation, _)| operation);
        running.or_else(|| self.tearing_down.get_mut(&tid).map(|teardown| &mut teardown.operation))
    }

    pub fn teardown_ended(&mut self, tid: u32, started: Moment, time: Moment) -> Option<Operation> {
        let teardown = self.tearing_down.remove(&tid)?;
        Some(
            TearingDown { lingered: teardown.lingered || teardown.operation.started == started, ..teardown }
                .finish(time),
        )
    }

    pub fn thread_moved_on(&mut self, tid: u32, time: Moment) -> Option<Operation> {
        self.tearing_down.remove(&tid).map(|teardown| teardown.finish(time))
    }

    /// Returns the unmounts whose teardown is over, and the age of the newest unfinished teardown.
    pub fn poll_teardowns(
        &mut self,
        now: Moment,
        is_over: impl Fn(TeardownTicket) -> bool,
    ) -> (Vec<Operation>, Option<Duration>) {
        self.polled = now;
        let over = self.tearing_down.extract_if(|_, teardown| {
            let over = is_over(teardown.ticket);
            teardown.lingered |= !over;
            over
        });
        let finished = over.map(|(_, teardown)| teardown.finish(now)).collect();
        (finished, self.tearing_down.values().map(|teardown| now - teardown.returned).min())
    }

    pub fn in_flight(&self, cutoff: Moment) -> impl Iterator<Item = &Operation> {
        let running = self.running.values().map(|(operation, _)| operation);
        running
            .chain(self.tearing_down.values().map(|teardown| &teardown.operation))
            .filter(move |call| call.started <= cutoff)
    }

    /// Says whether a call is known to have lasted for `age`. Only polling shows a teardown, and polling can
    /// lag.
    pub fn has_lasted(&self, call: &Operation, age: Duration) -> bool {
        call.device.is_none() || self.polled - call.started >= age
    }

    pub fn forget(&mut self, tid: u32, started: Moment) {
        if self.running.get(&tid).is_some_and(|(call, _)| call.started == started) {
            self.running.remove(&tid);
        }
    }
}
