//! Says what keeps a process from running, and how to release it. `noun` is what the process is, such as "daemon".

use super::{remedies, words};
use crate::model::{Remedy, Snapshot, ThreadState, snapshot::ProcessDetail};

/// Returns a clause such as "is stopped by a signal", and the step that undoes it.
pub fn explain(snapshot: &Snapshot, pid: u32, noun: &str) -> Option<(String, Remedy)> {
    let process = snapshot.processes.get(&pid)?;
    let detail = process.detail.as_deref();
    Some(match (process.state?, detail.and_then(|detail| detail.tracer)) {
        (ThreadState::Frozen, _) => ("is in a frozen cgroup".to_owned(), thaw(snapshot, pid, detail, noun)),
        (ThreadState::Traced, Some(tracer)) => (
            format!("is stopped by a debugger, {}", words::process(snapshot, tracer)),
            end_debugger(snapshot, tracer, noun),
        ),
        (ThreadState::Traced, None) => ("is stopped by a debugger".to_owned(), resume(snapshot, pid, noun)),
        (ThreadState::Stopped, _) => ("is stopped by a signal".to_owned(), resume(snapshot, pid, noun)),
        _ => return None,
    })
}

pub fn resume(snapshot: &Snapshot, pid: u32, noun: &str) -> Remedy {
    let advice = format!("Continue the {noun}, unless someone stopped it on purpose.");
    remedies::on_node(snapshot, format!("kill -CONT {pid}"), advice).about(pid)
}

/// A debugger often runs in the process's own pod, which must not be deleted for it.
fn end_debugger(snapshot: &Snapshot, tracer: u32, noun: &str) -> Remedy {
    // A process that the snapshot does not describe could be one that the node depends on.
    if !snapshot.processes.contains_key(&tracer) {
        let advice = "Find the debugger's user, and have them detach it.";
        return remedies::on_node(snapshot, format!("ps -f -p {tracer}"), advice);
    }
    if remedies::runs_the_node(snapshot, tracer) {
        return remedies::read_stack(snapshot, tracer, tracer);
    }
    let advice = "Have the debugger's user detach it. Otherwise, end the debugger.";
    let risk = format!(
        "If the debugger started the {noun}, the {noun} may end with it and lose what it has not stored."
    );
    remedies::on_node(snapshot, format!("kill {tracer}"), advice).risking(risk).about(tracer)
}

fn thaw(snapshot: &Snapshot, pid: u32, detail: Option<&ProcessDetail>, noun: &str) -> Remedy {
    let is_version_2 = |detail: &ProcessDetail| {
        let mut stacks = detail.stacks.iter().map(|(_, stack)| stack);
        stacks.any(|stack| stack.has(&["get_signal", "do_freezer_trap"]) && !stack.has(&["refrigerator"]))
    };
    let command = match detail {
        Some(detail) if is_version_2(detail) => {
            format!("echo 0 > /sys/fs/cgroup{}/cgroup.freeze", detail.cgroup.quoted())
        }
        Some(detail) => {
            format!("echo THAWED > /sys/fs/cgroup/freezer{}/freezer.state", detail.cgroup.quoted())
        }
        None => format!("cat /proc/{pid}/cgroup"),
    };
    let advice = format!("Thaw the {noun}'s cgroup. The frozen one may be a parent of this one.");
    remedies::on_node(snapshot, command, advice)
        .risking("It breaks a checkpoint that someone may be taking.")
        .about(pid)
}
