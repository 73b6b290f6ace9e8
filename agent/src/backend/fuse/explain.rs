//! Explains the FUSE causes.

use super::{
    affected::connections,
    progress::{self, Work},
    remedies::{abort_connection, dump, look_at_back_end, queue_length, why_it_ended},
};
use crate::{
    backend::api::{Case, Explanation, PATIENCE, Rule},
    diagnose::{
        halted, remedies, restage,
        rules::{peer, stale},
        starved, words,
    },
    model::{
        Cause, Device, Ending, HumanDuration, Note, Role, Snapshot, ThreadState, plural,
        snapshot::{Breakage, DaemonClue, FuseConnection, Process, ProcessDetail},
    },
};

pub static STOPPED: Rule = Rule { cause: Cause::FuseDaemonStopped, explain: stopped };
pub static UNRESPONSIVE: Rule = Rule { cause: Cause::FuseDaemonUnresponsive, explain: unresponsive };
pub static DEADLOCK: Rule = Rule { cause: Cause::FuseDeadlock, explain: deadlock };
pub static GONE: Rule = Rule { cause: Cause::FuseDaemonGone, explain: gone };
pub static NEVER_INITIALIZED: Rule = Rule { cause: Cause::FuseNeverInitialized, explain: never_initialized };
pub static ROOT_FAILS: Rule = Rule { cause: Cause::StaleMount, explain: root_fails };

/// In these frames a daemon asks the kernel to drop cached data, which can wait for one of its own requests.
pub const INVALIDATES: &[&str] = &["fuse_reverse_inval", "fuse_notify"];

const IF_STORE_IS_LOST: &str = "If the back end is healthy or is lost for good";
const SHOWN_STACKS: usize = 3;
const SHOWN_HOLDERS: usize = 3;

pub fn daemon_of<'a>(snapshot: &'a Snapshot, connection: &FuseConnection) -> Option<(u32, &'a Process)> {
    let pid = connection.daemon?.pid;
    Some((pid, snapshot.processes.get(&pid)?))
}

fn connection_of<'a>(case: &Case<'a>, device: Device) -> Option<&'a FuseConnection> {
    case.snapshot.filesystems.get(&device)?.fuse.as_ref()
}

/// Gives what the FUSE causes share: the daemon as culprit, the holders, and the state of the queues.
pub fn basis(case: &Case, device: Device, state: &str) -> Option<Explanation> {
    let (snapshot, connection) = (case.snapshot, connection_of(case, device)?);
    let pid = connection.owner();
    let subject = pid.map_or("The daemon".to_owned(), |pid| words::process(snapshot, pid));
    let mut evidence = Vec::new();
    if connection.connected {
        let oldest = connection.oldest.map(|(opcode, age)| {
            format!("; the oldest is {opcode}, sent {} ago", HumanDuration(snapshot.clock.now - age.since))
        });
        let text = format!(
            "{} unread, {} read and unanswered{}",
            plural(connection.unread, "request"),
            connection.unanswered,
            oldest.unwrap_or_default()
        );
        evidence.push(Note::new("fuse-requests", text));
    }
    evidence.extend(words::errors(connection));
    evidence.extend(pid.into_iter().flat_map(|pid| peer::evidence(snapshot, pid)));
    let proof = connection.daemon.map(|daemon| {
        let clue = match daemon.known_by {
            DaemonClue::Replied => "it wrote the last reply",
            DaemonClue::Reading => "it reads the connection's descriptor",
            DaemonClue::OnlyHolder => "it alone holds the connection's descriptor",
        };
        Note::new("process-state", format!("{subject} {state}. It is known to be the daemon because {clue}"))
    });
    let is_closed = !connection.connected && case.all_waits().next().is_none();
    let effect =
        if is_closed { "Every call on it fails with ENOTCONN".to_owned() } else { words::who_waits(case) };
    let how = |holder| {
        if Some(holder) == pid { "serves the connection" } else { "holds a descriptor of the connection" }
    };
    Some(Explanation {
        summary: format!(
            "{subject}{} {state}. {}.",
            match (pid, connections(case).count()) {
                (None, _) => format!(" of FUSE connection {}", device.0),
                (_, ..=1) => format!(", the daemon of FUSE connection {},", device.0),
                (_, count) => format!(", the daemon of {count} FUSE connections,"),
            },
            effect
        ),
        proof,
        culprit: pid.map(|pid| words::culprit(snapshot, pid)),
        holders: connection
            .holders
            .iter()
            .map(|holder| words::holder(snapshot, *holder, how(*holder)))
            .collect(),
        last_link: Some(Note::new("fuse-daemon", format!("{subject} {state}"))),
        evidence,
        ..Explanation::default()
    })
}

