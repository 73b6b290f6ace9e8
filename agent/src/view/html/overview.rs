//! Renders the top of the page: whether anything is stuck now, any caveats, and the index of incidents.

use super::{
    case::{Case, IN_FULL, Standing},
    words,
};
use crate::{
    model::{AttachMethod, Report, ReportInput, plural, view, waiting},
    view::{blame, report::data_source_gaps},
};
use maud::{Markup, html};

const IN_INDEX: usize = 200;
const SHOWN_PODS: usize = 2;

pub fn overview(input: &ReportInput, cases: &[Case]) -> Markup {
    let open = cases.iter().filter(|case| case.is_open()).count();
    let mut degraded = input.report.iter().flat_map(|report| &report.status.degraded);
    let past = match cases.len() - open {
        0 if degraded.any(|each| each.sense == "journal") => "Earlier incidents are not known.".to_owned(),
        0 => "The journal has no earlier incident in this period.".to_owned(),
        1 => "The journal has 1 earlier incident.".to_owned(),
        count => format!("The journal has {count} earlier incidents."),
    };
    let has_loose_end = cases.iter().any(|case| case.standing == Standing::EndNotSeen);
    let caveats = caveats(input);
    html! {
        @match &input.report {
            Some(report) if !report.waiting_pods.is_empty() => section.banner.warning {
                h2 { (waiting::count(&report.waiting_pods)) }
                @for line in waiting::lines(&report.waiting_pods) { p { (line) } }
            },
            Some(_) if open > 0 => {}
            Some(Report { waiting_pods_unknown: Some(why), .. }) => (banner(
                "warning",
                "No incident is open, but a pod may be waiting for a volume",
                &format!("mountwatch cannot tell, because {why}. {past}"),
            )),
            Some(report) if !report.subject_known => (banner(
                "warning",
                "The node does not know this name now",
                &format!("The name may be wrong, or the object may be deleted or on another node. {past}"),
            )),
            Some(report) if is_blind_to_calls(report) && has_loose_end => (banner(
                "warning",
                "No thread is blocked, but an earlier incident may not be over",
                &past,
            )),
            Some(report) => (all_clear(input, report, &past)),
            None => (banner(
                "warning",
                "The node's present state is not known",
                &format!("Only the journal could be read. {past}"),
            )),
        }
        @if !caveats.is_empty() { p.caveat { (caveats.join(" ")) } }
        @if cases.len() > 1 { (index(cases, open)) }
    }
}

/// A scan without the agent never sees calls.
fn is_blind_to_calls(report: &Report) -> bool {
    report.status.probes.calls == AttachMethod::Off
}

fn all_clear(input: &ReportInput, report: &Report, past: &str) -> Markup {
    let about = input.subject.as_ref().map(|subject| format!(" for {subject}")).unwrap_or_default();
    let detail = format!("No wait or wrong mount has lasted longer than its timeout. {past}");
    match report.other_incidents {
        0 => banner("good", &format!("Nothing is stuck now{about}"), &detail),
        _ if input.timeline.incidents.is_empty() => {
            banner("info", &format!("Nothing is stuck now{about}"), &detail)
        }
        // The user may have picked a past incident while another is open.
        _ => banner("info", "No incident in this report is open", past),
    }
}

fn banner(tone: &str, title: &str, detail: &str) -> Markup {
    html! { section.banner.(tone) { h2 { (title) } p { (detail) } } }
}

fn caveats(input: &ReportInput) -> Vec<String> {
    let mut caveats = Vec::new();
    if let Some(report) = &input.report {
        if report.other_incidents > 0 {
            let others = plural(report.other_incidents, "other open incident");
            caveats.push(format!("The node has {others}, which this report leaves out."));
        }
        if is_blind_to_calls(report) {
            caveats.push(
                "Mount calls were not traced, so this report misses calls that are failing now.".to_owned(),
            );
        }
        if !data_source_gaps(&report.status).is_empty() {
            caveats.push("Some data is missing. The end of this report lists it.".to_owned());
        }
    }
    if input.timeline.damaged > 0 || input.timeline.newer_files > 0 {
        caveats.push("Part of the journal could not be read.".to_owned());
    }
    caveats
}

/// The index lists only the incidents shown in full, so that the first diagnosis stays near the top.
fn index(cases: &[Case], open: usize) -> Markup {
    let counts = [(open, "open incident"), (cases.len() - open, "earlier incident")];
    let counts = counts.into_iter().filter(|(count, _)| *count > 0).map(|(count, noun)| plural(count, noun));
    html! {
        nav.index aria-label="Incidents" {
            h2 { (view::list(counts, 2)) }
            ul.rows { @for (number, case) in (1..).zip(cases.iter().take(IN_FULL)) { (line(case, Some(number))) } }
            @if cases.len() > IN_FULL { p { a href="#others" { (cases.len() - IN_FULL) " more, in brief" } } }
        }
    }
}

pub fn others(cases: &[Case]) -> Markup {
    let others = cases.get(IN_FULL..).unwrap_or_default();
    html! {
        @if !others.is_empty() {
            section.index #others {
                h2 { (plural(others.len(), "more incident")) }
                p.faint { "To see the details of one, run " code { "mountwatch report --incident ID" } "." }
                ul.rows { @for case in others.iter().take(IN_INDEX) { (line(case, None)) } }
                (words::more(others.len(), IN_INDEX))
            }
        }
    }
}

fn line(case: &Case, number: Option<usize>) -> Markup {
    let (incident, diagnosis) = (case.incident, &case.incident.diagnosis);
    html! {
        li.(case.tone()) {
            span { strong.tinted { (case.status()) } ", " (diagnosis.severity) }
            @match number {
                Some(number) => a href={ "#incident-" (number) } { (blame::heading(diagnosis)) },
                None => strong { (blame::heading(diagnosis)) },
            }
            span { (view::list(&diagnosis.pods, SHOWN_PODS)) }
            span.faint { (words::time(&incident.since)) ", for " (view::age(incident)) }
            @if number.is_none() { p { (words::prose(&diagnosis.summary)) " " span.faint { "ID " (incident.id) } } }
        }
    }
}
