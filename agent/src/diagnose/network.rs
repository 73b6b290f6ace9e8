//! Servers that do not answer, and mounts on which every call fails at once.

use super::{Explanation, case::Case, remedies, words};
use crate::model::{Cause, Culprit, Device, Endpoint, Note, Remedy, Text, snapshot::Breakage};

const FORCE_RISK: &str = "Only if the server will not come back. Writes that it has not received are lost. A lazy unmount would only hide the hang.";

fn force_unmount(case: &Case) -> Option<Remedy> {
    let filesystems = case.filesystems.iter().filter_map(|device| case.snapshot.filesystems.get(device));
    let remote = filesystems.filter(|filesystem| filesystem.server.is_some() || case.filesystems.len() == 1);
    remedies::unmount(
        case.snapshot,
        "--force",
        remote.flat_map(|filesystem| &filesystem.mount_points),
        FORCE_RISK,
    )
}

fn blame(server: Text) -> Option<Culprit> {
    Some(Culprit { server: Some(server), ..Culprit::default() })
}

pub fn server(case: &Case, endpoint: &Endpoint) -> Option<Explanation> {
    let (snapshot, address) = (case.snapshot, &endpoint.address);
    let server = snapshot.servers.iter().find(|server| server.endpoint == *endpoint)?;
    let connection = Note::new(
        "connection",
        if server.connected {
            "the connection is established"
        } else {
            "the client has no connection, and keeps trying"
        },
    );
    let evidence = [words::progress(&server.replies, "answer", "received"), connection]
        .into_iter()
        .chain(words::log_lines(&server.kernel_log));
    let mut explanation = Explanation {
        evidence: evidence.collect(),
        culprit: blame(address.clone()),
        ..Explanation::default()
    };
    if case.cause != Cause::ServerUnreachable {
        explanation.summary = format!("Server {address} is slow, but is answering. {}.", case.who_waits());
        explanation.remedy = vec![remedies::on_node(
            snapshot,
            "nfsiostat 2 3",
            "None. Wait: a forced unmount loses what has not been written.",
        )];
        return Some(Explanation { progressing: true, ..explanation });
    }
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
        return Some(Explanation {
            culprit: None,
            remedy: force_unmount(case).into_iter().collect(),
            ..explanation
        });
    }
    let probe = remedies::on_node(
        snapshot,
        format!("rpcinfo -T tcp {} nfs", address.quoted()),
        "None. Restore the server or the route to it, and every waiter goes on with nothing lost.",
    );
    explanation.summary = format!("Server {address} is not answering. {}.", case.who_waits());
    Some(Explanation { remedy: [probe].into_iter().chain(force_unmount(case)).collect(), ..explanation })
}

/// A network filesystem whose transport the agent cannot read. Its stack is the evidence.
pub fn reconnecting(case: &Case, device: Device) -> Option<Explanation> {
    let filesystem = case.snapshot.filesystems.get(&device)?;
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
        remedy: [remedies::kernel_log(case.snapshot, &filesystem.fstype)]
            .into_iter()
            .chain(force_unmount(case))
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
    let log = block.into_iter().flat_map(|block| words::log_lines(&block.kernel_log));
    Some(Explanation {
        summary: format!(
            "{} is still mounted, but calls on it fail at once: {reason}.",
            words::filesystem(snapshot, device)
        ),
        culprit,
        evidence: [Note::new("filesystem-state", reason)].into_iter().chain(log).collect(),
        remedy: block
            .map(|block| remedies::kernel_log(snapshot, &block.name))
            .into_iter()
            .chain(remedies::mount_again(snapshot, device))
            .collect(),
        ..Explanation::default()
    })
}
