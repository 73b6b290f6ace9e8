//! Draws the wait chain as boxes and arrows, or a race as a timeline.

use super::words;
use crate::{
    model::{Cause, Diagnosis, Note, NoteKind, view},
    view::blame,
};
use maud::{Markup, html};

const SHOWN_LINKS: usize = 32;
const SHOWN_PODS: usize = 3;

pub fn chain(diagnosis: &Diagnosis) -> Markup {
    let notes = &diagnosis.chain;
    let shown = &notes[..notes.len().min(SHOWN_LINKS)];
    html! {
        @if !notes.is_empty() {
            section.chain {
                @if notes.iter().all(|note| NoteKind::Timeline.marks(note)) { (race(shown)) } @else { (links(diagnosis, shown)) }
                (words::more(notes.len(), SHOWN_LINKS))
            }
        }
    }
}

fn links(diagnosis: &Diagnosis, shown: &[Note]) -> Markup {
    // Where nothing waits, as in a retry loop, the chain starts at the pods that are affected.
    let has_waiter =
        shown.iter().any(|note| matches!(NoteKind::of(note), Some(NoteKind::Thread | NoteKind::Pod)));
    let has_cause = diagnosis.cause != Cause::Unknown && !blame::is_healthy(diagnosis);
    let starts_at_pods = !has_waiter && !diagnosis.pods.is_empty();
    html! {
        h3 { "Wait chain" }
        ol.links {
            @if starts_at_pods {
                li { div.link { span.kind { "pod" } " " span { (view::list(&diagnosis.pods, SHOWN_PODS)) } } }
            }
            @for (index, note) in shown.iter().enumerate() {
                @let is_cause = index + 1 == diagnosis.chain.len() && has_cause;
                li {
                    @if index > 0 {
                        div.arrow { (relation(note)) }
                    } @else if starts_at_pods {
                        div.arrow { "affected by" }
                    }
                    div.link.cause[is_cause] {
                        span.kind { (note.kind.replace('-', " ")) } " " span { (words::prose(&note.text)) }
                        @if is_cause { " " span.badge { "cause" } }
                    }
                }
            }
        }
    }
}

/// Returns the label of the arrow that leads to this link.
fn relation(note: &Note) -> &'static str {
    match NoteKind::of(note) {
        Some(NoteKind::Caller | NoteKind::Failure | NoteKind::NetworkNamespace | NoteKind::MountTable) => {
            "because"
        }
        Some(NoteKind::FuseDaemon) => "depends on",
        _ => "waits for",
    }
}

fn race(events: &[Note]) -> Markup {
    html! {
        h3 { "Timeline of the race" }
        ol.events {
            @for event in events { li { (event.text) } }
        }
    }
}