fn daemon_stacks(detail: Option<&ProcessDetail>) -> impl Iterator<Item = Note> {
    let stacks = detail.into_iter().flat_map(|detail| &detail.stacks).take(SHOWN_STACKS);
    stacks.map(|(count, stack)| {
        Note::new(
            "daemon-stack",
            format!("{} of the daemon: {}", plural(*count, "thread"), words::stack(stack)),
        )
    })
}

fn stopped(case: &Case) -> Option<Explanation> {
    let (device, _) = case.filesystem()?;
    let snapshot = case.snapshot;
    let (pid, daemon) = daemon_of(snapshot, connection_of(case, device)?)?;
    let detail = daemon.detail.as_deref();
    let (state, remedy) = halted::explain(snapshot, pid, "daemon")?;
    let mut explanation = basis(case, device, &state)?;
    explanation.evidence.extend(daemon_stacks(detail).take(1));
    Some(Explanation { remedy: vec![remedy], ..explanation })
}

fn unresponsive(case: &Case) -> Option<Explanation> {
    let (device, _) = case.filesystem()?;
    let (snapshot, connection) = (case.snapshot, connection_of(case, device)?);
    let daemon = daemon_of(snapshot, connection);
    let detail = daemon.and_then(|(_, daemon)| daemon.detail.as_deref());
    let work = progress::work(case, connection, detail);
    let progressing = matches!(work, Work::MovesData | Work::WorksOffQueue);
    let state = match work {
        Work::MovesData => "is slow, but is transferring data",
        Work::WorksOffQueue => "is slow, but is answering the requests that came earlier",
        Work::AnswersOthers => "answers some requests, but leaves others unanswered",
        Work::None if connection.unanswered == 0 => "is not reading its requests",
        Work::None => "is not answering",
    };
    let starved = daemon.and_then(|(pid, _)| starved::explain(snapshot, pid));
    let mut explanation = basis(case, device, starved.as_ref().map_or(state, |starved| &starved.state))?;
    explanation
        .evidence
        .extend(connection.answers.iter().map(|answers| words::progress(answers, "request", "answered")));
    explanation
        .evidence
        .extend(detail.map(|detail| words::progress(&detail.io, "byte", "read or written by the daemon")));
    explanation.evidence.extend(daemon_stacks(detail));
    if let Some(starved) = starved {
        let progressing = work == Work::WorksOffQueue || (progressing && !starved.thrashes);
        let abort = (!progressing).then(|| abort_connection(case, device, "If a higher limit does not help"));
        explanation.evidence.insert(0, starved.evidence);
        let remedy = [starved.remedy, abort.unwrap_or_default()].concat();
        return Some(Explanation { progressing, remedy, ..explanation });
    }
    let abort = abort_connection(case, device, IF_STORE_IS_LOST);
    let remedy = match daemon {
        Some((pid, _)) if progressing => {
            let advice = "Wait while these counts rise. Interrupting the daemon would lose the data that it is writing.";
            vec![remedies::on_node(snapshot, format!("grep char /proc/{pid}/io"), advice).about(pid)]
        }
        Some((pid, _)) => [look_at_back_end(snapshot, pid), vec![dump(snapshot, pid)], abort].concat(),
        None if progressing => vec![queue_length(snapshot, device)],
        None => {
            let candidates = connection
                .holders
                .iter()
                .take(SHOWN_HOLDERS)
                .flat_map(|pid| look_at_back_end(snapshot, *pid));
            [queue_length(snapshot, device)].into_iter().chain(candidates).chain(abort).collect()
        }
    };
    Some(Explanation { progressing, remedy, ..explanation })
}

