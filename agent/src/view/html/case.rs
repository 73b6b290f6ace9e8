//! Selects and orders the page's incidents, and decides whether each is over.

use crate::model::{ClosedReason, Incident, ReportInput, Severity, Snapshot};
use std::{cmp::Reverse, collections::BTreeSet};

/// Further incidents get only one line in the index.
pub const IN_FULL: usize = 5;

#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    Open,
    Recovered,
    Abandoned,
    Merged,
    /// The agent stopped first, or only its journal could be read.
    EndNotSeen,
}

pub struct Case<'a> {
    pub incident: &'a Incident,
    pub standing: Standing,
}

/// Lists open incidents by severity, then past ones from newest to oldest, with minor ones last.
pub fn cases(input: &ReportInput) -> Vec<Case<'_>> {
    let mut open: Vec<_> = input.report.iter().flat_map(|report| &report.incidents).collect();
    open.sort_by_key(|incident| Reverse(incident.diagnosis.severity));
    let ids: BTreeSet<_> = open.iter().map(|incident| &incident.id).collect();
    let past = input.timeline.incidents.iter().filter(|incident| !ids.contains(&incident.id));
    let mut past: Vec<_> = past.map(Case::past).collect();
    past.sort_by_key(|Case { incident, standing }| {
        let is_minor = *standing == Standing::Merged || incident.diagnosis.severity == Severity::Info;
        (is_minor, Reverse(&incident.time))
    });
    open.into_iter().map(|incident| Case { incident, standing: Standing::Open }).chain(past).collect()
}

impl<'a> Case<'a> {
    fn past(incident: &'a Incident) -> Self {
        let standing = match incident.closed_reason {
            Some(ClosedReason::Recovered) => Standing::Recovered,
            Some(ClosedReason::Abandoned) => Standing::Abandoned,
            Some(ClosedReason::Merged) => Standing::Merged,
            Some(ClosedReason::AgentStopped | ClosedReason::Newer(_)) | None => Standing::EndNotSeen,
        };
        Self { incident, standing }
    }

    pub fn is_open(&self) -> bool {
        self.standing == Standing::Open
    }

    /// Only an open incident gets the snapshot, which describes the present.
    pub fn snapshot<'d>(&self, input: &'d ReportInput) -> Option<&'d Snapshot> {
        input.snapshot.as_ref().filter(|_| self.is_open())
    }

    pub fn status(&self) -> &'static str {
        match self.standing {
            Standing::Open if self.incident.diagnosis.progressing => "Open, progressing",
            Standing::Open => "Still open",
            Standing::Recovered => "Over",
            Standing::Abandoned => "Abandoned",
            Standing::Merged => "Merged",
            Standing::EndNotSeen => "End not seen",
        }
    }

    /// Returns the CSS class for the colour. Only open incidents look like alarms.
    pub fn tone(&self) -> String {
        if self.is_open() { self.incident.diagnosis.severity.to_string() } else { "past".to_owned() }
    }
}
