//! Renders an incident's summary: severity, duration, culprit, who is affected, and the first step.

use super::{
    case::{Case, Standing},
    words,
};
use crate::{
    model::{ClosedReason, Diagnosis, Remedy, Role, Severity, plural, view},
    view::blame,
};
use maud::{Markup, html};

const SHOWN_PODS: usize = 3;

pub fn verdict(case: &Case) -> Markup {
    let diagnosis = &case.incident.diagnosis;
    let culprit = diagnosis.culprit.as_ref().map(view::culprit).filter(|name| !name.is_empty());
    let is_alarm = case.is_open() && diagnosis.severity > Severity::Info;
    html! {
        header.verdict {
            h2 {
                span.badge { (diagnosis.severity) } " " (blame::heading(diagnosis)) " "
                span.status.tinted { (case.status()) }
            }
            p.summary { (words::prose(&diagnosis.summary)) }
            p { (period(case)) }
            dl.parties {
                @if !blame::is_healthy(diagnosis) {
                    div.culprit {
                        dt { "Culprit" }
                        dd {
                            @match culprit {
                                Some(name) => strong { (name) },
                                None => "Not known.",
                            }
                        }
                    }
                }
                div.victims { dt { "Affected" } dd { (affected(diagnosis)) } }
                @if let Some(first) = diagnosis.remedy.first().filter(|_| is_alarm) {
                    div.step { dt { "First step" } dd { (remedy(first)) (further(diagnosis)) } }
                }
            }
        }
    }
}

pub fn remedy(remedy: &Remedy) -> Markup {
    html! {
        @if !remedy.advice.is_empty() { p { (remedy.advice) } }
        pre { code { (remedy.command) } }
        p { strong { "Where: " } (remedy.place) ". " strong { "Risk: " } (remedy.risk) }
    }
}

fn further(diagnosis: &Diagnosis) -> Markup {
    let count = diagnosis.remedy.len().saturating_sub(1);
    html! { @if count > 0 { p.faint { (count) " more under “What to do”." } } }
}

fn period(case: &Case) -> Markup {
    let incident = case.incident;
    let (since, until) = (words::time(&incident.since), words::time(&incident.time));
    let age = html! { strong { (view::age(incident)) } };
    html! {
        @match case.standing {
            Standing::Open => {
                "For " (age) ", since " (since) ". "
                @if incident.diagnosis.severity == Severity::Info {
                    "This is only for information: the work is making progress, or this kind of wait is normal."
                }
            }
            Standing::Recovered => { "It lasted " (age) ", from " (since) ", and recovered at " (until) "." }
            Standing::Abandoned => {
                "It began at " (since) ". By " (until) " nothing was waiting any more, "
                "and nothing had shown that the volume works."
            }
            Standing::Merged => {
                "It began at " (since) ", and after " (age) " became part of incident "
                code { (incident.merged_into.as_deref().unwrap_or("unknown")) } "."
            }
            Standing::EndNotSeen => {
                "It began at " (since) ", and had lasted " (age) " at " (until) ", when "
                @if incident.closed_reason == Some(ClosedReason::AgentStopped) { "the agent stopped." } @else { "it was last recorded." }
                " The fault may have continued."
            }
        }
    }
}

fn affected(diagnosis: &Diagnosis) -> Markup {
    let roles = diagnosis.blocked.iter().map(|role| match role {
        Role::Runtime => "the container runtime".to_owned(),
        Role::Driver => "the storage driver".to_owned(),
        Role::Kubelet | Role::Newer(_) => role.to_string(),
    });
    html! {
        @match diagnosis.pods.len() {
            0 => p { "No known pod" },
            count => p { strong { (plural(count, "pod")) } ": " (view::list(&diagnosis.pods, SHOWN_PODS)) },
        }
        @if diagnosis.victim_count > 0 {
            p {
                (plural(diagnosis.victim_count, "waiting thread"))
                @if !diagnosis.blocked.is_empty() { ", blocking " (view::list(roles, Role::ALL.len())) }
            }
        }
    }
}