fn deadlock(case: &Case) -> Option<Explanation> {
    let (device, _) = case.filesystem()?;
    let snapshot = case.snapshot;
    let (pid, _) = daemon_of(snapshot, connection_of(case, device)?)?;
    let own = case.waits.iter().filter(|wait| wait.pid == pid).max_by_key(|wait| wait.stack.has(INVALIDATES));
    let state = match own {
        Some(wait) if wait.stack.has(INVALIDATES) => {
            "is invalidating a cache that one of its own requests has locked"
        }
        _ => "is waiting for its own filesystem",
    };
    let mut explanation = basis(case, device, state)?;
    let describe = |wait: &&crate::model::snapshot::Wait| {
        format!("its thread {} waits{}: {}", wait.tids[0], words::in_syscall(wait), words::stack(&wait.stack))
    };
    explanation.evidence.extend(own.map(|wait| Note::new("daemon-stack", describe(wait))));
    let stack = own.map(|wait| remedies::read_stack(snapshot, pid, wait.tids[0]));
    let abort = abort_connection(case, device, "Since a deadlock does not end by itself");
    Some(Explanation {
        remedy: stack.into_iter().chain([dump(snapshot, pid)]).chain(abort).collect(),
        ..explanation
    })
}

fn gone(case: &Case) -> Option<Explanation> {
    let (device, _) = case.filesystem()?;
    let (snapshot, connection) = (case.snapshot, connection_of(case, device)?);
    let state = match (&connection.death, connection.last_server) {
        (Some(death), _) => {
            format!("{}, {} ago", death.ending, HumanDuration(snapshot.clock.now - death.time))
        }
        (None, Some(_)) => "no longer serves it".to_owned(),
        (None, None) => "is gone, and the agent did not see how it ended".to_owned(),
    };
    let mut explanation = basis(case, device, &state)?;
    if let Some(death) = &connection.death {
        let pod = death.process.pod_uid();
        let is_sidecar = pod.is_some()
            && case.uses().filter_map(|each| each.pod.as_ref()).all(|user| Some(&user.uid) == pod.as_ref());
        // A sidecar exits when its pod ends, and before kubelet unmounts.
        if is_sidecar && case.waits.is_empty() {
            connection.daemon_pod_runs.filter(|runs| *runs)?;
            explanation.expected =
                matches!(death.ending, Ending::Exited(0) | Ending::Killed(15)) && case.lasted() < PATIENCE;
        }
        let zombie = snapshot
            .processes
            .get(&death.process.pid)
            .filter(|process| process.state == Some(ThreadState::Zombie));
        let unreaped = zombie.map(|zombie| match zombie.parent {
            0 => "; it is a zombie that its parent has not reaped".to_owned(),
            parent => format!("; it is a zombie that {} has not reaped", words::process(snapshot, parent)),
        });
        explanation.evidence.push(Note::new(
            "process-exit",
            format!("{} {state}{}", death.process, unreaped.unwrap_or_default()),
        ));
    }
    const WHEN: &str = "Unless the driver brings the mount back by itself";
    explanation.remedy.push(why_it_ended(snapshot, connection, explanation.culprit.as_ref()));
    if connection.connected {
        let keepers: Vec<_> =
            connection.holders.iter().take(SHOWN_HOLDERS).map(|pid| words::process(snapshot, *pid)).collect();
        explanation.evidence.push(Note::new(
            "fuse-connection",
            format!(
                "calls hang instead of failing, because the descriptor is kept open by {}",
                keepers.join(", ")
            ),
        ));
        explanation.remedy.extend(abort_connection(case, device, WHEN));
    } else {
        explanation.evidence.push(Note::new(
            "fuse-connection",
            "the connection is closed, so every call fails at once with ENOTCONN",
        ));
        explanation.remedy.extend(restage::stop_pods(case, WHEN));
    }
    if let Some(pid) = snapshot.filesystems.get(&device).and_then(|found| found.left_with.first()) {
        let text = format!(
            "the node no longer has the mount, and {} is left with it; a container that restarts gets the directory without the volume",
            words::process(snapshot, *pid)
        );
        explanation.evidence.push(Note::new("lost-mount", text));
    }
    explanation.remedy.extend(restage::detach(case, connections(case).map(|(device, _)| device), WHEN));
    Some(explanation)
}

