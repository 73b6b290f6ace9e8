//! Formats the answers of `why` and `check`.

use super::{blame, incident, list, time_of_day};
use crate::model::{
    AttachMethod, HumanDuration, Incident, Report, Source, Status, Subject, Text, fuse::Traffic, plural,
    view, waiting,
};
use std::time::Duration;

/// Further incidents get one line each, so that the answer fits on a screen or two.
const IN_FULL: usize = 2;
const IN_BRIEF: usize = 12;

/// Lists each data source, its attach method, and what it sees.
fn data_sources(status: &Status) -> [(&'static str, AttachMethod, &'static str); 5] {
    let probes = status.probes;
    [
        ("calls", probes.calls, "mount calls, their failures, and recursive ownership changes"),
        ("fuse", probes.fuse, "the age, latency and replies of FUSE requests"),
        ("sweep", probes.sweep, "waiting threads and their stacks"),
        ("helpers", probes.helpers, "the start of helpers, and how helpers and daemons end"),
        ("csi", probes.csi, "kubelet's calls to CSI drivers, and the drivers' answers"),
    ]
}

fn unusual_errors(traffic: &Traffic) -> Option<String> {
    let unusual: Vec<_> = traffic.errors.iter().filter(|each| !each.is_everyday()).collect();
    (!unusual.is_empty()).then(|| {
        format!("FUSE connection {} has answered with errors: {}.", traffic.connection, list(unusual, 4))
    })
}

pub fn report(report: &Report, subject: Option<&Subject>) -> String {
    let about = subject.map_or(format!("on {}", report.node), |subject| format!("for {subject}"));
    let mut parts: Vec<_> = report.incidents.iter().take(IN_FULL).map(|each| incident(each) + "\n").collect();
    let brief = report.incidents.iter().skip(IN_FULL).take(IN_BRIEF);
    parts.extend(brief.map(|each| {
        format!(
            "{} {}: {}",
            each.diagnosis.severity.to_string().to_uppercase(),
            blame::heading(&each.diagnosis),
            each.diagnosis.summary
        )
    }));
    parts.extend(report.recorded_incidents.iter().flat_map(recorded));
    parts.extend(waiting::lines(&report.waiting_pods));
    if report.waiting_pods.len() > 1 {
        parts.push(format!("{} in all.", waiting::count(&report.waiting_pods)));
    }
    if let Some(why) = &report.waiting_pods_unknown {
        let which = if report.waiting_pods.is_empty() { "a" } else { "another" };
        parts.push(format!("Cannot tell whether {which} pod is waiting for a volume, because {why}."));
    }
    match report.incidents.len() {
        0 if report.has_unseen_end() => parts.push(
            "Cannot tell whether the fault is over, because the agent did not see it recover. Check its pod or the whole node."
                .to_owned(),
        ),
        0 if !report.recorded_incidents.is_empty() => {}
        0 if !report.waiting_pods.is_empty() || report.waiting_pods_unknown.is_some() => {
            parts.push(format!("There is no incident {about}."))
        }
        0 => parts.push(format!(
            "Nothing has been stuck for {} {about}.",
            HumanDuration(Duration::from_millis(report.timeout_ms))
        )),
        count if count > IN_FULL => {
            parts.push(format!("{count} incidents in all. To see the details of one, add its pod, path or PID to the command."))
        }
        _ => {}
    }
    parts.extend(report.fuse.iter().filter(|_| subject.is_none()).filter_map(unusual_errors).take(IN_BRIEF));
    if report.volume_mounted == Some(false) {
        parts.push("The volume is not mounted on this node.".to_owned());
    }
    if report.other_incidents > 0 {
        parts.push(format!(
            "The node has {}. To see the whole node, leave out the subject.",
            plural(report.other_incidents, "other incident")
        ));
    }
    if let Some(first) = report.recorded_incidents.first() {
        parts.push(format!("`mountwatch history {}` shows what happened.", first.id));
    }
    if let Some(past) = report.past_incidents.first() {
        let more = if report.past_incidents.len() > 1 { ", and others before it" } else { "" };
        let until = date_and_time(&past.until);
        parts.push(format!(
            "There was {} until {until}{more}: `mountwatch history` shows what happened.",
            past.cause
        ));
    }
    let (scope, who) = match report.source {
        Source::Agent => (report.looked_at, "The running agent"),
        Source::OwnLook => (report.looked_at, "No agent was used. This command"),
        Source::Bundle => (report.looked_at, "When the bundle was made, mountwatch"),
    };
    parts.push(format!(
        "{who} scanned {}, {} ({} for volumes) and {}.",
        plural(scope.threads, "thread"),
        plural(scope.mounts, "mount"),
        scope.volumes,
        plural(scope.fuse_connections, "FUSE connection")
    ));
    parts.extend(data_source_gaps(&report.status));
    // A bundle's strings are untrusted.
    let lines = parts.iter().enumerate().map(|(index, part)| {
        if index < report.incidents.len().min(IN_FULL) {
            part.clone()
        } else {
            Text::from(part.as_str()).to_string()
        }
    });
    lines.collect::<Vec<_>>().join("\n")
}

