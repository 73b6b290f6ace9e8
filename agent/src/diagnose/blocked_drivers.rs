//! Links a driver that does not answer to the fault that it is blocked on, which is the one to repair.

use crate::model::{Cause, Finding, Note, Role, Root, Severity, Snapshot};

const MAX_RELATED: usize = 8;

pub fn link(snapshot: &Snapshot, findings: &mut [Finding]) {
    for index in 0..findings.len() {
        let finding = &findings[index];
        let culprit = finding.diagnosis.culprit.as_ref().and_then(|culprit| culprit.pid);
        let is_running = |pid: &u32| {
            snapshot.processes.get(pid).and_then(|found| found.state).is_some_and(|state| !state.is_halted())
        };
        let Some(driver) =
            culprit.filter(|_| finding.diagnosis.cause == Cause::DriverUnresponsive).filter(is_running)
        else {
            continue;
        };
        let is_drivers = |pid: u32| {
            pid == driver || snapshot.processes.get(&pid).is_some_and(|found| found.parent == driver)
        };
        let blocks_it = |other: &&Finding| {
            let diagnosis = &other.diagnosis;
            diagnosis.severity > Severity::Info
                && diagnosis.blocked.contains(&Role::Driver)
                && diagnosis.victims.iter().any(|victim| is_drivers(victim.pid))
        };
        let faults: Vec<(Root, _)> = findings
            .iter()
            .filter(blocks_it)
            .take(MAX_RELATED)
            .map(|each| (each.root.clone(), each.diagnosis.clone()))
            .collect();
        let (Some((_, first)), finding) = (faults.first(), &mut findings[index]) else { continue };
        let diagnosis = &mut finding.diagnosis;
        diagnosis.summary += &format!(" The driver is blocked on another volume ({}).", first.cause);
        // A new driver would block in the same place.
        diagnosis.remedy.retain(|step| step.is_harmless());
        diagnosis.remedy.splice(..0, first.remedy.first().filter(|step| step.is_harmless()).cloned());
        let notes = faults
            .iter()
            .map(|(_, other)| Note::new("blocked-by", format!("{}: {}", other.cause, other.summary)));
        diagnosis.evidence.splice(..0, notes);
        finding.related = faults.into_iter().map(|(root, _)| root).collect();
    }
}
