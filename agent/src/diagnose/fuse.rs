//! The five FUSE causes.

use super::{Explanation, PATIENCE, case::Case, remedies, words};
use crate::model::{
    Device, Ending, Note, Remedy, Role, Snapshot, Span, ThreadState, plural,
    snapshot::{DaemonClue, FuseConnection, Process, ProcessDetail},
};

/// Frames in which a daemon asks the kernel to drop cached data, which can wait for one of its own requests.
pub const INVALIDATES: &[&str] = &["fuse_reverse_inval", "fuse_notify"];

/// Below this a daemon is only logging and polling.
const WORKING_BYTES_PER_SECOND: f64 = 4096.0;
/// What reading a small request and answering it adds to a daemon's I/O.
const BYTES_PER_REQUEST: u64 = 512;
const SHOWN_STACKS: usize = 3;

fn daemon_of<'a>(snapshot: &'a Snapshot, connection: &FuseConnection) -> Option<(u32, &'a Process)> {
    let pid = connection.daemon?.pid;
    Some((pid, snapshot.processes.get(&pid)?))
}

pub fn is_stopped(snapshot: &Snapshot, connection: &FuseConnection) -> bool {
    match daemon_of(snapshot, connection).and_then(|(_, daemon)| daemon.state) {
        Some(ThreadState::Stopped | ThreadState::Frozen) => true,
        // Under `strace` a daemon is caught in that state all the time, and works.
        Some(ThreadState::Traced) => connection.answers.is_none_or(|answers| answers.gain() == 0),
        _ => false,
    }
}

fn connection_of<'a>(case: &Case<'a>, device: Device) -> Option<&'a FuseConnection> {
    case.snapshot.filesystems.get(&device)?.fuse.as_ref()
}

