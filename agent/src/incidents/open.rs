//! Decides how an open incident's diagnosis changes, and when the incident may close.

use super::quiet;
use crate::model::{
    Aftermath, Cause, Change, ClosedReason, Culprit, Diagnosis, Finding, Moment, Severity, State,
};
use std::{collections::BTreeSet, sync::Arc, time::Duration};

/// A start that is read from the scheduler's clock differs a little from scan to scan.
const AGE_JITTER: Duration = Duration::from_millis(100);
const UPDATE_INTERVAL: Duration = Duration::from_secs(1);
/// Kubelet waits up to two minutes between attempts, so no hold needs to be much longer.
const LONGEST_HOLD: Duration = Duration::from_secs(150);

/// An incident waits this long for better evidence. Both times are derived from the agent's timeout.
#[derive(Clone, Copy, Default)]
pub struct Holds {
    /// Work counts as abandoned after this long without a success.
    unproven: Duration,
    /// A milder diagnosis must last this long. That exceeds a timeout, so one burst of progress is not enough.
    milder: Duration,
}

impl Holds {
    pub fn new(timeout: Duration) -> Self {
        let milder = 2 * timeout.clamp(Duration::from_secs(2), Duration::from_secs(30));
        Self { unproven: timeout.saturating_mul(14).min(LONGEST_HOLD).max(timeout.saturating_mul(2)), milder }
    }
}

/// Holds the start and the end of a scan.
#[derive(Clone, Copy)]
pub struct Scan {
    pub began: Moment,
    pub now: Moment,
}

pub struct Open {
    pub id: String,
    /// These are the latest finding of the fault, and the scan that made it.
    pub found: Arc<Finding>,
    pub found_in: Scan,
    /// The incident currently shows this finding.
    shown: Arc<Finding>,
    pub published: Arc<Finding>,
    published_at: Moment,
    published_recurrences: u32,
    /// This is the latest finding that was above `info` and had a known cause.
    last_explained: Option<Arc<Finding>>,
    pub recurrences: u32,
    /// A scan first missed the fault at this time.
    quiet_since: Option<Moment>,
    recovered_at: Option<Moment>,
    /// These processes, which remedies refer to, had exited when a scan last missed the fault.
    exited: Vec<u32>,
    /// A fault that has returned before stays open for this long after a recovery.
    calm: Duration,
    milder_since: Option<Moment>,
    /// Counts how often the severity rose again after a milder diagnosis was accepted.
    swings: u32,
    has_eased: bool,
}

fn is_news(before: &Diagnosis, after: &Diagnosis) -> bool {
    // Each attempt of a retry loop may be a new process of the same program.
    let culprit =
        |diagnosis: &Diagnosis| diagnosis.culprit.clone().map(|culprit| Culprit { pid: None, ..culprit });
    (before.cause, before.severity, before.progressing, culprit(before))
        != (after.cause, after.severity, after.progressing, culprit(after))
}

fn affects_others(before: &Finding, after: &Finding) -> bool {
    let pods = |finding: &Finding| finding.diagnosis.pods.iter().cloned().collect::<BTreeSet<_>>();
    let kinds = |finding: &Finding| {
        finding.diagnosis.evidence.iter().map(|note| note.kind.clone()).collect::<BTreeSet<_>>()
    };
    let steps = |finding: &Finding| finding.diagnosis.remedy.len();
    before.ids != after.ids
        || before.related != after.related
        || before.diagnosis.volumes != after.diagnosis.volumes
        || pods(before) != pods(after)
        || kinds(before) != kinds(after)
        || steps(before) != steps(after)
}

/// A fault looks vaguer while it ends. For example, a server is back but has not answered the old calls yet.
fn is_vaguer(before: &Diagnosis, after: &Diagnosis) -> bool {
    let says_less = match after.cause {
        Cause::Unknown => before.cause != Cause::Unknown,
        Cause::ServerStalled | Cause::FuseDaemonUnresponsive | Cause::VolumeFailing => {
            before.cause == Cause::ServerUnreachable
        }
        _ => false,
    };
    before.severity > Severity::Info && (says_less || after.severity == Severity::Info)
}

impl Open {
    pub fn new(id: String, finding: Finding, scan: Scan) -> Self {
        let finding = Arc::new(finding);
        let mut open = Self {
            id,
            found: Arc::clone(&finding),
            found_in: scan,
            shown: Arc::clone(&finding),
            published: Arc::clone(&finding),
            published_at: scan.now,
            published_recurrences: 0,
            last_explained: None,
            recurrences: 0,
            quiet_since: None,
            recovered_at: None,
            exited: Vec::new(),
            calm: Duration::ZERO,
            milder_since: None,
            swings: 0,
            has_eased: false,
        };
        open.show(finding);
        open
    }

    /// Counts a return of the fault after `gap`. If such gaps are short, the next one does not close the incident.
    pub fn recur(&mut self, gap: Duration, holds: Holds) {
        self.recurrences = self.recurrences.saturating_add(1);
        if gap < LONGEST_HOLD {
            self.calm = self.calm.max(2 * gap).max(holds.milder).min(LONGEST_HOLD);
        }
    }

