//! The support bundle: one gzipped tar archive with all that a diagnosis rests on.

mod archive;
mod pages;

pub use archive::{FORMAT, read, write};

use crate::{
    backend::diagnose,
    incidents::OpenIncidents,
    journal::{ReadErrors, Stream, frame},
    model::{Activity, Cause, Change, Incident, Report, Snapshot, Source, Subject, Text, journal::Record},
};
use serde::{Deserialize, Serialize};
use std::io;

#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub time: String,
    pub node: Text,
    pub version: String,
    pub kernel: Text,
    pub architecture: Text,
    /// What could not be put in, and why.
    pub missing: Vec<String>,
}

/// The parts that are read again.
pub struct Bundle {
    pub manifest: Manifest,
    pub report: Report,
    pub snapshot: Snapshot,
    /// The frames of each of [`Stream::ALL`].
    pub journal: [Vec<u8>; 3],
}

/// The parts that are only for people.
#[derive(Default)]
pub struct Extras {
    /// The report as `why` prints it.
    pub report_text: String,
    pub activity: Option<Activity>,
    /// By what they are of.
    pub mount_tables: Vec<(String, std::sync::Arc<crate::host::MountTable>)>,
    pub kernel_log: Vec<String>,
}

impl Bundle {
    pub fn read_journal(&self, stream: Stream, visit: &mut dyn FnMut(Record)) -> io::Result<ReadErrors> {
        Ok(ReadErrors {
            damaged: frame::read_all(self.journal[stream as usize].as_slice(), visit)?,
            newer_files: 0,
        })
    }

    /// Runs this release's rules on the snapshot. What only an agent knows, such as IDs, is taken from its report.
    pub fn diagnose(&self, subject: Option<&Subject>) -> Report {
        let (snapshot, mut open_incidents) = (&self.snapshot, OpenIncidents::default());
        open_incidents.update(diagnose(snapshot), snapshot.clock.now);
        let mut reported: Vec<_> = self.report.incidents.iter().collect();
        let mut incident = |change: &Change| {
            let fresh = Incident::new(change, &snapshot.node, &snapshot.clock, Vec::new());
            let (new, old) = (&fresh.diagnosis, || reported.iter().map(|each| &each.diagnosis));
            let same = (old().position(|old| old == new)).or_else(|| {
                old().position(|old| {
                    (old.cause, &old.pods, &old.culprit) == (new.cause, &new.pods, &new.culprit)
                })
            });
            match same {
                Some(index) => Incident { diagnosis: fresh.diagnosis, ..reported.remove(index).clone() },
                None => Incident { related: Vec::new(), ..fresh },
            }
        };
        let all: Vec<_> = open_incidents
            .current(snapshot.clock.now)
            .into_iter()
            .map(|change| (incident(&change), change))
            .collect();
        // The snapshot has no trace of a quiet incident, and these rules cannot give a later release's cause.
        reported.retain(|left| left.quiet || matches!(left.diagnosis.cause, Cause::Newer(_)));
        let count = all.len() + reported.len();
        reported.retain(|left| subject.is_none_or(|subject| subject.is_involved(&left.diagnosis)));
        let is_asked = |(_, change): &(Incident, Change)| {
            subject.is_none_or(|subject| subject.is_involved_in(&change.finding))
        };
        let found = all.into_iter().filter(is_asked).map(|(incident, _)| incident);
        let incidents: Vec<_> = found.chain(reported.into_iter().cloned()).collect();
        let mut waiting_pods = self.report.waiting_pods.clone();
        waiting_pods.retain(|waiting| subject.is_none_or(|subject| subject.is_pod(&waiting.pod)));
        Report {
            source: Source::Bundle,
            // A snapshot has only what is in trouble.
            subject_known: subject.is_none() || !incidents.is_empty() || !waiting_pods.is_empty(),
            volume_mounted: None,
            other_incidents: count - incidents.len(),
            incidents,
            waiting_pods,
            ..self.report.clone()
        }
    }
}
