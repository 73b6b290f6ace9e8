//! Draws an incident's trace as a waterfall.

use super::{
    axis::{self, Axis},
    case::Case,
    trace::{self, Kind, Row, Trace},
    words,
};
use crate::model::{ReportInput, plural};
use maud::{Markup, html};

pub fn waterfall(input: &ReportInput, case: &Case) -> Markup {
    let Some(Trace { rows, since, left_out }) = trace::trace(input, case) else { return html! {} };
    let start = rows.iter().map(|row| row.start).fold(since, f64::min);
    let end = rows.iter().map(|row| row.end).fold(since, f64::max);
    let axis = Axis::new(start, end, since);
    html! {
        section.waterfall {
            h3 { "Trace" }
            p.faint {
                "Time 0 is " (words::time(&case.incident.since)) ", when the incident began."
                @if rows.len() == 1 { " The journal has no mount call or helper for this incident." }
            }
            div.axis aria-hidden="true" {
                div.track {
                    @for (place, label) in &axis.ticks { span style=(format!("left:{place:.2}%")) { (label) } }
                }
            }
            ol.rows { @for each in &rows { (row(each, &axis)) } }
            @if left_out > 0 {
                p.faint {
                    "Left out: " (plural(left_out, "more row")) ". "
                    code { "mountwatch history" } " lists the work that has ended."
                }
            }
        }
    }
}

fn row(row: &Row, axis: &Axis) -> Markup {
    let class = match row.kind {
        Kind::Incident => "own",
        Kind::Stuck => "stuck",
        Kind::Failed => "failed",
        Kind::Held => "held",
        Kind::Done => "done",
        Kind::Request => "request",
    };
    let (left, right) = (axis.percent(row.start), axis.percent(row.end));
    html! {
        li.(class).repeated[row.tries > 1].nested[row.depth > 0] style={ "--depth:" (row.depth) } {
            div.label { strong { (row.name) } " " span.faint { (row.who) } }
            div.track aria-hidden="true" {
                @for (place, _) in &axis.ticks { span.tick style=(format!("left:{place:.2}%")) {} }
                span.bar style=(format!("--left:{left:.2}%;width:{:.2}%", right - left)) {}
            }
            div.outcome { strong { (row.length()) } @if !row.outcome.is_empty() { ", " (row.outcome) } }
            @if !row.detail.is_empty() { div.detail { (axis::time_of_day(row.start)) " " (row.detail) } }
        }
    }
}
