//! Renders the end of the page: the node, what was scanned, and what is missing.

use super::words;
use crate::{
    model::{Report, ReportInput, Source, journal::Entry, plural},
    view::report::data_source_gaps,
};
use maud::{Markup, html};

const SHOWN_GAPS: usize = 50;

pub fn node(input: &ReportInput) -> Markup {
    let report = input.report.as_ref();
    let probes = report.map(|report| report.status.probes).map(|methods| {
        format!(
            "calls {}, fuse {}, sweep {}, helpers {}, csi {}",
            methods.calls, methods.fuse, methods.sweep, methods.helpers, methods.csi
        )
    });
    let source = match report.map(|report| report.source) {
        Some(Source::Agent) => "The running agent",
        Some(Source::OwnLook) => "One scan of the node, without the agent",
        Some(Source::Bundle) => "A bundle",
        None => "Only the journal",
    };
    let is_whole = report.is_some_and(|report| data_source_gaps(&report.status).is_empty());
    let gaps = gaps(input);
    html! {
        section.node {
            h2 { "The node, and what was scanned" }
            dl.facts {
                (words::fact("Node", Some(words::node(input))))
                (words::fact("Kernel", Some(&input.kernel)))
                (words::fact("mountwatch", Some(&input.version)))
                (words::fact("Source", Some(source)))
                (words::fact("Scanned", report.map(scope)))
                (words::fact("Timeout", report.map(|report| words::span(report.timeout_ms as f64 / 1e3))))
                (words::fact("Data sources", probes))
                (words::fact("Degraded", is_whole.then_some("Nothing")))
            }
            (words::listed("Missing from this report", &gaps, SHOWN_GAPS, |gap| html! { (gap) }))
        }
    }
}

fn scope(report: &Report) -> String {
    let scope = report.looked_at;
    format!(
        "{}, {} ({} for volumes) and {}",
        plural(scope.threads, "thread"),
        plural(scope.mounts, "mount"),
        scope.volumes,
        plural(scope.fuse_connections, "FUSE connection")
    )
}

fn gaps(input: &ReportInput) -> Vec<String> {
    let timeline = &input.timeline;
    let lost = timeline.entries.iter().fold(0, |sum: u64, entry| match entry {
        Entry::Lost { count, .. } => sum.saturating_add(*count),
        _ => sum,
    });
    let of_journal = [
        (lost, "record", "could not be written to the journal"),
        (timeline.damaged, "damaged record", "of the journal could not be read"),
        (timeline.newer_files, "file", "of the journal can be read only by a later release"),
        (timeline.earlier, "earlier record", "of the journal did not fit the period or the report"),
    ];
    let of_journal = of_journal.into_iter().filter(|(count, ..)| *count > 0);
    (input.report.iter().flat_map(|report| data_source_gaps(&report.status)))
        .chain(of_journal.map(|(count, noun, what)| format!("{} {what}.", plural(count, noun))))
        .chain(input.snapshot.iter().flat_map(|snapshot| snapshot.gaps.iter().cloned()))
        .collect()
}
