//! Calls that fail again and again.

use super::{Explanation, case::Case, errnos, holds, remedies, words};
use crate::model::{
    Cause, Culprit, HumanDuration, Note, Operation, Remedy, Snapshot, Syscall, Text, faults::FailingCall,
    plural, snapshot::Tries,
};

/// `None` if the fault has gone since the last try.
pub fn cause(failure: &FailingCall) -> Option<Cause> {
    let (is_unmount, facts) = (failure.call.syscall == Syscall::Umount2, &failure.facts);
    Some(match failure.call.errno?.0 {
        libc::EINVAL if is_unmount && facts.is_mounted == Some(false) => Cause::NotMounted,
        libc::EBUSY if is_unmount => {
            facts.is_mounted.is_none_or(|is_mounted| is_mounted).then_some(Cause::TargetBusy)?
        }
        libc::EPERM | libc::EACCES => Cause::PermissionDenied,
        libc::ENOENT if facts.missing.is_some() => Cause::PathMissing,
        libc::ENOENT if failure.call.export().is_some() && failure.call.has_slept => Cause::ExportMissing,
        libc::EBUSY if !facts.holds.is_empty() => Cause::DeviceClaimed,
        libc::EBUSY => Cause::Unknown,
        _ if !facts.kernel_log.is_empty() => Cause::FilesystemRejected,
        _ => Cause::Unknown,
    })
}

pub fn tries(what: &str, tries: &Tries) -> Note {
    Note::new(
        "retries",
        format!(
            "{what}: {} in {}, the last two {} apart",
            plural(tries.count, "time"),
            HumanDuration(tries.last - tries.first),
            HumanDuration(tries.last_gap)
        ),
    )
}

/// What a loop adds to the incident that it belongs to.
pub fn evidence(failure: &FailingCall) -> Note {
    let call = &failure.call;
    let errno = call.errno.map(|errno| errno.to_string()).unwrap_or_default();
    tries(
        &format!("{} of {} by {} failed with {errno}", call.syscall, subject(call), call.caller),
        &failure.tries,
    )
}

fn subject(call: &Operation) -> Text {
    call.subject().cloned().unwrap_or_default()
}

pub fn explain(case: &Case) -> Option<Explanation> {
    let (snapshot, failure) = (case.snapshot, *case.calls.first()?);
    let (call, facts) = (&failure.call, &failure.facts);
    let (target, errno) = (subject(call), call.errno?);
    let opening = format!(
        "{} keeps failing to {} {target}",
        call.caller.comm,
        if call.syscall == Syscall::Umount2 { "unmount" } else { "mount" }
    );
    let mut explanation = Explanation {
        culprit: Some(words::caller(snapshot, &call.caller)),
        holds_up: true,
        expected: failure.uses.is_empty(),
        holders: holds::holders(snapshot, facts),
        ..Explanation::default()
    };
    let reason = match case.cause {
        Cause::NotMounted => not_mounted(snapshot, failure, &mut explanation),
        Cause::PermissionDenied => permission_denied(snapshot, call, &mut explanation),
        Cause::PathMissing => {
            let missing = facts.missing.as_ref()?;
            explanation.evidence.push(Note::new(
                "path",
                format!("{missing} was not there for the caller when it made the call"),
            ));
            let look = format!("grep -F -e {} /proc/self/mountinfo", missing.quoted());
            explanation.remedy.push(remedies::on_node(
                snapshot,
                look,
                "See whether anything is mounted there. Then find the earlier step that should have made or attached it.",
            ));
            format!("{missing} does not exist")
        }
        Cause::TargetBusy | Cause::DeviceClaimed => holds::explain(snapshot, failure, &mut explanation),
        Cause::ExportMissing => export_missing(snapshot, failure, &mut explanation)?,
        Cause::FilesystemRejected => {
            let device = facts.device.clone()?;
            explanation.evidence.extend(words::log_lines(&facts.kernel_log));
            let advice = "Read the kernel's reason, and follow it. Never reformat: that destroys the data.";
            explanation.remedy.push(remedies::kernel_log(snapshot, &device, advice));
            explanation.culprit = Some(Culprit { device: Some(device), ..Culprit::default() });
            format!("the kernel says \"{}\"", facts.kernel_log.last()?)
        }
        _ => {
            let meaning = errnos::meaning(call, errno);
            explanation.culprit = None;
            explanation
                .evidence
                .push(Note::new("errno", format!("{errno} from {} means that {meaning}", call.syscall)));
            explanation.remedy.push(remedies::next_try(snapshot, &target, "See the next try in full."));
            format!("{errno}, which means that {meaning}")
        }
    };
    Some(Explanation {
        summary: format!("{opening}: {reason}."),
        last_link: Some(Note::new("failure", reason)),
        ..explanation
    })
}

