//! Shows an incident on one screen: what is wrong, who is affected and what to do, and then the details.

use super::{
    blame::{heading, is_healthy},
    list, time_of_day,
};
use crate::{
    ClosedReason, Culprit, Diagnosis, Holder, HumanDuration, Incident, Note, NoteKind, Remedy, Severity,
    State, Text, Victim, plural,
};
use std::time::Duration;

const SHOWN_VICTIMS: usize = 3;
const SHOWN_FRAMES: usize = 4;
const SHOWN_EVIDENCE: usize = 8;

pub fn age(incident: &Incident) -> String {
    format!(
        "{}{}",
        if incident.age_is_lower_bound { "at least " } else { "" },
        HumanDuration(Duration::from_millis(incident.age_ms))
    )
}

/// Words a close, or an update that only changes who is affected.
pub fn incident_line(incident: &Incident) -> String {
    let (diagnosis, time) = (&incident.diagnosis, time_of_day(&incident.time));
    let news = match (incident.closed_reason, &incident.merged_into) {
        (_, Some(other)) => format!("closed after {}: merged into {other}", age(incident)),
        (Some(ClosedReason::Abandoned), None) => format!(
            "closed after {}: abandoned. Nobody waits any more, and nothing has shown that the volume works",
            age(incident)
        ),
        (Some(reason), None) => format!("closed after {}: {reason}", age(incident)),
        (None, None) => format!(
            "now affects {} and {}",
            plural(diagnosis.victim_count, "thread"),
            plural(diagnosis.pods.len(), "pod")
        ),
    };
    format!("{time} incident {} ({}) {news}", incident.id, heading(diagnosis))
}

pub fn culprit(culprit: &Culprit) -> String {
    let parts = [
        culprit.pid.map(|pid| {
            culprit.comm.as_ref().map_or(format!("pid {pid}"), |comm| format!("{comm} (pid {pid})"))
        }),
        culprit.pod.as_ref().map(|pod| format!("in pod {pod}")),
        culprit.container.as_ref().map(|container| format!("(container {container})")),
        culprit
            .driver
            .as_ref()
            .map(|driver| format!("{}driver {driver}", if culprit.pid.is_some() { "of " } else { "" })),
        culprit.device.as_ref().map(|device| format!("device {device}")),
        culprit.server.as_ref().map(|server| {
            let port = culprit.port.map(|port| format!(" port {port}")).unwrap_or_default();
            format!("{}server {server}{port}", if culprit.pid.is_some() { "as " } else { "" })
        }),
        culprit.node.as_ref().map(|node| format!("node {node}")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

pub fn holder(holder: &Holder) -> String {
    let pod = holder.pod.as_ref().map(|pod| format!(" in pod {pod}")).unwrap_or_default();
    let process = holder.comm.as_ref().zip(holder.pid).map(|(comm, pid)| format!("{comm} (pid {pid}){pod} "));
    process.unwrap_or_default() + &holder.how
}

fn victim(victim: &Victim) -> String {
    let threads = if victim.threads > 1 { format!(" x{}", victim.threads) } else { String::new() };
    if victim.threads == 0 {
        return format!("{} (pid {}) is left with the dead mount", victim.comm, victim.pid);
    }
    let frames = victim.stack.frames().take(SHOWN_FRAMES).collect::<Vec<_>>().join(" < ");
    format!(
        "{} (pid {}){threads} in {}: {frames}",
        victim.comm,
        victim.pid,
        victim.syscall.as_deref().unwrap_or("no syscall")
    )
}

/// Records of the first release have no advice, and then the command comes first.
fn remedy(remedy: &Remedy) -> [String; 3] {
    let indent = if remedy.advice.is_empty() { "" } else { "  " };
    let risk = format!("  where: {}. Risk: {}", remedy.place, remedy.risk);
    [remedy.advice.clone(), format!("{indent}{}", remedy.command), risk]
}

fn head(incident: &Incident) -> String {
    let severity = incident.diagnosis.severity.to_string().to_uppercase();
    let update = if incident.state == State::Update { ", updated" } else { "" };
    let again = match incident.recurrences {
        0 => String::new(),
        count => format!(", back {}", plural(count, "time")),
    };
    let (time, heading) = (time_of_day(&incident.time), heading(&incident.diagnosis));
    format!("{time} {severity} {heading}, for {}{again} (incident {}{update})", age(incident), incident.id)
}

/// Nobody is to blame for work that is getting done, or for a wait that is still normal and has no known culprit.
fn blame(diagnosis: &Diagnosis) -> (&'static str, Vec<String>) {
    let named = diagnosis.culprit.as_ref().map(culprit);
    let unknown = (diagnosis.severity > Severity::Info).then(|| "not known".to_owned());
    (if is_healthy(diagnosis) { "working" } else { "culprit" }, Vec::from_iter(named.or(unknown)))
}

fn blocked(diagnosis: &Diagnosis) -> Vec<String> {
    let roles = match list(&diagnosis.blocked, 3) {
        roles if roles.is_empty() => roles,
        roles => format!(", including threads of: {roles}"),
    };
    Vec::from_iter((diagnosis.victim_count > 0).then(|| plural(diagnosis.victim_count, "thread") + &roles))
}

fn chain(diagnosis: &Diagnosis) -> Vec<String> {
    let link = |(index, link): (usize, &Note)| {
        format!("{}{}", if index > 0 && !NoteKind::Timeline.marks(link) { "-> " } else { "" }, link.text)
    };
    diagnosis.chain.iter().enumerate().map(link).collect()
}

fn holders(diagnosis: &Diagnosis) -> Vec<String> {
    let all = &diagnosis.holders;
    let is_news = |each: &&Holder| {
        all.len() > 1 || diagnosis.culprit.as_ref().is_none_or(|culprit| culprit.pid != each.pid)
    };
    let more = (all.len() > SHOWN_VICTIMS).then(|| format!("and {} more", all.len() - SHOWN_VICTIMS));
    all.iter().filter(is_news).take(SHOWN_VICTIMS).map(holder).chain(more).collect()
}

pub fn incident(incident: &Incident) -> String {
    let diagnosis = &incident.diagnosis;
    let sections = [
        blame(diagnosis),
        ("pods", vec![list(&diagnosis.pods, 6)]),
        ("volumes", vec![list(&diagnosis.volumes, 4)]),
        ("waiting", blocked(diagnosis)),
        ("to do", diagnosis.remedy.iter().flat_map(remedy).collect()),
        ("related", vec![list(incident.related.iter().map(|id| format!("incident {id}")), 3)]),
        ("chain", chain(diagnosis)),
        ("victims", diagnosis.victims.iter().take(SHOWN_VICTIMS).map(victim).collect()),
        ("holders", holders(diagnosis)),
        ("evidence", diagnosis.evidence.iter().take(SHOWN_EVIDENCE).map(|note| note.text.clone()).collect()),
        // The runbook is ordered by cause, and this incident's heading does not give it.
        ("runbook", Vec::from_iter(is_healthy(diagnosis).then(|| diagnosis.cause.to_string()))),
    ];
    let mut lines = vec![head(incident), format!("  {}", diagnosis.summary)];
    for (title, rows) in sections {
        let titles = [title].into_iter().chain(std::iter::repeat(""));
        lines.extend(
            rows.iter()
                .filter(|row| !row.is_empty())
                .zip(titles)
                .map(|(row, title)| format!("  {title:<9}{row}")),
        );
    }
    lines.into_iter().map(|line| Text::from(line).to_string()).collect::<Vec<_>>().join("\n")
}
