//! Formats calls, helpers, losses and readiness as single lines.

use super::{list, time_of_day};
use crate::{
    export::{NamedCsiCall, NamedHelper, NamedOperation},
    model::{Clock, Ending, HumanDuration, Status, VolumeMount},
};

fn owners(uses: &[VolumeMount]) -> String {
    let Some(first) = uses.first() else { return String::new() };
    let mut pods: Vec<_> = uses.iter().filter_map(|each| each.pod.as_ref()).collect();
    pods.dedup();
    if pods.is_empty() {
        format!("  [volume {}]", first.volume)
    } else {
        format!("  [pod {}, volume {}]", list(pods, 3), first.volume)
    }
}

pub fn operation(named: &NamedOperation, clock: &Clock) -> String {
    let call = &named.operation;
    let end = call.ended.unwrap_or(clock.now);
    let outcome = call
        .errno
        .map_or(if call.ended.is_some() { "ok" } else { "OVERDUE" }.to_owned(), |errno| errno.to_string());
    let mut line = format!(
        "{} {outcome:<7} {:>7} {} by {}:",
        time_of_day(&clock.rfc3339(end)),
        HumanDuration(end - call.started),
        call.syscall,
        call.caller
    );
    let words = [
        call.source.as_ref().map(|source| source.to_string()),
        call.target
            .as_ref()
            .map(|target| format!("{}{target}", if call.source.is_some() { "on " } else { "" })),
        call.fstype.as_ref().map(|fstype| format!("type {fstype}")),
        Some(list(call.flags.iter().chain(&call.options), usize::MAX))
            .filter(|all| !all.is_empty())
            .map(|all| format!("({all})")),
    ];
    words.iter().flatten().for_each(|word| line.extend([" ", word]));
    line + &owners(&named.uses)
}

pub fn helper(named: &NamedHelper, clock: &Clock) -> String {
    let (helper, end) = (&named.helper, named.ended.unwrap_or(clock.now));
    let outcome = match named.ending.filter(|ending| helper.failed(*ending)) {
        Some(Ending::Exited(0)) => "failed".to_owned(),
        Some(ending) => ending.exit_code().map_or("killed".to_owned(), |code| format!("exit {code}")),
        None => "ok".to_owned(),
    };
    let time = clock.rfc3339(end);
    format!(
        "{} {outcome:<7} {:>7} helper {}: {}{}",
        time_of_day(&time),
        HumanDuration(end - helper.started),
        helper.process,
        helper.command_line(),
        owners(&named.uses)
    )
}

pub fn csi_call(named: &NamedCsiCall, clock: &Clock) -> String {
    let (call, end) = (&named.call, named.ended(clock.now));
    let outcome = named.failure().map_or("ok".to_owned(), |outcome| outcome.code.to_string());
    let message =
        named.failure().and_then(|outcome| outcome.message.as_ref()).map(|message| format!(": {message}"));
    format!(
        "{} {outcome:<7} {:>7} {} to {}{}{}",
        time_of_day(&clock.rfc3339(end)),
        HumanDuration(end - call.started),
        call.request.method,
        named.driver,
        message.unwrap_or_default(),
        owners(&named.uses)
    )
}

pub fn lost(what: &str, count: u64) -> String {
    let or_else =
        if what == "csi-calls" { "they could not be decoded" } else { "the destination refused them" };
    format!("LOST {count} {what}: a buffer was full, or {or_else}")
}

pub fn ready(word: &str, status: &Status) -> String {
    let probes = status.probes;
    let data_sources = format!(
        "{word}: calls {}, fuse {}, sweep {}, helpers {}, csi {}",
        probes.calls, probes.fuse, probes.sweep, probes.helpers, probes.csi
    );
    status
        .degraded
        .iter()
        .fold(data_sources, |text, each| format!("{text}\ndegraded: {}: {}", each.sense, each.reason))
}
