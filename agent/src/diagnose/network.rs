//! Servers that do not answer, and mounts on which every call fails at once.

use super::{Explanation, case::Case, remedies, restage, trail::Link, words};
use crate::model::{
    Culprit, Device, Endpoint, Note, Remedy, Snapshot, Text,
    snapshot::{Breakage, Server, Wait},
};
use std::time::Duration;

const IF_LOST: &str = "If the server will not come back";
const USUAL_PORT: &str = "2049";
/// A server's usual 90 s, and the client's longest pause between two tries.
const GRACE_PERIOD: Duration = Duration::from_secs(105);

/// Whether the server has answered the call with "try again later".
pub fn is_put_off(wait: &Wait) -> bool {
    wait.obstacle.server.is_none() && wait.stack.has(&["nfs4_handle_exception", "nfs4_delay"])
}

fn blame(server: Text) -> Option<Culprit> {
    Some(Culprit { server: Some(server), ..Culprit::default() })
}

fn server_of<'a>(snapshot: &'a Snapshot, endpoint: &Endpoint) -> Option<&'a Server> {
    snapshot.servers.iter().find(|server| server.endpoint == *endpoint)
}

/// What all three have in common: the server as culprit, and the state of the connection.
fn basis(server: &Server) -> Explanation {
    let state = if server.connected {
        "the connection is established"
    } else {
        "the client has no connection, and keeps trying"
    };
    let evidence = [words::progress(&server.replies, "answer", "received"), Note::new("connection", state)];
    Explanation {
        evidence: evidence.into_iter().chain(words::log_lines(&server.kernel_log)).collect(),
        culprit: blame(server.endpoint.address.clone()),
        ..Explanation::default()
    }
}

/// Tests the very port that the mount uses, from its own network. A server need not run rpcbind.
fn test_port(snapshot: &Snapshot, server: &Server) -> Remedy {
    const RESTORE: &str =
        "Restore the server or the route to it, and every waiter goes on with nothing lost.";
    let Endpoint { address, port, .. } = &server.endpoint;
    if server.transport.as_ref().is_some_and(|transport| transport != "tcp") {
        return remedies::kernel_log(
            snapshot,
            address,
            &format!("Read what the kernel says of the server. {RESTORE}"),
        );
    }
    let port = if matches!(port.as_str(), "" | "0") { USUAL_PORT.into() } else { port.clone() };
    let enter = server.namespace_pid.map(|pid| format!("nsenter --target {pid} --net ")).unwrap_or_default();
    let connect = Text::from(format!(": </dev/tcp/{}/{}", address.quoted(), port.quoted()));
    let command = format!("{enter}timeout 5 bash -c {} && echo open", connect.quoted());
    let advice = format!("Test the server's port. If it is open, the NFS service behind it hangs. {RESTORE}");
    Remedy { pid: server.namespace_pid, ..remedies::on_node(snapshot, command, advice) }
}

pub fn slow(case: &Case, endpoint: &Endpoint) -> Option<Explanation> {
    let advice = "Watch the data move, and wait. A forced unmount would lose what has not been written.";
    Some(Explanation {
        summary: format!("Server {} is slow, but is answering. {}.", endpoint.address, case.who_waits()),
        progressing: true,
        remedy: vec![remedies::on_node(case.snapshot, "nfsiostat 2 3", advice)],
        ..basis(server_of(case.snapshot, endpoint)?)
    })
}

pub fn stalled(case: &Case) -> Option<Explanation> {
    let snapshot = case.snapshot;
    let endpoint = case
        .links
        .iter()
        .find_map(|link| if let Link::Server(endpoint) = link { Some(endpoint) } else { None })?;
    let mut explanation = basis(server_of(snapshot, endpoint)?);
    if !case.waits.is_empty() && case.waits.iter().all(|wait| is_put_off(wait)) {
        let advice = "Wait: after a restart, a server takes no new opens or locks for its grace period, usually 90 s. \
                      If this lasts longer, read the server's log.";
        return Some(Explanation {
            summary: format!(
                "Server {} tells these calls to try again later, as in its grace period. {}.",
                endpoint.address,
                case.who_waits()
            ),
            expected: case.lasted() < GRACE_PERIOD,
            remedy: vec![Remedy::new("dmesg | grep -i nfsd", &endpoint.address, advice)],
            ..explanation
        });
    }
    let filesystems = || case.filesystems.iter().filter_map(|device| snapshot.filesystems.get(device));
    let remote = filesystems().find(|filesystem| filesystem.server.is_some());
    let export = remote
        .and_then(|found| found.source.as_ref())
        .map(|source| format!(" for {source}"))
        .unwrap_or_default();
    explanation.evidence.extend(
        remote
            .and_then(|found| found.rpc_calls)
            .map(|calls| words::progress(&calls.writes, "write", "of this filesystem completed")),
    );
    explanation.summary = format!(
        "Server {} answers other calls, but leaves some{export} unanswered. {}.",
        endpoint.address,
        case.who_waits()
    );
    let advice = "On the server, look for what its NFS threads wait on: this export's disk may be stalled or frozen. \
                  Once that is mended, every waiter goes on with nothing lost.";
    explanation.remedy =
        vec![Remedy::new("ps -e -o pid,stat,wchan:32,comm | grep nfsd", &endpoint.address, advice)];
    explanation.remedy.extend(restage::force(case, "If the export will not come back"));
    Some(explanation)
}

