//! An incident on one screen: verdict, culprit, chain, who is affected, evidence and what to do.

use super::{list, time_of_day};
use crate::{ClosedReason, Culprit, Holder, HumanDuration, Incident, Remedy, State, Text, Victim, plural};
use std::time::Duration;

const SHOWN_VICTIMS: usize = 3;
const SHOWN_FRAMES: usize = 4;
const SHOWN_EVIDENCE: usize = 7;

pub fn age(incident: &Incident) -> String {
    format!(
        "{}{}",
        if incident.age_is_lower_bound { "at least " } else { "" },
        HumanDuration(Duration::from_millis(incident.age_ms))
    )
}

/// For a close, and for an update that only changes who is affected.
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
    format!("{time} incident {} ({}) {news}", incident.id, diagnosis.cause)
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
        culprit.server.as_ref().map(|server| format!("server {server}")),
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

pub fn incident(incident: &Incident) -> String {
    let diagnosis = &incident.diagnosis;
    let severity = diagnosis.severity.to_string().to_uppercase();
    let update = if incident.state == State::Update { ", updated" } else { "" };
    let progress = if diagnosis.progressing { ", progressing" } else { "" };
    let again = match incident.recurrences {
        0 => String::new(),
        count => format!(", back {}", plural(count, "time")),
    };
    let head = format!(
        "{} {severity} {}, for {}{progress}{again} (incident {}{update})",
        time_of_day(&incident.time),
        diagnosis.cause,
        age(incident),
        incident.id
    );
    let mut lines = vec![head, format!("  {}", diagnosis.summary)];
    let mut section = |title: &str, rows: Vec<String>| {
        let titles = [title].into_iter().chain(std::iter::repeat(""));
        lines.extend(
            rows.iter()
                .filter(|row| !row.is_empty())
                .zip(titles)
                .map(|(row, title)| format!("  {title:<9}{row}")),
        );
    };
    section("culprit", vec![diagnosis.culprit.as_ref().map_or("not known".to_owned(), culprit)]);
    section(
        "chain",
        diagnosis
            .chain
            .iter()
            .enumerate()
            .map(|(index, link)| {
                format!("{}{}", if index > 0 && link.kind != "timeline" { "-> " } else { "" }, link.text)
            })
            .collect(),
    );
    section("related", vec![list(incident.related.iter().map(|id| format!("incident {id}")), 3)]);
    section("pods", vec![list(&diagnosis.pods, 6)]);
    section("volumes", vec![list(&diagnosis.volumes, 4)]);
    let blocked = if diagnosis.blocked.is_empty() {
        String::new()
    } else {
        format!("; blocked: {}", list(&diagnosis.blocked, 3))
    };
    let count = (diagnosis.victim_count > 0)
        .then(|| format!("{}{blocked}", plural(diagnosis.victim_count, "thread")));
    section(
        "victims",
        count.into_iter().chain(diagnosis.victims.iter().take(SHOWN_VICTIMS).map(victim)).collect(),
    );
    let others = diagnosis.holders.iter().filter(|holder| {
        diagnosis.holders.len() > 1
            || diagnosis.culprit.as_ref().is_none_or(|culprit| culprit.pid != holder.pid)
    });
    let more = (diagnosis.holders.len() > SHOWN_VICTIMS)
        .then(|| format!("and {} more", diagnosis.holders.len() - SHOWN_VICTIMS));
    section("holders", others.take(SHOWN_VICTIMS).map(holder).chain(more).collect());
    section(
        "evidence",
        diagnosis.evidence.iter().take(SHOWN_EVIDENCE).map(|note| note.text.clone()).collect(),
    );
    section("to do", diagnosis.remedy.iter().flat_map(remedy).collect());
    lines.into_iter().map(|line| Text::from(line).to_string()).collect::<Vec<_>>().join("\n")
}
