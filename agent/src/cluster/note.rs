//! Writes the note of an Event. Tenants can read their pods' Events, so a note names nothing of another namespace.

use super::{clues::Clues, screen::Screen};
use crate::model::{Cause, Culprit, Incident, Pod, node_status::MORE, plural, view};

const MAX_BYTES: usize = 1024;
const MAX_CULPRIT_BYTES: usize = 400;
const MAX_SOURCE_BYTES: usize = 160;
const MAX_KUBELET_BYTES: usize = 400;

/// Returns the cause in camel case, such as `FuseDaemonStopped`.
pub fn reason(cause: Cause) -> String {
    let capitalised = |word: &str| word[..1].to_uppercase() + &word[1..];
    cause.to_string().split('-').map(capitalised).collect()
}

/// Writes the note for a pod, or for the Node if `pod` is `None`. The Node's Events are in `default`, so they name no
/// pod.
pub fn warning(incident: &Incident, pod: Option<&Pod>, clues: &Clues) -> String {
    let diagnosis = &incident.diagnosis;
    let namespace = pod.and_then(|pod| pod.namespace.as_ref());
    let is_foreign = |other: &Pod| namespace.is_none() || other.namespace.as_ref() != namespace;
    let culprit = match diagnosis.culprit.clone() {
        Some(culprit) if culprit.pod.as_ref().is_some_and(is_foreign) => {
            let process = view::culprit(&Culprit { pod: None, container: None, ..culprit });
            format!("{process} in a pod of another namespace")
        }
        Some(culprit) => view::culprit(&culprit),
        None => "not known".to_owned(),
    };
    let screen = Screen::new(diagnosis, namespace);
    let culprit = screen.pass(&culprit);
    let ask = match pod.and_then(|pod| pod.name.as_ref().zip(namespace)) {
        Some((name, namespace)) => format!("pod/{namespace}/{name}"),
        None => format!("node/{}", incident.node),
    };
    let blocked = match pod {
        None => format!(
            " Blocked: {}; {} affected.",
            view::list(&diagnosis.blocked, 3),
            plural(diagnosis.pods.len(), "pod")
        ),
        Some(_) => String::new(),
    };
    // A call on a staging directory is for this pod only if the incident has no other volume.
    let is_own_call = pod.is_some_and(|pod| {
        clues.owner.as_ref().map_or(diagnosis.volumes.len() <= 1, |owner| *owner == pod.uid)
    });
    let end = format!(
        "{} Culprit: {}.{blocked}{MORE}{ask}",
        describe(clues, &screen, is_own_call),
        cut(&culprit, MAX_CULPRIT_BYTES)
    );
    let start = format!("{}: {}", diagnosis.cause, screen.pass(&diagnosis.summary));
    cut(&(cut(&start, MAX_BYTES.saturating_sub(end.len())) + &end), MAX_BYTES)
}

fn describe(clues: &Clues, screen: &Screen, is_own_call: bool) -> String {
    let errno = clues.errno.map(|errno| format!(" Error: {errno}."));
    let source = clues.source.as_ref().filter(|_| is_own_call).map(|source| {
        format!(" Source: {}.", cut(&screen.pass_source(&source.to_string()), MAX_SOURCE_BYTES))
    });
    // The message is from the pod's own Events, so it needs no screening. Its reason comes last, after long paths.
    let kubelet = clues.kubelet_message.as_ref().map(|message| {
        let message = message.to_string();
        let start = message.ceil_char_boundary(message.len().saturating_sub(MAX_KUBELET_BYTES));
        format!(" Kubelet says: \"{}{}\".", if start > 0 { "..." } else { "" }, &message[start..])
    });
    [errno, source, kubelet].into_iter().flatten().collect()
}

pub fn recovery(cause: Cause, lasts: bool, pod: Option<&Pod>) -> String {
    let news = match (lasts, pod) {
        (false, _) => "the fault is over",
        (true, Some(_)) => "this pod is no longer affected",
        (true, None) => "kubelet and the runtime are no longer blocked, but the fault continues",
    };
    format!("{cause}: {news}.")
}

pub fn abandonment(cause: Cause) -> String {
    format!("{cause}: nothing waits any more, but nothing has shown that the volume works.")
}

