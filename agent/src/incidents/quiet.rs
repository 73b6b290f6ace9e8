//! Rewords a quiet incident, whose fault is not visible but is not known to be over.

use crate::model::{Aftermath, Diagnosis, Finding, Note, NoteKind, Remedy, plural};

/// Returns the evidence that says how the stuck work ended.
pub fn note(diagnosis: &Diagnosis) -> Option<&Note> {
    diagnosis.evidence.iter().find(|note| NoteKind::Outcome.marks(note))
}

/// Removes the risky remedies, which are not justified while nothing waits.
pub fn keep_harmless(diagnosis: &mut Diagnosis, exited: &[u32]) {
    diagnosis
        .remedy
        .retain(|remedy| remedy.is_harmless() && remedy.pid.is_none_or(|pid| !exited.contains(&pid)));
}

pub fn reword(mut finding: Finding, aftermath: &Aftermath, recurrences: u32) -> Finding {
    let state = match &aftermath.failure {
        _ if aftermath.has_recovered() => {
            format!("It works at the moment, but the fault has come back {}", plural(recurrences, "time"))
        }
        _ if aftermath.is_awaited => "The pod still waits, and a new attempt has started".to_owned(),
        Some((_, how)) => format!("Nothing has shown that the volume works since {how}"),
        None => "Nobody waits now, but nothing has shown that the volume works".to_owned(),
    };
    let diagnosis = &mut finding.diagnosis;
    diagnosis.summary = format!("{state}. Before that: {}", diagnosis.summary);
    diagnosis.evidence.insert(0, NoteKind::Outcome.note(state));
    (diagnosis.victim_count, diagnosis.progressing) = (0, false);
    diagnosis.victims.clear();
    diagnosis.blocked.clear();
    keep_harmless(diagnosis, &aftermath.exited);
    let test = aftermath.mount_point.as_ref().filter(|_| !aftermath.has_recovered()).map(|point| {
        let advice = "Test the volume, then retry the work that was stuck. The incident closes when the agent sees it succeed.";
        Remedy::new(format!("timeout 10 stat --file-system {}", point.quoted()), &aftermath.node, advice)
    });
    diagnosis.remedy.extend(test);
    finding.calls.clear();
    finding.helpers.clear();
    finding.csi_calls.clear();
    finding
}
