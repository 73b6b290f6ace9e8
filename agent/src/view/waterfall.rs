//! Draws a trace as a text waterfall.

use crate::{
    export::{Span, Trace},
    model,
};

const BAR: usize = 32;
const NAME: usize = 24;
const MAX_DEPTH: usize = 8;

pub fn waterfall(Trace(spans): &Trace) -> String {
    let Some(root) = spans.last() else { return String::new() };
    let pod = root
        .attribute("k8s.namespace.name")
        .zip(root.attribute("k8s.pod.name"))
        .map(|(namespace, name)| format!("{namespace}/{name}"));
    let pod = pod
        .as_deref()
        .or(root.attribute("k8s.pod.uid"))
        .map(|pod| format!(", pod {pod}"))
        .unwrap_or_default();
    let volume =
        root.attribute("k8s.volume.name").map(|volume| format!(", volume {volume}")).unwrap_or_default();
    let mut lines = vec![format!("trace {:032x}{pod}{volume}", root.trace_id)];
    rows(spans, root, root, 0, &mut lines);
    lines.join("\n")
}

fn rows(spans: &[Span], root: &Span, span: &Span, depth: usize, lines: &mut Vec<String>) {
    // A bind for a container comes after the end of the root.
    let end = spans.iter().map(|each| each.end).max().unwrap_or(root.end);
    let whole = (end - root.start).as_secs_f64().max(f64::MIN_POSITIVE);
    let column =
        |moment: model::Moment| ((moment - root.start).as_secs_f64() / whole * BAR as f64).round() as usize;
    let start = column(span.start).min(BAR - 1);
    let cause = span.attribute("mountwatch.cause");
    let bar = " ".repeat(start)
        + &if cause.is_some() { "░" } else { "█" }.repeat(column(span.end).saturating_sub(start).max(1));
    let note = cause
        .or(span.error.as_deref().filter(|_| depth > 0))
        .or(span.attribute("process.executable.name").filter(|comm| *comm != span.name && !span.is_rpc()))
        .or(span.attribute("container.csi.plugin.name").filter(|_| span.is_rpc()));
    let is_call = span.attributes.iter().any(|(key, _)| *key == "thread.id") && cause.is_none();
    let short = span.name.rsplit('/').next().filter(|_| span.is_rpc()).unwrap_or(&span.name);
    let name = format!("{}{short}{}", "  ".repeat(depth), if is_call { "(2)" } else { "" });
    lines.push(
        format!(
            "  {name:<NAME$} |{bar:<BAR$}| {:>7}  {}",
            model::HumanDuration(span.end - span.start),
            note.unwrap_or_default()
        )
        .trim_end()
        .to_owned(),
    );
    let is_orphan =
        |other: &Span| other.parent.is_some_and(|parent| spans.iter().all(|each| each.id != parent));
    let mut children: Vec<_> = spans
        .iter()
        .filter(|other| other.parent == Some(span.id) || (depth == 0 && is_orphan(other)))
        .collect();
    children.sort_by_key(|child| (child.start, child.end));
    children
        .into_iter()
        .filter(|_| depth < MAX_DEPTH)
        .for_each(|child| rows(spans, root, child, depth + 1, lines));
}
