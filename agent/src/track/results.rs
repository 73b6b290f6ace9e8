//! Remembers the result of the latest try of each job that has shown a symptom.

use super::{Ended, Symptoms, set_ups};
use crate::model::{
    HelperKind, Job, Moment, Operation,
    bounded::Cache,
    csi::{Call, Code, Outcome, socket_job},
};

const MAX_JOBS: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub struct TryResult {
    pub time: Moment,
    /// A clause such as "mount failed with EIO". It is `None` after a success.
    pub failure: Option<String>,
}

/// Only jobs with a symptom are kept, so that a flood of healthy calls cannot evict them.
pub struct Results {
    latest: Cache<Job, Option<TryResult>>,
    /// The last scan got its symptoms at this time.
    scanned: Moment,
}

impl Default for Results {
    fn default() -> Self {
        Self { latest: Cache::new(MAX_JOBS), scanned: Moment(0) }
    }
}

impl Results {
    pub fn watch(&mut self, symptoms: &Symptoms, now: Moment, cutoff: Moment) {
        self.scanned = now;
        let calls = symptoms.failures.iter().filter_map(|(call, _)| Some((call.job()?, of_call(call))));
        let helpers = symptoms.helper_failures.iter().filter_map(|(helper, ending, tries)| {
            let failure = Some(format!("{} {}", helper.process.comm, helper.outcome(*ending)));
            Some((helper.job()?, Some(TryResult { time: tries.last, failure })))
        });
        let old_helpers = symptoms.helpers.iter().filter(|helper| helper.started <= cutoff);
        let running =
            old_helpers.map(|helper| helper.job()).chain(symptoms.calls.iter().map(|call| call.job()));
        let csi = &symptoms.csi;
        let of_drivers = (csi.running.iter().map(|(call, _)| (call.job(), None)))
            .chain(
                csi.failed
                    .iter()
                    .map(|each| (each.call.job(), of_csi_call(&each.call, &each.failure.outcome))),
            )
            .chain(csi.dials.iter().map(|each| (socket_job(&each.socket), None)));
        for (job, result) in
            running.flatten().map(|job| (job, None)).chain(calls).chain(helpers).chain(of_drivers)
        {
            let known = self.latest.remove(&job).flatten();
            self.latest.insert(job, known.or(result));
        }
    }

    pub fn note(&mut self, ended: &Ended) {
        if self.latest.is_empty() {
            return;
        }
        match ended {
            Ended::Operation(call) if set_ups::begins(call) => {}
            Ended::Operation(call) if call.errno.is_none() && call.attaches() => self.note_mounted(call),
            Ended::Operation(call) if call.errno.is_none() && call.is_step() => {}
            Ended::Operation(call) => self.set(call.job(), || of_call(call)),
            Ended::Helper { helper, time, ending: Some(ending), .. } => self.set(helper.job(), || {
                let failure = helper
                    .failed(*ending)
                    .then(|| format!("{} {}", helper.process.comm, helper.outcome(*ending)));
                Some(TryResult { time: *time, failure })
            }),
            Ended::CsiCall(ended) => {
                let (call, Some(outcome)) = (&ended.call, &ended.outcome) else { return };
                let of_children = call.path().map(|path| (HelperKind::Other, path.clone()));
                let of_socket = (outcome.code == Code::OK).then(|| socket_job(&call.socket));
                // The record of a quick call can be read late, and is still newer than what the last scan saw.
                let outcome = &Outcome { time: outcome.time.max(self.scanned), ..outcome.clone() };
                for job in [Some(call.job()), of_children.filter(|_| call.changes_volume()), of_socket] {
                    self.set(job, || of_csi_call(call, outcome));
                }
            }
            Ended::Helper { .. } | Ended::Walk(_) => {}
        }
    }

    /// Records a mount that is known to work.
    pub fn note_mounted(&mut self, call: &Operation) {
        // A device that is mounted needs no more checking or formatting.
        let kinds = [HelperKind::Mount, HelperKind::Check, HelperKind::Prepare, HelperKind::Probe];
        for path in call.paths() {
            kinds.into_iter().for_each(|kind| self.set(Some((kind, path.clone())), || of_call(call)));
        }
    }

    fn set(&mut self, job: Option<Job>, result: impl FnOnce() -> Option<TryResult>) {
        if let Some(job) = job.filter(|job| self.latest.get(job).is_some()) {
            self.latest.insert(job, result());
        }
    }

    pub fn latest(&self, job: &Job) -> Option<TryResult> {
        self.latest.get(job).cloned().flatten()
    }
}

fn of_call(call: &Operation) -> Option<TryResult> {
    let failure = call.errno.map(|errno| format!("{} failed with {errno}", call.syscall));
    Some(TryResult { time: call.ended?, failure })
}

fn of_csi_call(call: &Call, outcome: &Outcome) -> Option<TryResult> {
    let reason = outcome.reason().map(|reason| format!(", \"{reason}\"")).unwrap_or_default();
    let failure = (outcome.code != Code::OK)
        .then(|| format!("{} ended with {}{reason}", call.request.method, outcome.code));
    Some(TryResult { time: outcome.time, failure })
}
