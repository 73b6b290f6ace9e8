//! `why` asks the running agent, or scans the node itself.

use super::{options::Options, print, source};
use crate::{
    bundle::Bundle,
    export::json,
    journal::Stream,
    model::{AttachMethod, Past, Question, Report, Severity, Subject},
    view,
};
use anyhow::{Context, Result, bail};
use std::{
    ffi::OsString, fs::OpenOptions, io::Write, os::unix::fs::OpenOptionsExt, path::PathBuf,
    process::ExitCode, time::Duration,
};

/// This matches the default period of `history`.
const RECENT: Duration = Duration::from_secs(24 * 3600);
const MAX_PAST: usize = 8;
const MAX_MERGES: usize = 8;

#[derive(clap::Args)]
pub struct Arguments {
    /// A path, a PID, an incident's ID, a pod UID, NS/POD, pod/[NS/]NAME, pvc/[NS/]NAME or pv/NAME [default: the node]
    subject: Option<OsString>,
    /// Also save the facts behind the diagnosis, as JSON
    #[arg(long, value_name = "FILE")]
    save_snapshot: Option<PathBuf>,
    /// Diagnose this bundle instead of the node. It needs no privileges
    #[arg(long, value_name = "BUNDLE")]
    from: Option<PathBuf>,
}

pub fn run(options: &Options, arguments: &Arguments) -> Result<ExitCode> {
    let subject = source::subject(arguments.subject.as_ref())?;
    let id = subject.as_ref().and_then(Subject::incident_id);
    // Older agents do not understand an ID, so this asks about the whole node and picks the incident.
    let question =
        if id.is_some() { Question::default() } else { source::with_waiting_pods(subject.clone()) };
    let question = Question { with_snapshot: arguments.save_snapshot.is_some(), ..question };
    let bundle = arguments.from.as_deref().map(source::open_bundle).transpose()?;
    let (mut report, snapshot) = match &bundle {
        Some(bundle) => (bundle.diagnose(question.subject.as_ref()), Some(bundle.snapshot.clone())),
        None => source::answer(options, &question).map(|answer| (answer.report, answer.snapshot))?,
    };
    // The journal is read only when needed, because its disk may be stuck too.
    match id {
        Some(id) => pick_incident(options, bundle.as_ref(), id, &mut report)?,
        None if report.incidents.is_empty() => {
            add_past(options, bundle.as_ref(), subject.as_ref(), &mut report)
        }
        None => {}
    }
    if let Some(path) = &arguments.save_snapshot {
        let file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path);
        file.and_then(|mut file| writeln!(file, "{}", json::line(&snapshot)))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    if let Some(subject) = subject.as_ref().filter(|_| !report.subject_known) {
        // A script that asks where a volume is mounted still needs the answer "not here".
        if options.is_json && report.volume_mounted == Some(false) {
            print(&json::line(&report))?;
        }
        let is_short = |raw: &OsString| raw.to_str().and_then(Subject::as_printed).is_some();
        let hint = match subject {
            Subject::Incident(_) => "it is neither open nor in the journal, so it may be another node's",
            Subject::Pod { .. } if bundle.is_none() && arguments.subject.as_ref().is_some_and(is_short) => {
                "that was read as NAMESPACE/POD. A path starts with / or ./, and a pod that has not started may be \
                 known only by its UID"
            }
            _ if bundle.is_some() => "a bundle holds only what had a problem, so leave out the subject",
            _ if report.volume_mounted == Some(false) => {
                "it is not mounted there, and no pod there waits for it"
            }
            Subject::Claim { .. } => {
                "no pod there uses it, or the API server is not in use. Try its volume, as pv/NAME"
            }
            Subject::Pod { .. } => {
                "without the API server, a pod's name is known only after its volumes are mounted. Try its UID"
            }
            _ => "leave out the subject to see the whole node",
        };
        bail!("{} knows no {subject}: {hint}", report.node);
    }
    print(&if options.is_json { json::line(&report) } else { view::report(&report, subject.as_ref()) })?;
    let is_blind =
        report.status.probes.sweep == AttachMethod::Off && report.status.probes.calls == AttachMethod::Off;
    let is_grave = report.incidents.iter().any(|incident| incident.diagnosis.severity > Severity::Info);
    Ok(match is_grave || !report.waiting_pods.is_empty() {
        true => ExitCode::FAILURE,
        false if is_blind || report.waiting_pods_unknown.is_some() || report.has_unseen_end() => {
            ExitCode::from(super::FAILED)
        }
        false => ExitCode::SUCCESS,
    })
}

/// Narrows the node's report to one incident, and follows it if it was merged into another.
fn pick_incident(options: &Options, bundle: Option<&Bundle>, id: &str, report: &mut Report) -> Result<()> {
    let mut id = id.to_owned();
    while report.incidents.iter().all(|open| open.id != id) && report.recorded_incidents.len() < MAX_MERGES {
        let subject = Subject::Incident(id.clone());
        let timeline = source::timeline(options, bundle, &[Stream::Incidents], Some(&subject), RECENT);
        let Some(record) = timeline.with_context(|| format!("{subject} is not open"))?.incidents.pop() else {
            break;
        };
        let heir = record.merged_into.clone();
        report.recorded_incidents.push(record);
        let Some(heir) = heir else { break };
        id = heir;
    }
    report.keep_incident(&id);
    (report.waiting_pods, report.waiting_pods_unknown) = (Vec::new(), None);
    report.subject_known = !(report.incidents.is_empty() && report.recorded_incidents.is_empty());
    Ok(())
}

fn add_past(options: &Options, bundle: Option<&Bundle>, subject: Option<&Subject>, report: &mut Report) {
    let timeline = source::timeline(options, bundle, &[Stream::Incidents], subject, RECENT);
    let mut past = timeline.inspect_err(|error| log::debug!("{error:#}")).unwrap_or_default().incidents;
    past.sort_by(|one, other| other.time.cmp(&one.time));
    let past = past.into_iter().take(MAX_PAST);
    report.past_incidents = past
        .map(|each| Past { id: each.id, cause: each.diagnosis.cause, since: each.since, until: each.time })
        .collect();
    report.subject_known |= !report.past_incidents.is_empty();
}