fn not_mounted(snapshot: &Snapshot, failure: &FailingCall, explanation: &mut Explanation) -> String {
    let text = match &failure.facts.last_unmount {
        Some(call) => format!("{} unmounted it {} ago", call.caller, HumanDuration(snapshot.clock.now - call.started)),
        None => "its unmount was not observed: that was before the agent started, as in a reboot, or it was never mounted".to_owned(),
    };
    explanation.evidence.push(Note::new("last-unmount", text));
    let advice =
        "Remove the directory. This refuses if it holds data or a mount. Never delete it recursively.";
    let command = format!("rmdir {}", subject(&failure.call).quoted());
    explanation.remedy.push(remedies::on_node(snapshot, command, advice));
    "nothing is mounted there".to_owned()
}

fn export_missing(
    snapshot: &Snapshot,
    failure: &FailingCall,
    explanation: &mut Explanation,
) -> Option<String> {
    let call = &failure.call;
    let (server, export) = call.export()?;
    let evidence =
        format!("the mount of {} reached the server, and failed with ENOENT", call.source.as_ref()?);
    explanation.evidence.push(Note::new("export", evidence));
    let advice = format!("See where the path {export} comes from, and correct it there.");
    let origin = failure.uses.first().and_then(|place| match &place.volume.pv {
        Some(name) => Some(remedies::anywhere(format!("kubectl describe pv -- {}", name.quoted()), &advice)),
        None => remedies::kubectl("describe pod", place.pod.as_ref()?, &advice),
    });
    let is_nfs = call.fstype.as_ref().is_some_and(|fstype| fstype.as_str().starts_with("nfs"));
    let list = match is_nfs {
        true => Remedy::new(
            "exportfs -v",
            &server,
            "List what the server exports. With NFS 4, a path starts at the export that has fsid=0, if there is one.",
        ),
        false => remedies::kernel_log(
            snapshot,
            &server,
            "Read what the kernel says of the server, and check that the path exists there.",
        ),
    };
    explanation.remedy.extend([list].into_iter().chain(origin));
    explanation.culprit = Some(Culprit { server: Some(server.clone()), ..Culprit::default() });
    Some(format!("server {server} has no export {export}"))
}

fn permission_denied(snapshot: &Snapshot, call: &Operation, explanation: &mut Explanation) -> String {
    let (reason, change) = match call.credentials {
        Some(held) if !held.may_administer => {
            ("it lacks CAP_SYS_ADMIN", Some("Run its container privileged."))
        }
        Some(held) if held.user_namespace_depth > held.mount_namespace_depth => (
            "its CAP_SYS_ADMIN holds only in a user namespace that does not own its mount namespace",
            Some("Run it with hostUsers: true."),
        ),
        Some(held)
            if held.user_namespace_depth > 0 && call.errno.is_some_and(|errno| errno.0 == libc::EPERM) =>
        {
            (
                "it is in a user namespace, which may not mount this type or change a locked mount",
                Some("Run it with hostUsers: true."),
            )
        }
        _ => (
            "it has CAP_SYS_ADMIN, so a security module, the device's or a directory's permissions, or the server refused",
            None,
        ),
    };
    let advice = match change {
        Some(_) => "See which rights the caller has, and whether it is meant to mount.",
        None => "Look for a denial in the audit log, and at the server's export rules.",
    };
    explanation.evidence.push(Note::new(
        "credentials",
        format!("{} runs as uid {}, and {reason}", call.caller, call.caller.uid),
    ));
    let pod = explanation.culprit.as_ref().and_then(|culprit| culprit.pod.as_ref());
    let in_pod = pod.and_then(|pod| remedies::kubectl("get pod -o yaml", pod, advice));
    let pid = call.caller.pid;
    let status = remedies::is_running(snapshot, pid).then(|| {
        remedies::on_node(snapshot, format!("grep -e Cap -e Seccomp /proc/{pid}/status"), advice).about(pid)
    });
    let log = || remedies::on_node(snapshot, "dmesg | grep -i -e denied -e audit", advice);
    let change = change.zip(pod).map(|(change, pod)| remedies::change_pod(Some(pod), change));
    explanation.remedy.extend([in_pod.or(status).unwrap_or_else(log)].into_iter().chain(change));
    reason.to_owned()
}
