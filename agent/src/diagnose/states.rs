//! Mounts that are wrong although every call succeeded.

use super::{Explanation, case::Case, remedies, words};
use crate::model::{
    Cause, Note, Operation, Snapshot, Span, Syscall, Text,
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
    format!("{} {what} {} ago", call.caller, Span(snapshot.clock.now - call.started))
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
    let on_node = |command: String, risk: &str| remedies::on_node(snapshot, command, risk);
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
            let keeper =
                state.pids.first().map_or(
                    "a namespace with no process, which a descriptor or a bind pins".to_owned(),
                    |pid| words::process(snapshot, *pid),
                );
            let advice = "Give its hostPath mountPropagation: HostToContainer, or the leak will return.";
            let in_pod = inhabitant.as_ref().and_then(|holder| {
                remedies::kubectl(
                    "delete pod",
                    holder.pod.as_ref()?,
                    format!("Interrupts that pod. {advice}"),
                )
            });
            let by_pid = state.pids.first().map(|pid| {
                on_node(
                    format!("kill {pid}"),
                    &format!("Ends that process; every one in the namespace must end. {advice}"),
                )
            });
            explanation.holders = state
                .pids
                .iter()
                .map(|pid| words::holder(snapshot, *pid, "has a copy of the mount in its namespace"))
                .collect();
            explanation.culprit = inhabitant;
            let remedy = in_pod.or(by_pid).unwrap_or_else(|| {
                on_node(
                    "grep nsfs /proc/self/mountinfo".to_owned(),
                    "None. It shows the namespaces that binds pin.",
                )
            });
            (
                format!(
                    "A volume ({fstype}, device {device}) is unmounted on the node, and is kept alive by a copy in the mount namespace of {keeper}."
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
            let risk = "None. Give the driver a hostPath of kubelet's directory with mountPropagation: Bidirectional, and restart it.";
            let pid = state.pids.first().copied().unwrap_or(1);
            let remedy = on_node(
                format!("grep -F -e {} /proc/{pid}/mountinfo /proc/self/mountinfo", barrier.quoted()),
                risk,
            );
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
            let risk = "None. Stop whatever adds them, and leave the layers to go with the pod: the top one is live, and removing the last breaks propagation.";
            (format!("{layers} mounts are stacked on {point}."), on_node(count_mounts(point), risk))
        }
        StateKind::Explosion { count, limit, earlier, most_copied, copies } => {
            let growth = earlier
                .map(|(time, earlier)| format!(", up from {earlier} in {}", Span(snapshot.clock.now - time)))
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
            let risk = "None. Remove the Bidirectional mount that is nested in another, or stop the copier; then drain and reboot the node. Raising the limit only buys time.";
            (
                format!(
                    "The node has {count} of the {limit} mounts that it may have, and {copies} are copies of {most_copied}."
                ),
                on_node(count_mounts(most_copied), risk),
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
            let risk = "Stops the pod's writes. First copy out what it has written: that is on the node's disk, and is deleted or hidden when the volume is set up again.";
            let stop = case.uses().find_map(|each| remedies::kubectl("delete pod", each.pod.as_ref()?, risk));
            let remedy = stop.unwrap_or_else(|| {
                on_node(format!("grep -F -e {} /proc/self/mountinfo", point.quoted()), risk)
            });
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
        remedy: vec![remedy],
        ..explanation
    })
}