fn never_initialized(case: &Case) -> Option<Explanation> {
    let (device, _) = case.filesystem()?;
    let (snapshot, connection) = (case.snapshot, connection_of(case, device)?);
    // The driver mounts, and passes the descriptor on to whoever should serve.
    let is_driver =
        |pid: &&u32| snapshot.processes.get(pid).is_some_and(|process| process.role == Some(Role::Driver));
    let others: Vec<_> = connection.holders.iter().filter(|pid| !is_driver(pid)).collect();
    let holder = match (&connection.holders[..], &others[..]) {
        ([only], _) | (_, &[only]) => Some(*only),
        _ => None,
    };
    let process = holder.and_then(|pid| snapshot.processes.get(&pid));
    let (name, number) = (holder.map(|pid| words::process(snapshot, pid)), device.0);
    let mut explanation = basis(case, device, "")?;

    // No other request is sent before INIT is answered, so one that has been read is INIT.
    let (state, link) = if connection.unanswered > 0 {
        let daemon = name.map_or(format!("The daemon of FUSE connection {number}"), |name| {
            format!("{name}, the daemon of FUSE connection {number},")
        });
        let candidates =
            holder.into_iter().chain(others.iter().map(|pid| **pid).filter(|_| holder.is_none()));
        explanation
            .remedy
            .extend(candidates.take(SHOWN_HOLDERS).flat_map(|pid| look_at_back_end(snapshot, pid)));
        explanation.evidence.extend(holder.into_iter().flat_map(|pid| peer::evidence(snapshot, pid)));
        explanation.evidence.extend(daemon_stacks(process.and_then(|process| process.detail.as_deref())));
        (
            format!("{daemon} is starting, and is stuck: it has read INIT and has not answered"),
            "its daemon has read INIT and has not answered",
        )
    } else {
        let held = name
            .map(|name| format!(": {name} holds its descriptor, and has not read INIT"))
            .unwrap_or_default();
        let pod = process
            .and_then(|process| process.pod.as_ref())
            .or_else(|| case.uses().find_map(|each| each.pod.as_ref()));
        let advice =
            "See why the daemon or its sidecar has not started. The blocked calls continue once it starts.";
        explanation.remedy.extend(pod.and_then(|pod| remedies::kubectl("describe pod", pod, advice)));
        (
            format!("No daemon has started to serve FUSE connection {number}{held}"),
            "no daemon has read its INIT",
        )
    };
    let stopped =
        holder.filter(|_| process.is_some_and(|process| process.state == Some(ThreadState::Stopped)));
    explanation.remedy.splice(..0, stopped.map(|pid| halted::resume(snapshot, pid, "daemon")));
    explanation.remedy.extend(abort_connection(case, device, "Only if the daemon cannot be made to start"));
    Some(Explanation {
        summary: format!("{state}. {}.", words::who_waits(case)),
        culprit: holder.map(|pid| words::culprit(snapshot, pid)),
        last_link: Some(Note::new("fuse-daemon", link)),
        ..explanation
    })
}

fn root_fails(case: &Case) -> Option<Explanation> {
    let (_, filesystem) = case.filesystem()?;
    let Breakage::RootFails(errno) = filesystem.broken?.how else { return None };
    let daemon = filesystem.fuse.as_ref().and_then(|connection| connection.daemon);
    let culprit = daemon.map(|daemon| words::culprit(case.snapshot, daemon.pid));
    stale::explain(case, format!("its daemon answers {errno} for the mount's root"), culprit)
}
