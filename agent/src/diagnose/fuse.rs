//! The five FUSE causes.

use super::{
    Explanation, PATIENCE,
    case::Case,
    fuse_progress::{self, Work},
    remedies, restage, words,
};
use crate::model::{
    Culprit, Device, Ending, HumanDuration, Note, Remedy, Role, Snapshot, ThreadState, plural,
    snapshot::{DaemonClue, FuseConnection, Process, ProcessDetail},
};

/// Frames in which a daemon asks the kernel to drop cached data, which can wait for one of its own requests.
pub const INVALIDATES: &[&str] = &["fuse_reverse_inval", "fuse_notify"];

const IF_STORE_IS_LOST: &str = "If the fault is not the back end's, or that will not come back";
const SHOWN_STACKS: usize = 3;
const SHOWN_HOLDERS: usize = 3;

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
            end_debugger(snapshot, tracer),
        ),
        (state, _) => (
            if state == ThreadState::Traced { "is stopped by a debugger" } else { "is stopped by a signal" }
                .to_owned(),
            resume(snapshot, pid),
        ),
    };
    let mut explanation = basis(case, device, &state)?;
    explanation.evidence.extend(daemon_stacks(detail).take(1));
    Some(Explanation { remedy: vec![remedy], ..explanation })
}

fn resume(snapshot: &Snapshot, pid: u32) -> Remedy {
    remedies::on_node(
        snapshot,
        format!("kill -CONT {pid}"),
        "Continue the daemon, unless someone stopped it on purpose.",
    )
    .about(pid)
}

/// A debugger often runs in the daemon's own pod, which must not be deleted for it.
fn end_debugger(snapshot: &Snapshot, tracer: u32) -> Remedy {
    let step = match remedies::runs_the_node(snapshot, tracer) {
        true => remedies::read_stack(snapshot, tracer, tracer),
        false => remedies::on_node(
            snapshot,
            format!("kill {tracer}"),
            "Have the debugger's user detach it. Else end the debugger.",
        )
        .risking(
            "If the debugger started the daemon, the daemon may end with it and lose what it has not stored.",
        ),
    };
    // An older snapshot does not describe the debugger, which was running all the same.
    if snapshot.processes.contains_key(&tracer) { step.about(tracer) } else { step }
}

fn thaw(snapshot: &Snapshot, pid: u32, detail: Option<&ProcessDetail>) -> Remedy {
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
    remedies::on_node(
        snapshot,
        command,
        "Thaw the daemon's cgroup. The frozen one may be a parent of this one.",
    )
    .risking("It spoils a checkpoint that someone may be taking.")
    .about(pid)
}

/// A daemon that hangs is usually waiting for its store, and goes on by itself when that is back.
fn look_at_back_end(snapshot: &Snapshot, pid: u32) -> Vec<Remedy> {
    let list = format!(
        "nsenter --target {pid} --net ss --tcp --numeric --processes | grep -F -e Peer -e pid={pid},"
    );
    let advice = "Look at the back end first. These are the daemon's connections: check the store or server behind \
                  them. If you restore it, the waiters go on and nothing is lost.";
    let pod = snapshot.processes.get(&pid).and_then(|process| process.pod.as_ref());
    let log =
        pod.and_then(|pod| remedies::pod_log(pod, "Read the daemon's log, which may say what it waits for."));
    [remedies::on_node(snapshot, list, advice).about(pid)].into_iter().chain(log).collect()
}

fn dump(snapshot: &Snapshot, pid: u32) -> Remedy {
    remedies::on_node(
        snapshot,
        format!("gcore -o /var/tmp/fuse-daemon {pid}"),
        "Save a dump for the daemon's maintainers.",
    )
    .risking("The dump holds the daemon's secrets, and is as large as its memory.")
    .about(pid)
}

fn queue_length(snapshot: &Snapshot, connection: Device) -> Remedy {
    let command = format!("cat /sys/fs/fuse/connections/{}/waiting", connection.0);
    remedies::on_node(
        snapshot,
        command,
        "See how many requests wait. While that number falls, the daemon is at work.",
    )
}