    fn show(&mut self, finding: Arc<Finding>) {
        if finding.diagnosis.severity > Severity::Info && finding.diagnosis.cause != Cause::Unknown {
            self.last_explained = Some(Arc::clone(&finding));
        }
        self.shown = finding;
    }

    /// Applies a new finding of the fault. A more severe diagnosis counts at once, and a milder one after a hold.
    pub fn renew(&mut self, mut finding: Finding, scan: Scan, holds: Holds) {
        if self.recovered_at.take().is_some() {
            self.recur(scan.now - self.found_in.now, holds);
        }
        // The oldest waiter can leave while the fault stays.
        if self.found.age.since < finding.age.since + AGE_JITTER {
            finding.age = self.found.age;
        }
        let (before, after) = (&self.shown.diagnosis, &finding.diagnosis);
        // A quiet incident shows old facts, so any new finding replaces them.
        let is_vaguer = is_vaguer(before, after) && self.quiet_since.take().is_none();
        let is_milder = is_vaguer || after.severity < before.severity;
        self.swings += u32::from(after.severity > before.severity && std::mem::take(&mut self.has_eased));
        self.quiet_since = None;
        self.milder_since = is_milder.then(|| self.milder_since.unwrap_or(scan.now));
        let hold = holds.milder.saturating_mul(1 << self.swings.min(8)).min(LONGEST_HOLD);
        let is_held = self.milder_since.is_some_and(|since| scan.now - since < hold);
        let severity = before.severity;
        (self.found, self.found_in) = (Arc::new(finding), scan);

        if !is_held {
            self.has_eased |= self.milder_since.take().is_some();
            self.show(Arc::clone(&self.found));
        } else if !is_vaguer {
            let mut held = Finding::clone(&self.found);
            held.diagnosis.severity = severity;
            self.shown = Arc::new(held);
        }
    }

    /// Handles a scan that did not find the fault. Returns the reason if the incident closes.
    pub fn miss(&mut self, aftermath: &Aftermath, now: Moment, holds: Holds) -> Option<ClosedReason> {
        self.milder_since = None;
        self.exited.clone_from(&aftermath.exited);
        let quiet_since = *self.quiet_since.get_or_insert(now);
        self.recovered_at = aftermath.has_recovered().then(|| self.recovered_at.unwrap_or(now));
        let last_sign = aftermath.failure.as_ref().map_or(self.found_in.now, |(time, _)| *time);
        let reason = match self.recovered_at {
            Some(time) => (aftermath.is_over || now - time >= self.calm).then_some(ClosedReason::Recovered),
            None if aftermath.is_awaited => None,
            None => (aftermath.is_deserted || now - last_sign >= holds.unproven)
                .then_some(ClosedReason::Abandoned),
        };
        // Evidence of a recovery can arrive a moment late, and that gap needs no update.
        if reason.is_none() && now - quiet_since >= UPDATE_INTERVAL {
            let mut finding = Finding::clone(self.last_explained.as_ref().unwrap_or(&self.found));
            (finding.age, finding.diagnosis.severity) = (self.found.age, self.shown.diagnosis.severity);
            self.shown = Arc::new(quiet::reword(finding, aftermath, self.recurrences));
        }
        reason
    }

    /// Returns the update that is due, if there is one.
    pub fn update(&mut self, now: Moment) -> Option<Change> {
        let failure = |finding: &Finding| quiet::note(&finding.diagnosis).cloned();
        let has_quietened = failure(&self.shown).is_some_and(|note| failure(&self.published) != Some(note));
        let is_news = is_news(&self.published.diagnosis, &self.shown.diagnosis)
            || (has_quietened && self.recovered_at.is_none());
        let has_changed = is_news
            || affects_others(&self.published, &self.shown)
            || self.recurrences != self.published_recurrences;
        (has_changed && now - self.published_at >= UPDATE_INTERVAL)
            .then(|| Change { is_news, ..self.publish(State::Update, now) })
    }

    pub fn publish(&mut self, state: State, now: Moment) -> Change {
        (self.published, self.published_at) = (Arc::clone(&self.shown), now);
        self.published_recurrences = self.recurrences;
        self.change(state, now)
    }

    pub fn change(&self, state: State, time: Moment) -> Change {
        Change {
            id: self.id.clone(),
            state,
            closed_reason: None,
            merged_into: None,
            time,
            is_news: true,
            related: Vec::new(),
            recurrences: self.recurrences,
            is_quiet: self.quiet_since.is_some(),
            finding: Arc::clone(&self.shown),
        }
    }

    /// The closing record says what the fault was, and not how it looked while it was ending.
    pub fn close(&self, reason: ClosedReason, now: Moment) -> Change {
        let mut change = Change { closed_reason: Some(reason), ..self.change(State::Closed, now) };
        if reason != ClosedReason::AgentStopped {
            let mut finding = Finding::clone(self.last_explained.as_ref().unwrap_or(&self.found));
            finding.age = self.found.age;
            quiet::keep_harmless(&mut finding.diagnosis, &self.exited);
            (change.finding, change.is_quiet) = (Arc::new(finding), false);
        }
        change
    }
}
