//! Turns observations into finished operations, and into symptoms of operations that do not finish.
//!
//! This module does no I/O, and gets the time as an argument.

mod calls;
mod changes;
mod churn;
mod failures;
mod helpers;
mod results;
mod retries;
mod sequences;
#[cfg(test)]
mod tests;
mod walks;

use crate::model::{
    Death, Ending, Helper, Job, Moment, Observation, Operation, TeardownTicket,
    fuse::Reply,
    snapshot::{Churn, Tries},
};
use calls::Calls;
use helpers::Helpers;
pub use results::TryResult;
pub use retries::{GIVEN_UP_AFTER, MIN_TRIES};
use std::{sync::Arc, time::Duration};
pub use walks::Walk;

const MAX_DEATHS: usize = 4096;

/// A call or a helper that has ended.
#[derive(Debug)]
pub enum Ended {
    Operation(Box<Operation>),
    /// `ending` is `None` if the helper's job is done but its process still runs.
    Helper {
        helper: Arc<Helper>,
        time: Moment,
        ending: Option<Ending>,
        fuse_replies: Vec<Reply>,
    },
}

/// The calls, helpers and retry loops that are in progress at one moment.
#[derive(Default)]
pub struct Symptoms {
    /// An unmount with a `device` has returned, and is tearing that filesystem down.
    pub calls: Vec<Operation>,
    pub helpers: Vec<Arc<Helper>>,
    pub helper_failures: Vec<(Arc<Helper>, Ending, Tries)>,
    pub failures: Vec<(Arc<Operation>, Tries)>,
    /// The calls that changed, or tried to change, a mount since the last scan.
    pub changes: Vec<Arc<Operation>>,
    pub walks: Vec<Walk>,
    /// The followed processes that have exited since the last scan.
    pub deaths: Vec<Death>,
    pub churn: Option<Churn>,
    /// The number of mount-family calls that have ended so far.
    pub calls_ended: u64,
}

#[derive(Default)]
pub struct Tracker {
    calls: Calls,
    helpers: Helpers,
    failures: failures::Failures,
    changes: changes::Changes,
    results: results::Results,
    walks: walks::Walks,
    churn: churn::Counter,
    deaths: Vec<Death>,
    ended: Vec<Ended>,
    calls_ended: u64,
    lost: u64,
}

impl Tracker {
    pub fn observe(&mut self, observation: Observation) {
        let finished = match observation {
            Observation::CallStarted { mut operation, continues } => {
                self.churn.count(operation.caller.pid, operation.started);
                operation.helper = self.helpers.get(operation.caller.pid).cloned();
                self.calls.start(*operation, continues)
            }
            Observation::CallReturned(returned) => self.calls.returned(returned),
            Observation::TeardownEnded { tid, started, time } => {
                self.calls.teardown_ended(tid, started, time)
            }
            Observation::FuseReplied { pid, tid, reply } => {
                match self.calls.of_thread(tid).filter(|call| call.started <= reply.sent) {
                    Some(call) => reply.keep_in(&mut call.fuse_replies),
                    None => self.helpers.note_reply(pid, reply),
                }
                None
            }
            Observation::HelperStarted(helper) => {
                self.lost += u64::from(!self.helpers.start(*helper, &mut self.ended));
                None
            }
            Observation::ProcessEnded(death) => {
                let last_call = self.calls.thread_moved_on(death.process.pid, death.time);
                self.finish(last_call);
                self.helpers.exit(&death, &mut self.ended);
                if self.deaths.len() < MAX_DEATHS {
                    self.deaths.push(death);
                } else {
                    self.lost += 1;
                }
                None
            }
            Observation::OwnershipChanged { caller, time, path, calls } => {
                self.walks.sample(caller.pid, time, path, calls);
                None
            }
            Observation::KubeletStarted { .. } => None,
        };
        self.finish(finished);
    }

    fn finish(&mut self, operation: Option<Operation>) {
        let Some(operation) = operation else { return };
        self.helpers.note(&operation);
        self.failures.note(&operation);
        self.changes.note(&operation);
        self.calls_ended += 1;
        self.ended.push(Ended::Operation(Box::new(operation)));
    }

    /// Ends the unmounts whose teardown is over, and the helpers that outlive their job. Returns how soon to
    /// poll again.
    pub fn settle(&mut self, now: Moment, is_over: impl Fn(TeardownTicket) -> bool) -> Option<Duration> {
        let (finished, youngest) = self.calls.poll_teardowns(now, is_over);
        finished.into_iter().for_each(|operation| self.finish(Some(operation)));
        self.helpers.settle(now, &mut self.ended);
        youngest.map(|age| age / 20)
    }

    /// Ends a helper that was found to have done its job, or to be gone.
    pub fn dismiss_helper(&mut self, helper: &Helper, now: Moment) {
        self.helpers.dismiss(helper, now, &mut self.ended);
    }

    /// Lists the calls that began at or before `cutoff` and have not returned.
    pub fn unreturned(&self, cutoff: Moment) -> Vec<(u32, Moment)> {
        self.calls
            .in_flight(cutoff)
            .filter(|call| call.device.is_none())
            .map(|call| (call.tid, call.started))
            .collect()
    }

    /// Drops a call whose exit record was lost. The probes have already counted the loss.
    pub fn forget_call(&mut self, tid: u32, started: Moment) {
        self.calls.forget(tid, started);
    }

    /// Lists the calls that began at or before `cutoff` and are still running or tearing down.
    pub fn calls(&self, cutoff: Moment) -> impl Iterator<Item = &Operation> {
        self.calls.in_flight(cutoff)
    }

    /// Lists everything that is still in progress, for use when the agent stops.
    pub fn unfinished(&self, now: Moment) -> Vec<Ended> {
        let calls = self.calls(now).map(|call| Ended::Operation(Box::new(call.clone())));
        calls
            .chain(self.helpers.all().map(|helper| Ended::Helper {
                helper: Arc::clone(helper),
                time: now,
                ending: None,
                fuse_replies: Vec::new(),
            }))
            .collect()
    }

    /// Returns the result of a job's latest try, if the job has shown a symptom.
    pub fn result_of(&self, job: &Job) -> Option<TryResult> {
        self.results.latest(job)
    }

    pub fn take_ended(&mut self) -> Vec<Ended> {
        self.ended.iter().for_each(|ended| self.results.note(ended));
        std::mem::take(&mut self.ended)
    }

    /// Returns the number of process events that were dropped since the last call.
    pub fn take_lost(&mut self) -> u64 {
        std::mem::take(&mut self.lost)
    }

    /// Calls and walks are left out if they began after `cutoff`.
    pub fn symptoms(&mut self, now: Moment, cutoff: Moment) -> Symptoms {
        let symptoms = Symptoms {
            calls: self
                .calls(cutoff)
                .filter(|call| self.calls.has_lasted(call, now - cutoff))
                .cloned()
                .collect(),
            helpers: self.helpers.running().cloned().collect(),
            helper_failures: self.helpers.failures(now),
            failures: self.failures.ongoing(now),
            changes: self.changes.take(),
            walks: self.walks.ongoing(now, cutoff),
            deaths: std::mem::take(&mut self.deaths),
            churn: self.churn.busiest(now),
            calls_ended: self.calls_ended,
        };
        self.results.watch(&symptoms, cutoff);
        symptoms
    }
}
