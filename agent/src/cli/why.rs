//! `why`: asks the running agent, or looks by itself.

use super::{options::Options, print, source};
use crate::{
    bundle::Bundle,
    export::json,
    journal::Stream,
    model::{Past, Question, Report, Severity, Subject, Way},
    view,
};
use anyhow::{Context, Result, bail};
use std::{
    ffi::OsString, fs::OpenOptions, io::Write, os::unix::fs::OpenOptionsExt, path::PathBuf,
    process::ExitCode, time::Duration,
};

/// As far back as `history` looks by default.
const RECENT: Duration = Duration::from_secs(24 * 3600);
const MAX_PAST: usize = 8;

#[derive(clap::Args)]
pub struct Arguments {
    /// A path, a PID, a pod UID, pod/[NS/]NAME, pvc/[NS/]NAME or pv/NAME [default: the node]
    subject: Option<OsString>,
    /// Also write the facts that the diagnosis rests on, as JSON
    #[arg(long, value_name = "FILE")]
    save_snapshot: Option<PathBuf>,
    /// Diagnose this bundle instead of the node. It needs no privileges
    #[arg(long, value_name = "BUNDLE")]
    from: Option<PathBuf>,
}

pub fn run(options: &Options, arguments: &Arguments) -> Result<ExitCode> {
    let subject = source::subject(arguments.subject.as_ref())?;
    let question =
        Question { with_snapshot: arguments.save_snapshot.is_some(), ..source::with_waiting_pods(subject) };
    let bundle = arguments.from.as_deref().map(source::open_bundle).transpose()?;
    let (mut report, snapshot) = match &bundle {
        Some(bundle) => (bundle.diagnose(question.subject.as_ref()), Some(bundle.snapshot.clone())),
        None => source::answer(options, &question).map(|answer| (answer.report, answer.snapshot))?,
    };
    // While something is stuck, the disk under the journal may be too.
    if report.incidents.is_empty() {
        add_past(options, bundle.as_ref(), question.subject.as_ref(), &mut report);
    }
    if let Some(path) = &arguments.save_snapshot {
        let file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path);
        file.and_then(|mut file| writeln!(file, "{}", json::line(&snapshot)))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    if let Some(subject) = question.subject.as_ref().filter(|_| !report.subject_known) {
        // That a volume is not here is an answer to whoever asks where it is.
        if options.is_json && report.volume_mounted == Some(false) {
            print(&json::line(&report))?;
        }
        let hint = match subject {
            _ if bundle.is_some() => "a bundle has only what was in trouble, so ask without a subject",
            _ if report.volume_mounted == Some(false) => "it is neither mounted nor awaited there",
            Subject::Claim { .. } => {
                "no pod there has it, or the API server is not in use: then ask for its volume as pv/NAME"
            }
            Subject::Pod { .. } => {
                "without the API server a pod has a name only once its volumes are up, so ask for its UID"
            }
            _ => "ask without a subject to see the whole node",
        };
        bail!("{} knows no {subject}: {hint}", report.node);
    }
    print(&if options.is_json {
        json::line(&report)
    } else {
        view::report(&report, question.subject.as_ref())
    })?;
    let is_blind = report.status.probes.sweep == Way::Off && report.status.probes.calls == Way::Off;
    let is_grave = report.incidents.iter().any(|incident| incident.diagnosis.severity > Severity::Info);
    Ok(match is_grave || !report.waiting_pods.is_empty() {
        true => ExitCode::FAILURE,
        false if is_blind || report.waiting_pods_unknown.is_some() => ExitCode::from(super::FAILED),
        false => ExitCode::SUCCESS,
    })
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
