//! Remembers the result of the latest try of each job that has shown a symptom.

use super::{Ended, Symptoms};
use crate::model::{HelperKind, Job, Moment, bounded::Cache};

const MAX_JOBS: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub struct TryResult {
    pub time: Moment,
    /// A clause such as "mount failed with EIO". It is `None` after a success.
    pub failure: Option<String>,
}

/// Only jobs with a symptom are kept, so that a flood of healthy calls cannot evict them.
pub struct Results(Cache<Job, Option<TryResult>>);

impl Default for Results {
    fn default() -> Self {
        Self(Cache::new(MAX_JOBS))
    }
}

impl Results {
    pub fn watch(&mut self, symptoms: &Symptoms, cutoff: Moment) {
        let calls = symptoms.failures.iter().filter_map(|(call, _)| Some((call.job()?, of_call(call))));
        let helpers = symptoms.helper_failures.iter().filter_map(|(helper, ending, tries)| {
            let failure = Some(format!("{} {ending}", helper.process.comm));
            Some((helper.job()?, Some(TryResult { time: tries.last, failure })))
        });
        let old_helpers = symptoms.helpers.iter().filter(|helper| helper.started <= cutoff);
        let running =
            old_helpers.map(|helper| helper.job()).chain(symptoms.calls.iter().map(|call| call.job()));
        for (job, result) in running.flatten().map(|job| (job, None)).chain(calls).chain(helpers) {
            let known = self.0.remove(&job).flatten();
            self.0.insert(job, known.or(result));
        }
    }

    pub fn note(&mut self, ended: &Ended) {
        if self.0.is_empty() {
            return;
        }
        match ended {
            Ended::Operation(call) if call.errno.is_none() && call.attaches() => {
                // A device that is mounted needs no more checking or formatting.
                let kinds = [HelperKind::Mount, HelperKind::Check, HelperKind::Prepare, HelperKind::Probe];
                for path in call.paths() {
                    kinds.into_iter().for_each(|kind| self.set(Some((kind, path.clone())), || of_call(call)));
                }
            }
            Ended::Operation(call) if call.errno.is_none() && call.is_step() => {}
            Ended::Operation(call) => self.set(call.job(), || of_call(call)),
            Ended::Helper { helper, time, ending: Some(ending), .. } => self.set(helper.job(), || {
                let failure = helper.failed(*ending).then(|| format!("{} {ending}", helper.process.comm));
                Some(TryResult { time: *time, failure })
            }),
            Ended::Helper { .. } => {}
        }
    }

    fn set(&mut self, job: Option<Job>, result: impl FnOnce() -> Option<TryResult>) {
        if let Some(job) = job.filter(|job| self.0.get(job).is_some()) {
            self.0.insert(job, result());
        }
    }

    pub fn latest(&self, job: &Job) -> Option<TryResult> {
        self.0.get(job).cloned().flatten()
    }
}

fn of_call(call: &crate::model::Operation) -> Option<TryResult> {
    let failure = call.errno.map(|errno| format!("{} failed with {errno}", call.syscall));
    Some(TryResult { time: call.ended?, failure })
}
