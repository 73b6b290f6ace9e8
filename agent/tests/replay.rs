//! Runs the rules, without privileges, on snapshots that the live tests saved from real faults.
//!
//! A file named `CAUSE--anything.json` must give that cause, and one named `healthy--…` nothing above `info`.

use mountwatch::{
    diagnose::diagnose,
    model::{Cause, Finding, Severity, Snapshot},
};
use std::{error::Error, fs, path::Path};

type Outcome<T> = Result<T, Box<dyn Error>>;

/// The first part of each file's name, and its findings.
fn replay() -> Outcome<Vec<(String, Vec<Finding>)>> {
    let mut replayed = Vec::new();
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/snapshots"))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let snapshot: Snapshot =
            serde_json::from_slice(&fs::read(entry.path())?).map_err(|error| format!("{name}: {error}"))?;
        replayed.push((name, diagnose(&snapshot)));
    }
    Ok(replayed)
}

#[test]
fn each_snapshot_gives_the_cause_in_its_name() -> Outcome<()> {
    for (name, findings) in replay()? {
        let diagnoses: Vec<_> = findings.iter().map(|finding| &finding.diagnosis).collect();
        match name.split("--").next() {
            Some("healthy") => assert!(
                diagnoses.iter().all(|each| each.severity == Severity::Info),
                "{name}: {diagnoses:#?}"
            ),
            expected => assert!(
                diagnoses.iter().any(|each| Some(each.cause.to_string().as_str()) == expected),
                "{name}: {diagnoses:#?}"
            ),
        }
        assert!(
            diagnoses.iter().all(|each| !each.evidence.is_empty() && !each.remedy.is_empty()),
            "{name}: {diagnoses:#?}"
        );
    }
    Ok(())
}

#[test]
fn each_cause_has_a_snapshot_and_a_section_of_the_runbook() -> Outcome<()> {
    let (replayed, runbook) = (replay()?, include_str!("../../docs/causes.md"));
    for cause in Cause::ALL {
        assert!(
            replayed.iter().any(|(name, _)| name.starts_with(&format!("{cause}--"))),
            "no snapshot of {cause}"
        );
        assert!(runbook.contains(&format!("## `{cause}`\n")), "no section on {cause}");
    }
    Ok(())
}