fn date_and_time(time: &str) -> String {
    format!("{} {} UTC", time.get(..10).unwrap_or_default(), time_of_day(time))
}

/// Formats an incident that is not open. Its remedies are left out, because they could now do harm.
fn recorded(incident: &Incident) -> Vec<String> {
    let (diagnosis, time, age) = (&incident.diagnosis, date_and_time(&incident.time), view::age(incident));
    let end = match (&incident.merged_into, incident.closed_reason) {
        (Some(other), _) => format!("became part of incident {other} at {time}, after {age}"),
        (None, Some(reason)) => format!("closed at {time}, after {age}: {reason}"),
        (None, None) => format!("was last recorded at {time}, after {age}"),
    };
    let head = format!("Incident {} ({}) {end}.", incident.id, blame::heading(diagnosis));
    let culprit = blame::culprit(diagnosis).map(|found| format!("  Culprit: {}", view::culprit(found)));
    let pods = (!diagnosis.pods.is_empty()).then(|| format!("  Pods: {}", list(&diagnosis.pods, 4)));
    [head, format!("  At the time: {}", diagnosis.summary)].into_iter().chain(culprit).chain(pods).collect()
}

/// Returns a sentence for each data source that is off or degraded.
pub fn data_source_gaps(status: &Status) -> Vec<String> {
    let is_explained = |name: &str| status.degraded.iter().any(|each| each.sense == name);
    let off = data_sources(status)
        .into_iter()
        .filter(|(name, method, _)| *method == AttachMethod::Off && !is_explained(name));
    off.map(|(name, _, sees)| format!("Data source {name} is off, so these were not seen: {sees}."))
        .chain(
            status
                .degraded
                .iter()
                .map(|each| format!("Data source {} is degraded: {}", each.sense, each.reason)),
        )
        .collect()
}

pub fn check(kernel: &str, status: &Status) -> String {
    let mut lines = vec![format!("kernel   {kernel}")];
    lines.extend(
        data_sources(status).map(|(name, method, sees)| format!("{name:<9}{:<12}{sees}", method.to_string())),
    );
    if status.probes.calls == AttachMethod::Tracepoint {
        lines.push("Syscall tracepoints add about 100 ns to every syscall on the node. The agent uses fentry instead on kernels that support it.".to_owned());
    }
    if status.probes.fuse == AttachMethod::Waiting {
        lines.push("The fuse module is not loaded. The agent attaches to it as soon as it loads.".to_owned());
    }
    lines.extend(status.degraded.iter().map(|each| format!("degraded {}: {}", each.sense, each.reason)));
    if status.degraded.is_empty() {
        lines.push("Nothing is degraded.".to_owned());
    }
    lines.join("\n")
}