fn cut(text: &str, most: usize) -> String {
    if text.len() <= most {
        return text.to_owned();
    }
    format!("{}...", &text[..text.floor_char_boundary(most.saturating_sub(3))])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Errno;
    use serde_json::json;

    fn warning(incident: &Incident, pod: Option<&Pod>) -> String {
        super::warning(incident, pod, &Clues::default())
    }

    fn incident(summary: &str) -> Incident {
        let pod = |namespace: &str, name: &str| json!({"uid": format!("uid-{name}"), "namespace": namespace, "name": name});
        serde_json::from_value(json!({
            "time": "", "node": "node1", "id": "1", "state": "open", "since": "", "age_ms": 1,
            "age_is_lower_bound": false, "severity": "critical", "progressing": false,
            "cause": "fuse-daemon-stopped", "summary": summary,
            "culprit": {"pid": 7, "comm": "juicefs", "pod": pod("storage", "mounter"), "container": "daemon"},
            "holders": [], "victim_count": 0, "victims": [], "blocked": ["kubelet"],
            "pods": [pod("shop", "web"), pod("bank", "ledger"), pod("bank", "ledger-1")],
            "volumes": [{"pvc": "vault", "pvc_namespace": "bank"}],
            "chain": [], "evidence": [], "remedy": [], "trace_ids": [],
        }))
        .unwrap()
    }

    #[test]
    fn a_note_names_nothing_of_another_namespace() {
        let incident = incident(
            "shop/web and bank/ledger-1 wait for bank/vault at /k/pods/uid-ledger/x, /k/pods/uid-else/x and /k/pods/uid-web/x.",
        );
        assert_eq!(
            warning(&incident, incident.diagnosis.pods.first()),
            "fuse-daemon-stopped: shop/web and <hidden> wait for <hidden> at <hidden>, <hidden> and \
             /k/pods/uid-web/x. Culprit: juicefs (pid 7) in a pod of another namespace. More: kubectl mountwatch why pod/shop/web"
        );
        let on_node = warning(&incident, None);
        assert!(on_node.contains("Blocked: kubelet; 3 pods") && !on_node.contains("web"), "{on_node}");
    }

    #[test]
    fn paths_and_sources_are_shown_only_where_they_cannot_be_another_tenants() {
        const PLACES: &str = "nfs from srv:/bank-vault, //srv/bank, /mnt/bank, /dev/sda and I/O";
        let mut incident = incident(&format!("{PLACES} (else/web, uid-ledger, /k/pods/uid-else/x)."));
        let own = incident.diagnosis.pods[0].clone();
        incident.diagnosis.culprit = Some(Culprit { server: Some("srv:/bank".into()), ..Culprit::default() });
        let note = warning(&incident, Some(&own));
        assert!(
            note.contains("srv:<hidden>, //srv/<hidden>, <hidden>, /dev/sda and I/O (<hidden>, <hidden>, <hidden>). Culprit: server srv:<hidden>."),
            "{note}"
        );

        incident.diagnosis.pods.truncate(1);
        incident.diagnosis.volumes.clear();
        let note = warning(&incident, Some(&own));
        assert!(note.contains(PLACES) && !note.contains("else"), "{note}");
    }

    #[test]
    fn a_foreign_culprits_uid_is_hidden_inside_any_word() {
        let mut incident = incident("It is frozen with /kubepods/poduid-mounter/1.");
        incident.diagnosis.pods.truncate(1);
        incident.diagnosis.volumes.clear();
        let note = warning(&incident, incident.diagnosis.pods.first());
        assert!(note.contains("frozen with <hidden>. Culprit"), "{note}");
    }

    #[test]
    fn a_long_summary_gives_way_to_the_culprit() {
        let incident = incident(&"é".repeat(2000));
        let note = warning(&incident, incident.diagnosis.pods.first());
        assert!(note.len() <= MAX_BYTES && note.contains("... Culprit: juicefs"), "{note}");
        assert_eq!(reason(incident.diagnosis.cause), "FuseDaemonStopped");
    }

    #[test]
    fn an_unknown_cause_gives_the_errno_the_source_and_kubelets_words() {
        let mut incident = incident(&"long ".repeat(400));
        (incident.diagnosis.cause, incident.diagnosis.culprit) = (Cause::Unknown, None);
        let own = incident.diagnosis.pods[0].clone();
        let note = |incident: &Incident, owner: &str, source: &str| {
            let clues = Clues {
                errno: Some(Errno(libc::EIO)),
                source: Some(source.into()),
                owner: Some(owner.to_owned()),
                kubelet_message: Some(format!("{} input/output error", "/path".repeat(200)).into()),
            };
            super::warning(incident, Some(&own), &clues)
        };
        for (source, shown) in [
            ("srv:/bank vault", "srv:<hidden>"),
            ("bank-bucket", "<hidden>"),
            ("/dev/mapper/bank", "<hidden>"),
        ] {
            let note = note(&incident, &own.uid, source);
            assert!(
                note.contains(&format!("... Error: EIO. Source: {shown}. Kubelet says: \"...")),
                "{note}"
            );
            assert!(note.contains("input/output error\".") && note.len() <= MAX_BYTES, "{note}");
        }

        incident.diagnosis.pods.truncate(1);
        incident.diagnosis.volumes.clear();
        assert!(note(&incident, &own.uid, "srv:/shop").contains("Source: srv:/shop."));
        assert!(!note(&incident, "uid-else", "srv:/bank").contains("bank"));
    }
}
