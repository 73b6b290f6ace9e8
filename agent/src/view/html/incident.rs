//! Renders one incident in full.

use super::{case::Case, chain, daemons, stacks, verdict, waterfall, words};
use crate::model::{DaemonProfile, Incident, Pod, ReportInput, Volume, journal::Entry, view};
use maud::{Markup, html};

const SHOWN_ITEMS: usize = 50;
const SHOWN_IDS: usize = 8;

pub fn incident(input: &ReportInput, profiles: &[DaemonProfile], case: &Case, number: usize) -> Markup {
    let (incident, diagnosis) = (case.incident, &case.incident.diagnosis);
    let ids = |ids: &[String]| (!ids.is_empty()).then(|| view::list(ids, SHOWN_IDS));
    html! {
        article.(case.tone()) id={ "incident-" (number) } {
            (verdict::verdict(case))
            (chain::chain(diagnosis))
            (waterfall::waterfall(input, case))
            div.columns {
                (words::listed("Pods", &diagnosis.pods, SHOWN_ITEMS, pod))
                (words::listed("Volumes", &diagnosis.volumes, SHOWN_ITEMS, volume))
            }
            (words::listed("Evidence", &diagnosis.evidence, SHOWN_ITEMS, |note| html! {
                span.kind { (note.kind.replace('-', " ")) } " " span { (words::prose(&note.text)) }
            }))
            (remedies(case))
            (words::listed("Holders", &diagnosis.holders, SHOWN_ITEMS, |each| words::prose(&view::holder(each))))
            (daemons::daemons(profiles, case))
            (earlier_diagnoses(input, incident))
            (stacks::stacks(input, case))
            dl.facts.ids {
                (words::fact("Incident", Some(&incident.id)))
                (words::fact("Related incidents", ids(&incident.related)))
                (words::fact("Traces", ids(&incident.trace_ids)))
            }
        }
    }
}

fn pod(pod: &Pod) -> Markup {
    html! {
        strong { (pod) }
        dl.facts {
            (words::fact("UID", Some(&pod.uid)))
            (words::fact("Workload", pod.workload.as_ref().map(|each| format!("{} {}", each.kind, each.name))))
        }
    }
}

fn volume(volume: &Volume) -> Markup {
    let name = volume.name.as_ref().or(volume.handle.as_ref()).or(volume.pvc.as_ref());
    html! {
        strong { @match name { Some(name) => (name), None => "unnamed" } }
        dl.facts {
            (words::fact("Claim", volume.claim()))
            (words::fact("PV", volume.pv.as_ref().filter(|pv| Some(*pv) != name)))
            (words::fact("Driver", volume.driver.as_ref().or(volume.plugin.as_ref())))
            (words::fact("Handle", volume.handle.as_ref()))
            (words::fact("Storage class", volume.storage_class.as_ref()))
        }
    }
}

fn remedies(case: &Case) -> Markup {
    let remedies = &case.incident.diagnosis.remedy;
    html! {
        @if !remedies.is_empty() {
            section.remedies {
                @if case.is_open() {
                    h3 { "What to do" }
                    p.faint { "mountwatch has not run these commands. Read each risk before you run one." }
                } @else {
                    h3 { "Advice at the time" }
                    p.caveat { "Do not run these now. Their PIDs and connection numbers may have been reused." }
                }
                ol { @for remedy in remedies.iter().take(SHOWN_ITEMS) { li { (verdict::remedy(remedy)) } } }
                (words::more(remedies.len(), SHOWN_ITEMS))
            }
        }
    }
}

/// Lists how the diagnosis changed, which helps to find out what failed first.
fn earlier_diagnoses(input: &ReportInput, incident: &Incident) -> Markup {
    let mut steps: Vec<_> = (input.timeline.entries.iter())
        .filter_map(|entry| match entry {
            Entry::Incident(step) if step.id == incident.id => Some(&**step),
            _ => None,
        })
        .chain([incident])
        .collect();
    steps.dedup_by_key(|step| (step.diagnosis.cause, step.diagnosis.severity));
    if steps.len() < 2 {
        return html! {};
    }
    words::listed("Earlier diagnoses", &steps, SHOWN_ITEMS, |step| {
        let diagnosis = &step.diagnosis;
        html! {
            (view::time_of_day(&step.time)) " " strong { (diagnosis.severity) " " (diagnosis.cause) } ": "
            (words::prose(&diagnosis.summary))
        }
    })
}
