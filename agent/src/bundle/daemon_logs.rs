//! Says where a daemon's log is. No log is ever opened.

use crate::model::{DaemonLog, DaemonProfile, Text, redact};

/// `streams` are the targets of the daemon's standard output and error, where they could be read.
pub fn places(profile: &DaemonProfile, streams: [Option<Text>; 2]) -> Vec<DaemonLog> {
    let log = |kind: &str, place| DaemonLog { kind: kind.to_owned(), place };
    let mut logs = Vec::from_iter(redact::log_argument(&profile.args).map(|path| log("argument", path)));
    let starts = |stream: &Text, start: &str| stream.as_bytes().starts_with(start.as_bytes());
    let any_starts = |start| streams.iter().flatten().any(|stream| starts(stream, start));
    for (kind, stream) in ["stdout", "stderr"].into_iter().zip(&streams) {
        let file = stream.clone().filter(|stream| starts(stream, "/") && !starts(stream, "/dev/"));
        logs.extend(file.map(|path| log(kind, path)));
    }
    // A daemon in the background has closed its streams. Its container's log still has its start, and its driver.
    let is_last_resort = logs.is_empty();
    match &profile.pod {
        Some(pod) if is_last_resort || any_starts("pipe:") || any_starts("/dev/pts/") => {
            let container = profile
                .container
                .as_ref()
                .map_or("--all-containers".to_owned(), |name| format!("-c {}", name.quoted()));
            let place = match pod.namespace.as_ref().zip(pod.name.as_ref()) {
                Some((namespace, name)) => {
                    format!("kubectl logs -n {} {} {container}", namespace.quoted(), name.quoted())
                }
                None => format!("/var/log/pods/*_{}/", pod.uid),
            };
            logs.push(log("container", place.into()));
        }
        None if is_last_resort || any_starts("socket:") => {
            logs.push(log("journal", format!("journalctl --boot _PID={}", profile.pid).into()));
        }
        _ => {}
    }
    logs
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Pod;

    #[test]
    fn the_streams_and_the_pod_decide() {
        let pod = Pod { namespace: Some("csi".into()), name: Some("node-1".into()), ..Pod::unnamed("u-1") };
        let shown = |pod: Option<&Pod>, streams: [&str; 2]| {
            let profile = DaemonProfile {
                pid: 7,
                pod: pod.cloned(),
                container: Some("fs".into()),
                ..Default::default()
            };
            let logs = places(&profile, streams.map(|stream| Some(stream.into())));
            logs.iter().map(|log| format!("{} {}", log.kind, log.place)).collect::<Vec<_>>()
        };
        assert_eq!(shown(Some(&pod), ["pipe:[1]"; 2]), ["container kubectl logs -n csi node-1 -c fs"]);
        assert_eq!(shown(Some(&pod), ["/dev/null", "/log"]), ["stderr /log"]);
        assert_eq!(shown(None, ["/log", "socket:[1]"]), ["stdout /log", "journal journalctl --boot _PID=7"]);
    }
}
