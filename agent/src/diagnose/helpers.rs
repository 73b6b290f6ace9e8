//! The work around a mount: helpers that run long or keep failing, and walks that change a volume's ownership.

use super::{Explanation, PATIENCE, case::Case, remedies, words};
use crate::model::{Ending, HelperKind, Note, Span, plural};

pub fn running(case: &Case) -> Option<Explanation> {
    let snapshot = case.snapshot;
    // The outer ones only wait for the innermost.
    let helper = &case.helpers.last()?.helper;
    let pid = helper.process.pid;
    let detail = snapshot.processes.get(&pid).and_then(|process| process.detail.as_deref());
    let progressing = detail.is_some_and(|detail| detail.is_working());
    let takes_long = matches!(helper.kind, HelperKind::Check | HelperKind::Prepare);
    let mut evidence = vec![Note::new("command", helper.command_line())];
    evidence.extend(detail.map(|detail| words::progress(&detail.io, "byte", "moved")));
    evidence.extend(
        detail
            .and_then(|detail| detail.stacks.first())
            .map(|(_, stack)| Note::new("stack", words::stack(stack))),
    );
    let remedy = if takes_long {
        remedies::on_node(
            snapshot,
            format!("grep _bytes /proc/{pid}/io"),
            "None. Let it finish: interrupting it can leave the filesystem damaged.",
        )
    } else {
        remedies::on_node(snapshot, format!("kill {pid}"), "This try fails, and its caller makes another.")
    };
    Some(Explanation {
        summary: format!(
            "{} has been running for {}, and {}.",
            helper.process,
            Span(case.lasted()),
            if progressing { "is working" } else { "is idle" }
        ),
        culprit: Some(words::culprit(snapshot, pid)),
        progressing,
        expected: takes_long || case.lasted() < PATIENCE,
        holds_up: true,
        last_link: Some(Note::new("helper", format!("{} is still running", helper.process))),
        evidence,
        remedy: vec![remedy],
        ..Explanation::default()
    })
}

pub fn failed(case: &Case) -> Option<Explanation> {
    let snapshot = case.snapshot;
    let failure = case.failures.last()?;
    let (helper, tries) = (&failure.helper, failure.tries);
    let culprit = words::caller(snapshot, &helper.process);
    let in_pod = match (failure.ending, &culprit.pod) {
        (Ending::OutOfMemory, Some(pod)) => remedies::kubectl(
            "describe pod",
            pod,
            "None. Raise the memory limit that it shows: the helper runs within it.",
        ),
        (_, Some(pod)) => remedies::kubectl(
            "logs --all-containers --tail=100",
            pod,
            "None. The helper's own message should be there.",
        ),
        _ => None,
    };
    let on_node = match failure.ending {
        Ending::OutOfMemory => remedies::kernel_log(snapshot, &"oom-kill".into()),
        _ => remedies::on_node(
            snapshot,
            format!("journalctl --since=-10m | grep -F -e {}", helper.process.comm.quoted()),
            "None. The helper's own message should be there.",
        ),
    };
    Some(Explanation {
        summary: format!(
            "{} has failed {} in {}. The last one {}.",
            helper.process.comm,
            plural(tries.count, "time"),
            Span(tries.last - tries.first),
            failure.ending
        ),
        culprit: Some(culprit),
        holds_up: true,
        last_link: Some(Note::new("helper", format!("{} {}", helper.process, failure.ending))),
        evidence: vec![
            Note::new("command", helper.command_line()),
            Note::new("process-exit", format!("{} {}", helper.process, failure.ending)),
        ],
        remedy: vec![in_pod.unwrap_or(on_node)],
        ..Explanation::default()
    })
}

pub fn ownership_walk(case: &Case) -> Option<Explanation> {
    let (snapshot, walk) = (case.snapshot, case.walk?);
    let who = words::process(snapshot, walk.pid);
    let advice = "None. Let it finish. To spare the next start, set fsGroupChangePolicy: OnRootMismatch in the security context that this shows.";
    let inspect = case.uses().find_map(|each| {
        remedies::kubectl("get pod -o 'jsonpath={.spec.securityContext}'", each.pod.as_ref()?, advice)
    });
    let wait = || {
        remedies::on_node(
            snapshot,
            format!("mountwatch why {}", walk.pid),
            advice.replace("the security context that this shows", "the pod's security context"),
        )
    };
    Some(Explanation {
        summary: format!(
            "{who} has been changing the owner or label of a volume's files for {}.",
            Span(case.lasted())
        ),
        culprit: Some(words::culprit(snapshot, walk.pid)),
        progressing: true,
        last_link: Some(Note::new("ownership-walk", format!("{who} walks {}", walk.directory))),
        evidence: vec![Note::new("progress", format!("{} so far", plural(walk.calls, "change")))],
        remedy: vec![inspect.unwrap_or_else(wait)],
        ..Explanation::default()
    })
}