pub fn unreachable(case: &Case, endpoint: &Endpoint) -> Option<Explanation> {
    let (snapshot, address) = (case.snapshot, &endpoint.address);
    let server = server_of(snapshot, endpoint)?;
    let mut explanation = basis(server);
    if server.namespace_abandoned {
        let text = format!(
            "no process is left in network namespace {}, in which the mount was made",
            endpoint.net_ns
        );
        explanation.evidence.insert(0, Note::new("network-namespace", text));
        explanation.summary = format!(
            "The mount's network namespace has lost its pod, so {address} cannot be reached from it, however healthy it is. {}.",
            case.who_waits()
        );
        explanation.last_link =
            Some(Note::new("network-namespace", "the network namespace that leads to it has lost its pod"));
        let advice = "Confirm that no process has that namespace. To prevent this, run the driver with hostNetwork: true.";
        let look = remedies::on_node(snapshot, "lsns --type net", advice);
        let remedy =
            [look].into_iter().chain(restage::force(case, "Since this mount cannot recover")).collect();
        return Some(Explanation { culprit: None, remedy, ..explanation });
    }
    explanation.summary = format!("Server {address} is not answering. {}.", case.who_waits());
    explanation.remedy =
        [test_port(snapshot, server)].into_iter().chain(restage::force(case, IF_LOST)).collect();
    Some(explanation)
}

/// A network filesystem whose transport the agent cannot read. Its stack is the evidence.
pub fn reconnecting(case: &Case, device: Device) -> Option<Explanation> {
    let filesystem = case.snapshot.filesystems.get(&device)?;
    let advice = "Read what the kernel says of the server, and restore the server or the route to it.";
    Some(Explanation {
        summary: format!(
            "{} is waiting to reach its server. {}.",
            words::filesystem(case.snapshot, device),
            case.who_waits()
        ),
        culprit: filesystem.source.clone().and_then(blame),
        evidence: case
            .waits
            .first()
            .map(|wait| Note::new("stack", words::stack(&wait.stack)))
            .into_iter()
            .collect(),
        remedy: [remedies::kernel_log(case.snapshot, &filesystem.fstype, advice)]
            .into_iter()
            .chain(restage::force(case, IF_LOST))
            .collect(),
        ..Explanation::default()
    })
}

pub fn stale(case: &Case, device: Device) -> Option<Explanation> {
    let snapshot = case.snapshot;
    let filesystem = snapshot.filesystems.get(&device)?;
    let block = snapshot.devices.get(&device);
    let (reason, culprit) = match filesystem.broken?.how {
        Breakage::RootFails(errno) => {
            let daemon = filesystem.fuse.as_ref().and_then(|fuse| fuse.daemon);
            (
                format!("its daemon answers {errno} for the mount's root"),
                daemon.map(|daemon| words::culprit(snapshot, daemon.pid)),
            )
        }
        Breakage::StaleHandle => (
            "the server no longer knows its root (ESTALE)".to_owned(),
            filesystem.server.as_ref().and_then(|server| blame(server.address.clone())),
        ),
        _ => (
            "it has shut itself down (EIO)".to_owned(),
            block.map(|block| Culprit { device: Some(block.name.clone()), ..Culprit::default() }),
        ),
    };
    const WHEN: &str = "If the calls still fail after that";
    let daemons_log = culprit
        .as_ref()
        .and_then(|culprit| culprit.pod.as_ref())
        .and_then(|pod| remedies::pod_log(pod, "Read the daemon's log, and mend what it complains of."));
    let look = daemons_log.or_else(|| {
        Some(match (block, &filesystem.source) {
            (Some(block), _) => remedies::kernel_log(snapshot, &block.name, "Read why it shut down, and mend the device."),
            (None, source) => remedies::on_node(
                snapshot,
                format!("grep -F -e {} /proc/self/mountinfo", source.as_ref()?.quoted()),
                "See what it was mounted from, and check that this still exists on the server or in the store.",
            ),
        })
    });
    let log = block.into_iter().flat_map(|block| words::log_lines(&block.kernel_log));
    Some(Explanation {
        summary: format!(
            "{} is still mounted, but calls on it fail at once: {reason}.",
            words::filesystem(snapshot, device)
        ),
        culprit,
        evidence: [Note::new("filesystem-state", reason)].into_iter().chain(log).collect(),
        remedy: look
            .into_iter()
            .chain(restage::stop_pods(case, WHEN))
            .chain(restage::detach(case, device, WHEN))
            .collect(),
        ..Explanation::default()
    })
}