pub fn unresponsive(case: &Case, device: Device) -> Option<Explanation> {
    let (snapshot, connection) = (case.snapshot, connection_of(case, device)?);
    let daemon = daemon_of(snapshot, connection);
    let detail = daemon.and_then(|(_, daemon)| daemon.detail.as_deref());
    let work = fuse_progress::work(case, connection, detail);
    let progressing = matches!(work, Work::MovesData | Work::WorksOffQueue);
    let state = match work {
        Work::MovesData => "is slow to answer, and is moving data",
        Work::WorksOffQueue => "is slow, and is answering the requests that came earlier",
        Work::AnswersOthers => "answers other requests, and has left some unanswered",
        Work::None if connection.unanswered == 0 => "is not reading its requests",
        Work::None => "is not answering",
    };
    let mut explanation = basis(case, device, state)?;
    explanation
        .evidence
        .extend(connection.answers.iter().map(|answers| words::progress(answers, "request", "answered")));
    explanation
        .evidence
        .extend(detail.map(|detail| words::progress(&detail.io, "byte", "moved by the daemon")));
    explanation.evidence.extend(daemon_stacks(detail));
    let abort = restage::abort(case, device, IF_STORE_IS_LOST);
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
    let stack = own.map(|wait| remedies::read_stack(snapshot, pid, wait.tids[0]));
    let abort = restage::abort(case, device, "Since a deadlock does not end by itself");
    Some(Explanation {
        remedy: stack.into_iter().chain([dump(snapshot, pid)]).chain(abort).collect(),
        ..explanation
    })
}

pub fn gone(case: &Case, device: Device) -> Option<Explanation> {
    let (snapshot, connection) = (case.snapshot, connection_of(case, device)?);
    let state = match (&connection.death, connection.last_server) {
        (Some(death), _) => {
            format!("{} {} ago", death.ending, HumanDuration(snapshot.clock.now - death.time))
        }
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
        explanation.remedy.extend(restage::abort(case, device, WHEN));
    } else {
        explanation.summary =
            explanation.summary.replace("No thread waits yet", "Every call on it fails with ENOTCONN");
        explanation.evidence.push(Note::new(
            "fuse-connection",
            "the connection is closed, so every call fails at once with ENOTCONN",
        ));
        explanation.remedy.extend(restage::stop_pods(case, WHEN));
    }
    if let Some(pid) = snapshot.filesystems.get(&device).and_then(|found| found.left_with.first()) {
        let text = format!(
            "the node no longer has the mount, and {} is left with it; a container that restarts gets the bare directory",
            words::process(snapshot, *pid)
        );
        explanation.evidence.push(Note::new("lost-mount", text));
    }
    explanation.remedy.extend(restage::detach(case, device, WHEN));
    Some(explanation)
}

fn why_it_ended(snapshot: &Snapshot, connection: &FuseConnection, daemon: Option<&Culprit>) -> Remedy {
    if connection.death.as_ref().is_some_and(|death| death.ending == Ending::OutOfMemory) {
        return remedies::kernel_log(
            snapshot,
            &"oom-kill".into(),
            "See which memory limit killed the daemon, and raise it.",
        );
    }
    let advice = "Find out why the daemon ended, or it will end again. It may have lost its store or server.";
    let in_pod = daemon.and_then(|daemon| remedies::pod_log(daemon.pod.as_ref()?, advice));
    let name = daemon.and_then(|daemon| daemon.comm.clone()).unwrap_or("fuse".into());
    in_pod.unwrap_or_else(|| {
        remedies::on_node(snapshot, format!("journalctl --since=-1h | grep -F -e {}", name.quoted()), advice)
    })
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
        let advice = "See why the daemon or its sidecar has not started. The waiters go on once it does.";
        explanation.remedy.extend(pod.and_then(|pod| remedies::kubectl("describe pod", pod, advice)));
        (
            format!("No daemon has started to serve FUSE connection {number}{held}"),
            "no daemon has read its INIT",
        )
    };
    let stopped =
        holder.filter(|_| process.is_some_and(|process| process.state == Some(ThreadState::Stopped)));
    explanation.remedy.splice(..0, stopped.map(|pid| resume(snapshot, pid)));
    explanation.remedy.extend(restage::abort(case, device, "Only if the daemon cannot be made to start"));
    Some(Explanation {
        summary: format!("{state}. {}.", case.who_waits()),
        culprit: holder.map(|pid| words::culprit(snapshot, pid)),
        last_link: Some(Note::new("fuse-daemon", link)),
        ..explanation
    })
}
