//! Explains a server that does not answer, whatever its protocol.

use crate::{
    backend::api::{Case, Explanation, Rule},
    diagnose::{remedies, restage, words},
    model::{Cause, Culprit, Endpoint, Note, Remedy, Root, Snapshot, Text, snapshot::Server},
};

pub static UNREACHABLE: Rule = Rule { cause: Cause::ServerUnreachable, explain: unreachable };
pub static RECONNECTING: Rule = Rule { cause: Cause::ServerUnreachable, explain: reconnecting };

pub const IF_LOST: &str = "If the server will not come back";

pub fn blame(server: Text) -> Option<Culprit> {
    Some(Culprit { server: Some(server), ..Culprit::default() })
}

/// Gives what every explanation of a server has: the server as culprit, and the state of the connection.
pub fn basis(snapshot: &Snapshot, server: &Server) -> Explanation {
    let state = if server.connected {
        "the connection is established"
    } else {
        "the client has no connection, and keeps trying"
    };
    let evidence = [words::progress(&server.replies, "answer", "received"), Note::new("connection", state)];
    let process = server.pid.map(|pid| words::culprit(snapshot, pid)).unwrap_or_default();
    Explanation {
        evidence: evidence.into_iter().chain(words::log_lines(&server.kernel_log)).collect(),
        culprit: Some(Culprit {
            server: Some(server.endpoint.address.clone()),
            protocol: Some(server.protocol.clone()),
            port: server.endpoint.port.as_str().parse().ok().filter(|port| *port != 0),
            ..process
        }),
        ..Explanation::default()
    }
}

/// Tests the very port that is in use, from the network that it is used from.
pub fn test_port(case: &Case, server: &Server) -> Remedy {
    const RESTORE: &str =
        "If you restore the server or the route to it, the blocked calls continue and nothing is lost.";
    let (snapshot, Endpoint { address, port, .. }) = (case.snapshot, &server.endpoint);
    let description = case.catalog.named(server.protocol.as_str());
    let port = match port.as_str() {
        "" | "0" => description.and_then(|found| found.usual_port).map(|port| Text::from(port.to_string())),
        _ => Some(port.clone()),
    };
    let Some(port) = port.filter(|_| server.transport.as_ref().is_none_or(|transport| transport == "tcp"))
    else {
        return remedies::kernel_log(
            snapshot,
            address,
            &format!("Read what the kernel says of the server. {RESTORE}"),
        );
    };
    let service = description.map(|found| format!("{} ", found.title)).unwrap_or_default();
    let enter = server.namespace_pid.map(|pid| format!("nsenter --target {pid} --net ")).unwrap_or_default();
    let connect = Text::from(format!(": </dev/tcp/{}/{}", address.quoted(), port.quoted()));
    let command = format!("{enter}timeout 5 bash -c {} && echo open", connect.quoted());
    let advice =
        format!("Test the server's port. If it is open, the {service}service behind it hangs. {RESTORE}");
    Remedy { pid: server.namespace_pid, ..remedies::on_node(snapshot, command, advice) }
}

fn unreachable(case: &Case) -> Option<Explanation> {
    let Root::Server(endpoint) = &case.root else { return None };
    let (snapshot, address) = (case.snapshot, &endpoint.address);
    let server = snapshot.server(endpoint)?;
    let mut explanation = basis(snapshot, server);
    if server.namespace_abandoned {
        let text = format!(
            "no process is left in network namespace {}, in which the mount was made",
            endpoint.net_ns
        );
        explanation.evidence.insert(0, Note::new("network-namespace", text));
        explanation.summary = format!(
            "The mount was made in the network namespace of a pod that has gone, so the mount cannot reach {address}, even if that server is healthy. {}.",
            words::who_waits(case)
        );
        explanation.last_link =
            Some(Note::new("network-namespace", "the pod whose network leads to the server has gone"));
        let advice = "Confirm that no process has that namespace. To prevent this, run the driver with hostNetwork: true.";
        let look = remedies::on_node(snapshot, "lsns --type net", advice);
        let remedy =
            [look].into_iter().chain(restage::force(case, "Since this mount cannot recover")).collect();
        return Some(Explanation { culprit: None, remedy, ..explanation });
    }
    explanation.summary = format!("Server {address} is not answering. {}.", words::who_waits(case));
    explanation.remedy = [test_port(case, server)].into_iter().chain(restage::force(case, IF_LOST)).collect();
    Some(explanation)
}

/// Explains a network filesystem whose connection the agent cannot read. The stack is the evidence.
fn reconnecting(case: &Case) -> Option<Explanation> {
    let (device, filesystem) = case.filesystem()?;
    let advice = "Read what the kernel says of the server, and restore the server or the route to it.";
    Some(Explanation {
        summary: format!(
            "{} is waiting to reach its server. {}.",
            words::filesystem(case, device),
            words::who_waits(case)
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