/// What all five have in common: the daemon as culprit, the holders, and the state of the queues.
fn basis(case: &Case, device: Device, state: &str) -> Option<Explanation> {
    let (snapshot, connection) = (case.snapshot, connection_of(case, device)?);
    let pid = connection.daemon.map(|daemon| daemon.pid).or(connection.last_server);
    let subject = pid.map_or("The daemon".to_owned(), |pid| words::process(snapshot, pid));
    let mut evidence = Vec::new();
    if connection.connected {
        let oldest = connection.oldest.map(|(opcode, age)| {
            format!("; the oldest is {opcode}, sent {} ago", Span(snapshot.clock.now - age.since))
        });
        let text = format!(
            "{} unread, {} read and unanswered{}",
            plural(connection.unread, "request"),
            connection.unanswered,
            oldest.unwrap_or_default()
        );
        evidence.push(Note::new("fuse-requests", text));
    }
    if let Some(daemon) = connection.daemon {
        let clue = match daemon.known_by {
            DaemonClue::Replied => "it wrote the last reply",
            DaemonClue::Reading => "it reads the connection's descriptor",
            DaemonClue::OnlyHolder => "it alone holds the connection's descriptor",
        };
        evidence
            .push(Note::new("process-state", format!("{subject} {state}; it is the daemon because {clue}")));
    }
    let how = |holder| {
        if Some(holder) == pid { "serves the connection" } else { "holds a descriptor of the connection" }
    };
    Some(Explanation {
        summary: format!(
            "{subject}{} {state}. {}.",
            if pid.is_some() {
                format!(", the daemon of FUSE connection {},", device.0)
            } else {
                format!(" of FUSE connection {}", device.0)
            },
            case.who_waits()
        ),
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

pub fn stopped(case: &Case, device: Device) -> Option<Explanation> {
    let snapshot = case.snapshot;
    let (pid, daemon) = daemon_of(snapshot, connection_of(case, device)?)?;
    let detail = daemon.detail.as_deref();
    let (state, remedy) = match (daemon.state?, detail.and_then(|detail| detail.tracer)) {
        (ThreadState::Frozen, _) => ("is in a frozen cgroup".to_owned(), thaw(snapshot, pid, detail)),
        (ThreadState::Traced, Some(tracer)) => (
            format!("is stopped by a debugger, {}", words::process(snapshot, tracer)),
            remedies::on_node(
                snapshot,
                format!("kill {tracer}"),
                "Ends the debugging session, which lets the daemon run on.",
            ),
        ),
        (state, _) => (
            if state == ThreadState::Traced { "is stopped by a debugger" } else { "is stopped by a signal" }
                .to_owned(),
            remedies::on_node(
                snapshot,
                format!("kill -CONT {pid}"),
                "None, unless someone stopped it on purpose.",
            ),
        ),
    };
    let mut explanation = basis(case, device, &state)?;
    explanation.evidence.extend(daemon_stacks(detail).take(1));
    Some(Explanation { remedy: vec![remedy], ..explanation })
}

fn thaw(snapshot: &Snapshot, pid: u32, detail: Option<&ProcessDetail>) -> Remedy {
    let risk = "Resumes a container that someone paused, perhaps for a checkpoint. The frozen cgroup may be a parent of this one.";
    let command = match detail {
        Some(detail)
            if !detail.stacks.iter().any(|(_, stack)| {
                stack.has(&["get_signal", "do_freezer_trap"]) && !stack.has(&["refrigerator"])
            }) =>
        {
            format!("echo THAWED > /sys/fs/cgroup/freezer{}/freezer.state", detail.cgroup.quoted())
        }
        Some(detail) => format!("echo 0 > /sys/fs/cgroup{}/cgroup.freeze", detail.cgroup.quoted()),
        None => format!("cat /proc/{pid}/cgroup"),
    };
    remedies::on_node(snapshot, command, risk)
}

pub fn unresponsive(case: &Case, device: Device) -> Option<Explanation> {
    let (snapshot, connection) = (case.snapshot, connection_of(case, device)?);
    let daemon = daemon_of(snapshot, connection);
    let detail = daemon.and_then(|(_, daemon)| daemon.detail.as_deref());
    let answers = connection.answers.map_or(0, |answers| answers.gain());
    let is_working = detail.is_some_and(|detail| {
        let own_bytes =
            detail.io.gain().saturating_sub(BYTES_PER_REQUEST * (answers + u64::from(connection.unanswered)));
        own_bytes as f64 > WORKING_BYTES_PER_SECOND * detail.io.window().as_secs_f64().max(0.5)
    });
    // While it answers others, the data may all be theirs.
    let oldest = case
        .waits
        .iter()
        .find_map(|wait| wait.obstacle.request)
        .or(connection.oldest.map(|(opcode, _)| opcode));
    let is_working = is_working && (answers == 0 || oldest.is_none_or(|opcode| opcode.moves_data()));
    let progressing = is_working || (answers > 0 && case.lasted() < PATIENCE);
    let state = match () {
        () if is_working => "is slow to answer, and is moving data",
        () if progressing => "is slow to answer, and is answering other requests",
        () if answers > 0 => "answers other requests, and has left some unanswered",
        () if connection.unanswered == 0 => "is not reading its requests",
        () => "is not answering",
    };
    let mut explanation = basis(case, device, state)?;
    explanation
        .evidence
        .extend(connection.answers.iter().map(|answers| words::progress(answers, "request", "answered")));
    explanation
        .evidence
        .extend(detail.map(|detail| words::progress(&detail.io, "byte", "moved by the daemon")));
    explanation.evidence.extend(daemon_stacks(detail));
    let logs = daemon.and_then(|(_, daemon)| {
        remedies::kubectl(
            "logs --all-containers --tail=100",
            daemon.pod.as_ref()?,
            "None. Its log may say what it waits for.",
        )
    });
    let remedy = match daemon {
        Some((pid, _)) if progressing => {
            vec![remedies::on_node(
                snapshot,
                format!("mountwatch why {pid}"),
                "None. Wait and look again: interrupting it can lose the data that it is writing.",
            )]
        }
        Some((pid, _)) => {
            let dump = remedies::on_node(
                snapshot,
                format!("gcore -o /var/tmp/fuse-daemon {pid}"),
                "Keeps the evidence. The dump holds the daemon's secrets, and is as large as its memory.",
            );
            vec![logs.unwrap_or(dump), remedies::abort(snapshot, device)]
        }
        None => vec![remedies::abort(snapshot, device)],
    };
    Some(Explanation { progressing, remedy, ..explanation })
}

pub fn deadlock(case: &Case, device: Device) -> Option<Explanation> {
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
    let mut abort = remedies::abort(snapshot, device);
    abort.risk += " SIGKILL may do nothing.";
    Some(Explanation { remedy: vec![abort], ..explanation })
}

pub fn gone(case: &Case, device: Device) -> Option<Explanation> {
    let (snapshot, connection) = (case.snapshot, connection_of(case, device)?);
    let state = match (&connection.death, connection.last_server) {
        (Some(death), _) => format!("{} {} ago", death.ending, Span(snapshot.clock.now - death.time)),
        (None, Some(_)) => "no longer serves it".to_owned(),
        (None, None) => "is gone, and its end was not observed".to_owned(),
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
        let unreaped = zombie.map(|zombie| {
            format!("; it is a zombie that {} has not reaped", words::process(snapshot, zombie.parent))
        });
        explanation.evidence.push(Note::new(
            "process-exit",
            format!("{} {state}{}", death.process, unreaped.unwrap_or_default()),
        ));
    }
    if connection.connected {
        let keepers: Vec<_> =
            connection.holders.iter().take(3).map(|pid| words::process(snapshot, *pid)).collect();
        explanation.evidence.push(Note::new(
            "fuse-connection",
            format!(
                "calls hang instead of failing, because the descriptor is kept open by {}",
                keepers.join(", ")
            ),
        ));
        explanation.remedy.push(remedies::abort(snapshot, device));
    } else {
        explanation.summary =
            explanation.summary.replace("No thread waits yet", "Every call on it fails with ENOTCONN");
        explanation.evidence.push(Note::new(
            "fuse-connection",
            "the connection is closed, so every call fails at once with ENOTCONN",
        ));
    }
    explanation.remedy.extend(remedies::mount_again(snapshot, device));
    Some(explanation)
}

pub fn never_initialized(case: &Case, device: Device) -> Option<Explanation> {
    let (snapshot, connection) = (case.snapshot, connection_of(case, device)?);
    // The driver mounts, and passes the descriptor on to whoever should serve.
    let is_driver =
        |pid: &&u32| snapshot.processes.get(pid).is_some_and(|process| process.role == Some(Role::Driver));
    let others: Vec<_> = connection.holders.iter().filter(|pid| !is_driver(pid)).collect();
    let holder = match (&connection.holders[..], &others[..]) {
        ([only], _) | (_, &[only]) => Some(*only),
        _ => None,
    };
    let held = holder
        .map(|pid| {
            format!(": {} holds its descriptor, and has not answered INIT", words::process(snapshot, pid))
        })
        .unwrap_or_default();
    let pod = holder
        .and_then(|pid| snapshot.processes.get(&pid)?.pod.as_ref())
        .or_else(|| case.uses().find_map(|each| each.pod.as_ref()));
    let inspect = pod.and_then(|pod| {
        remedies::kubectl(
            "describe pod",
            pod,
            "None. It shows why the daemon or its sidecar has not started.",
        )
    });
    Some(Explanation {
        summary: format!(
            "No daemon has started to serve FUSE connection {}{held}. {}.",
            device.0,
            case.who_waits()
        ),
        culprit: holder.map(|pid| words::culprit(snapshot, pid)),
        last_link: Some(Note::new("fuse-daemon", "no daemon has answered its INIT")),
        remedy: inspect.into_iter().chain([remedies::abort(snapshot, device)]).collect(),
        ..basis(case, device, "")?
    })
}
