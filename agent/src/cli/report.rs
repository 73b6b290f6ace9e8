//! `report`: one HTML page with the open incidents and the past ones.

use super::{history, options::Options, save, source};
use crate::{
    backend, bundle,
    host::Node,
    journal::Stream,
    model::{DaemonProfile, Question, ReportInput, Subject, Text, journal::Timeline},
    util, view,
};
use anyhow::{Result, ensure};
use std::{path::PathBuf, process::ExitCode};

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    #[command(flatten)]
    scope: history::Arguments,
    /// Only the incident with this ID
    #[arg(long, value_name = "ID")]
    incident: Option<String>,
    /// Where to write it; - is standard output [default: mountwatch-NODE-TIME.html]
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
}

pub fn run(options: &Options, arguments: &Arguments) -> Result<ExitCode> {
    let (mut input, daemons) = input(options, &arguments.scope)?;
    let node = input.report.as_ref().map_or(options.node_name.clone(), |report| report.node.clone());
    let named = input.subject.as_ref().and_then(Subject::incident_id).map(str::to_owned);
    for id in arguments.incident.iter().chain(&named) {
        input.timeline.incidents.retain(|incident| incident.id == *id);
        if let Some(report) = &mut input.report {
            report.keep_incident(id);
        }
        ensure!(
            has_incident(&input),
            "no incident has the ID {}: `mountwatch history` lists them",
            Text::from(id.as_str())
        );
    }
    if let Some(subject) = input.subject.as_ref().filter(|_| !has_incident(&input)) {
        let is_known = input.report.as_ref().is_none_or(|report| report.subject_known);
        ensure!(
            is_known || input.timeline.has_news(),
            "{node} knows no {subject}: leave out the subject to see the whole node"
        );
    }
    let path = arguments.file.clone().unwrap_or_else(|| save::default_name(&node, &input.time, "html"));
    save::save(&path, view::html(&input, &daemons).as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

fn has_incident(input: &ReportInput) -> bool {
    !input.timeline.incidents.is_empty() || input.report.iter().any(|report| !report.incidents.is_empty())
}

/// On a node, the report needs only one of the scan and the journal.
fn input(options: &Options, scope: &history::Arguments) -> Result<(ReportInput, Vec<DaemonProfile>)> {
    let subject = source::subject(scope.subject.as_ref())?;
    let bundle = scope.from.as_deref().map(source::open_bundle).transpose()?;
    let streams = [Stream::Incidents, Stream::Work];
    let timeline = source::timeline(options, bundle.as_ref(), &streams, subject.as_ref(), scope.since);
    let asked = subject.clone().filter(|subject| subject.incident_id().is_none());
    if let Some(bundle) = bundle {
        let (report, manifest) = (Some(bundle.diagnose(asked.as_ref())), bundle.manifest);
        let (time, kernel, version) = (manifest.time, manifest.kernel, manifest.version);
        let (snapshot, timeline) = (Some(bundle.snapshot), timeline?);
        return Ok((
            ReportInput { time, subject, kernel, version, report, snapshot, timeline },
            bundle.daemons,
        ));
    }
    let answer =
        source::answer(options, &Question { with_snapshot: true, ..source::with_waiting_pods(asked) });
    let daemons = answer.as_ref().map_or(Vec::new(), |answer| {
        let node = Node::new(options.node_pid.or(answer.report.node_pid), backend::catalog());
        bundle::profiles(&node, answer).0
    });
    let (report, snapshot, timeline) = match (answer, timeline) {
        (Ok(answer), Ok(timeline)) => (Some(answer.report), answer.snapshot, timeline),
        (Ok(mut answer), Err(error)) => {
            answer.report.status.degrade("journal", format!("past incidents are missing: {error:#}"));
            (Some(answer.report), answer.snapshot, Timeline::default())
        }
        (Err(error), timeline) => {
            let timeline = timeline.map_err(|_| anyhow::anyhow!("{error:#}"))?;
            log::warn!("the report has only the journal: {error:#}");
            (None, None, timeline)
        }
    };
    let (clock, version) = (util::clock(), env!("CARGO_PKG_VERSION").to_owned());
    let kernel = rustix::system::uname().release().to_bytes().into();
    let time = clock.rfc3339(clock.now);
    Ok((ReportInput { time, subject, kernel, version, report, snapshot, timeline }, daemons))
}
