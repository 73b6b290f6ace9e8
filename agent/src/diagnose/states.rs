//! Mounts that are wrong although every call succeeded.

use super::{Explanation, case::Case, remedies, restage, words};
use crate::model::{
    Cause, HumanDuration, Note, Operation, Remedy, Snapshot, Syscall, Text,
    faults::{BadState, Propagation, StateKind},
    plural,
};

pub fn cause(state: &BadState) -> Cause {
    match state.kind {
        StateKind::Leak { .. } => Cause::NamespaceLeak,
        StateKind::NotPropagated { .. } => Cause::NotPropagated,
        StateKind::Stacked { .. } => Cause::StackedMounts,
        StateKind::Explosion { .. } => Cause::MountExplosion,
        StateKind::Bare { .. } => Cause::WrongDirectory,
    }
}

fn did(snapshot: &Snapshot, call: &Operation, what: &str) -> String {
    format!("{} {what} {} ago", call.caller, HumanDuration(snapshot.clock.now - call.started))
}

fn count_mounts(path: &Text) -> String {
    format!("grep -c -F -e {} /proc/self/mountinfo", path.quoted())
}

pub fn explain(case: &Case) -> Option<Explanation> {
    let (snapshot, state) = (case.snapshot, *case.states.first()?);
    let mut explanation = Explanation {
        culprit: state.call.as_ref().map(|call| words::caller(snapshot, &call.caller)),
        ..Explanation::default()
    };
    let mut evidence = |kind, text: String| explanation.evidence.push(Note::new(kind, text));
    let by_call = |what| state.call.as_ref().map(|call| did(snapshot, call, what));
    let inhabitant = state.pids.first().map(|pid| words::culprit(snapshot, *pid));
    let on_node = |command: String, advice: &str| remedies::on_node(snapshot, command, advice);
    let (summary, remedy) = match &state.kind {
        StateKind::Leak { device, fstype, copies } => {
            evidence(
                "last-unmount",
                by_call("unmounted it on the node")
                    .unwrap_or("it is not mounted on the node; its unmount was not observed".to_owned()),
            );
            copies.iter().take(3).for_each(|(namespace, directory)| {
                evidence("mount-copy", format!("mount namespace {namespace} still has it on {directory}"))
            });
            let inhabitants = state.pids.iter().map(|pid| (*pid, "has a copy of the mount in its namespace"));
            let pins = state
                .pinned_by
                .iter()
                .map(|pid| (*pid, "keeps a namespace open that has a copy of the mount"));
            explanation.holders =
                inhabitants.chain(pins).map(|(pid, how)| words::holder(snapshot, pid, how)).collect();
            let keeper = state.pids.first().or(state.pinned_by.first());
            explanation.culprit = keeper.map(|pid| words::culprit(snapshot, *pid));
            let place = match (state.pids.first(), keeper) {
                (Some(pid), _) => format!("the mount namespace of {}", words::process(snapshot, *pid)),
                (None, Some(pid)) => {
                    format!("a mount namespace that {} keeps open", words::process(snapshot, *pid))
                }
                (None, None) => "a mount namespace that has no process".to_owned(),
            };
            let mut remedy = match keeper {
                Some(pid) => remedies::end_process(snapshot, *pid, "let go"),
                None => vec![on_node(
                    "grep nsfs /proc/self/mountinfo".to_owned(),
                    "Find the bind mount that keeps the namespace alive.",
                )],
            };
            if let Some(last) = remedy.last_mut().filter(|last| !last.is_harmless() && !state.pids.is_empty())
            {
                last.advice += " Every process in that namespace must end. Give its hostPath mountPropagation: HostToContainer, or the leak will return.";
            }
            (
                format!(
                    "A volume ({fstype}, device {device}) is unmounted on the node, and is kept alive by a copy in {place}."
                ),
                remedy,
            )
        }
        StateKind::NotPropagated { point, namespace, barrier, propagation } => {
            let fault = match propagation {
                Propagation::Private => "is private",
                Propagation::Slave => "is a slave, which only receives mounts",
                Propagation::OtherGroup => {
                    "is shared, but not with the node, whose own mount of it must be shared too"
                }
            };
            evidence(
                "propagation",
                format!("in mount namespace {namespace}, the mount at {barrier} {fault}"),
            );
            by_call("mounted it there").into_iter().for_each(|text| evidence("mount-call", text));
            explanation.culprit = explanation.culprit.take().or(inhabitant);
            let advice = "Compare the propagation of that mount for the driver and for the node.";
            let change = remedies::change_pod(
                explanation.culprit.as_ref().and_then(|culprit| culprit.pod.as_ref()),
                "Give the driver a hostPath of kubelet's directory with mountPropagation: Bidirectional.",
            );
            let pid = state.pids.first().copied().filter(|pid| remedies::is_running(snapshot, *pid));
            let theirs = pid.map(|pid| format!(" /proc/{pid}/mountinfo")).unwrap_or_default();
            let compare =
                on_node(format!("grep -F -e {}{theirs} /proc/self/mountinfo", barrier.quoted()), advice);
            let remedy = vec![Remedy { pid, ..compare }, change];
            (
                format!(
                    "{point} is mounted in a plugin's namespace, and the node cannot see it, because {barrier} {fault}."
                ),
                remedy,
            )
        }
        StateKind::Stacked { point, layers } => {
            evidence("mount-count", format!("{} on that one target", plural(*layers, "mount")));
            evidence(
                "mount-call",
                by_call("added the latest").unwrap_or("who adds them was not observed".to_owned()),
            );
            let advice = "Watch the count, and stop whatever adds them. Leave the layers to go with the pod: the top one is live, \
                          and removing the last breaks propagation.";
            (format!("{layers} mounts are stacked on {point}."), vec![on_node(count_mounts(point), advice)])
        }
        StateKind::Explosion { count, limit, earlier, most_copied, copies } => {
            let growth = earlier
                .map(|(time, earlier)| {
                    format!(", up from {earlier} in {}", HumanDuration(snapshot.clock.now - time))
                })
                .unwrap_or_default();
            evidence(
                "mount-count",
                format!(
                    "{count} mounts{growth}; {} are left before fs.mount-max ({limit})",
                    limit.saturating_sub(*count)
                ),
            );
            evidence(
                "most-copied",
                format!("the mount at {most_copied} is there {}", plural(*copies, "time")),
            );
            evidence(
                "mount-call",
                by_call("made the latest copies").unwrap_or("who copies it was not observed".to_owned()),
            );
            let advice = "Watch the count, and find what makes the copies. The usual cause is a Bidirectional mount that \
                          is nested in another. Raising the limit only buys time.";
            let drain = remedies::drain(snapshot, "Once you have removed that mount or stopped the copier");
            (
                format!(
                    "The node has {count} of the {limit} mounts that it may have, and {copies} are copies of {most_copied}."
                ),
                vec![on_node(count_mounts(most_copied), advice), drain],
            )
        }
        StateKind::Bare { point, directory, attempt, is_mounted_now } => {
            evidence("mount-source", format!("{point} shows {directory} on the node's own disk"));
            by_call("made that bind").into_iter().for_each(|text| evidence("mount-call", text));
            if let Some(call) = attempt {
                let what = match call.errno {
                    _ if call.syscall == Syscall::Umount2 => {
                        "unmounted a filesystem from that directory".to_owned()
                    }
                    Some(errno) => format!("failed with {errno} to mount on that directory"),
                    None => "mounted a filesystem on that directory".to_owned(),
                };
                evidence("own-filesystem", did(snapshot, call, &what));
            }
            if *is_mounted_now {
                evidence(
                    "own-filesystem",
                    "the directory now has a filesystem mounted on it, which the bind does not show"
                        .to_owned(),
                );
            }
            // A container's mount is reached through one of its processes.
            let pid = state.pids.first().copied();
            let written = Text::path([
                pid.map(|pid| format!("/proc/{pid}/root")).unwrap_or_default().as_bytes(),
                point.as_bytes(),
            ])
            .quoted();
            let look =
                on_node(format!("du -sh {written}/"), "See how much the pod has written to the node's disk.");
            let advice = "Copy that out first. It is hidden or deleted when the volume is set up again.";
            let copy = on_node(format!("cp -a {written}/. \"$(mktemp -d /var/tmp/rescued.XXXXXX)\""), advice)
                .risking("The copy takes as much room again on the node's disk.");
            let mut remedy = vec![Remedy { pid, ..look }, Remedy { pid, ..copy }];
            remedy.extend(restage::stop_pods(case, "Once you have the copy"));
            (
                format!(
                    "A pod was given the bare directory {directory}, and not the volume's filesystem. What it writes goes to the node's own disk."
                ),
                remedy,
            )
        }
    };
    Some(Explanation {
        last_link: Some(Note::new("mount-table", summary.trim_end_matches('.'))),
        summary,
        remedy,
        ..explanation
    })
}
