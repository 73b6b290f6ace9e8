//! Renders the kernel stacks of an incident's culprit and victims.

use super::{case::Case, words};
use crate::{
    model::{ReportInput, Stack, Victim, plural},
    view::blame,
};
use maud::{Markup, html};

const SHOWN_STACKS: usize = 8;
const SHOWN_FRAMES: usize = 40;

pub fn stacks(input: &ReportInput, case: &Case) -> Markup {
    let diagnosis = &case.incident.diagnosis;
    let culprit = case.snapshot(input).and_then(|snapshot| {
        let pid = blame::culprit(diagnosis)?.pid?;
        let process = snapshot.processes.get(&pid)?;
        Some((pid, &process.comm, &process.detail.as_ref()?.stacks))
    });
    let victims = || diagnosis.victims.iter().take(SHOWN_STACKS);
    let shown: u64 = victims().map(|victim| u64::from(victim.threads)).sum();
    html! {
        @if !diagnosis.victims.is_empty() || culprit.is_some_and(|(.., stacks)| !stacks.is_empty()) {
            section.stacks {
                h3 { "Kernel stacks" }
                p.faint {
                    "The innermost function is first."
                    @if shown < u64::from(diagnosis.victim_count) {
                        " This is a sample: " (shown) " of " (plural(diagnosis.victim_count, "waiting thread")) "."
                    }
                }
                div.columns {
                    @if let Some((pid, comm, stacks)) = culprit {
                        @for (threads, stack) in stacks.iter().take(SHOWN_STACKS) {
                            figure {
                                figcaption {
                                    span.badge { "culprit" } " " strong { (comm) } " (pid " (pid) "), "
                                    (plural(*threads, "thread"))
                                }
                                (frames(stack))
                            }
                        }
                    }
                    @for victim in victims() { figure { (caption(victim)) (frames(&victim.stack)) } }
                }
            }
        }
    }
}

fn caption(victim: &Victim) -> Markup {
    html! {
        figcaption {
            strong { (victim.comm) } " (pid " (victim.pid) "), " (plural(victim.threads, "thread"))
            @if let Some(syscall) = &victim.syscall { " in " (syscall) }
            dl.facts {
                (words::fact("Pod", victim.pod.as_ref()))
                (words::fact("Container", victim.container.as_ref()))
                (words::fact("Path", victim.path.as_ref()))
            }
        }
    }
}

fn frames(stack: &Stack) -> Markup {
    html! {
        @if stack.0.is_empty() {
            p.faint { "No stack was read." }
        } @else {
            ol.frames { @for frame in stack.frames().take(SHOWN_FRAMES) { li { (frame) } } }
            (words::more(stack.0.len(), SHOWN_FRAMES))
        }
    }
}
