//! Provides small pieces of text and markup that several parts of the page use.

use crate::model::{HumanDuration, ReportInput, Text, view::time_of_day};
use maud::{Markup, html};
use std::time::Duration;

pub fn node(input: &ReportInput) -> Text {
    let name = (input.report.as_ref().map(|report| &report.node))
        .or(input.snapshot.as_ref().map(|snapshot| &snapshot.node))
        .or(input.timeline.incidents.last().map(|incident| &incident.node));
    name.cloned().unwrap_or_else(|| "this node".into())
}

/// Formats an RFC 3339 time as `2026-01-31 14:03:27 UTC`.
pub fn time(time: &str) -> String {
    time.get(..10).map_or(time.to_owned(), |date| format!("{date} {} UTC", time_of_day(time)))
}

pub fn span(seconds: f64) -> HumanDuration {
    HumanDuration(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

/// Renders a sentence with its paths in small type, because kubelet's paths are very long.
pub fn prose(sentence: &str) -> Markup {
    html! {
        @for word in sentence.split_inclusive(' ') {
            @if word.starts_with('/') { code.path { (word) } } @else { (word) }
        }
    }
}

/// Says how many of `total` things are past the first `shown`, if any are.
pub fn more(total: usize, shown: usize) -> Markup {
    html! { @if total > shown { p.faint { "And " (total - shown) " more, not shown." } } }
}

/// Renders a titled list of the first `most` items, or nothing if there are none.
pub fn listed<T>(title: &str, items: &[T], most: usize, item: impl Fn(&T) -> Markup) -> Markup {
    html! {
        @if !items.is_empty() {
            section class=(title.to_lowercase().replace(' ', "-")) {
                h3 { (title) }
                ul.rows { @for each in items.iter().take(most) { li { (item(each)) } } }
                (more(items.len(), most))
            }
        }
    }
}

/// Renders a term and its value, or nothing if the value is not known.
pub fn fact(term: &str, value: Option<impl std::fmt::Display>) -> Markup {
    html! { @if let Some(value) = value { div { dt { (term) } dd { (value) } } } }
}
