//! Finds the pods that wait for a volume according to Kubernetes. Only `why` triggers these API requests.

use crate::{
    cluster::{Cluster, Fact, PodFacts, Stage},
    gather::sources::Sources,
    model::{Question, Subject, kubelet::VolumePath, plural, waiting::WaitingPod},
    util,
};
use std::time::Duration;

/// Each pod costs one API request, and this many requests can be sent without throttling.
const MAX_PODS: usize = 20;

#[derive(Default)]
pub struct Waiting {
    pub pods: Vec<WaitingPod>,
    /// The reason why the list may be incomplete.
    pub unknown: Option<String>,
    /// The API server has not answered every request yet.
    pub is_provisional: bool,
}

/// Answers from cached data, and starts to fetch what is missing. This function does not wait.
pub fn waiting_pods(sources: &Sources, question: &Question) -> Waiting {
    let mut waiting = Waiting::default();
    let (Some(cluster), Some(max_age)) = (&sources.names.cluster, question.waiting_pods_within) else {
        return waiting;
    };
    let Some(is_asked) = pods_of(question.subject.as_ref(), cluster) else { return waiting };
    let mut starting = cluster.pods.select(|pod| pod.is_starting() && is_asked(pod));
    // Kubelet creates a pod's log directory once all its volumes are ready.
    starting.retain(|pod| {
        pod.facts.stage != Stage::New || sources.names.files.pod(&pod.facts.pod.uid).name.is_none()
    });
    starting.sort_by_key(|pod| (pod.since, pod.facts.pod.uid.clone()));
    let (clock, left_out, mut unread) = (util::clock(), starting.len().saturating_sub(MAX_PODS), 0);
    for known in starting.iter().take(MAX_PODS) {
        let (pod, since) = (&known.facts.pod, known.facts.since.unwrap_or(clock.wall_time(known.since)));
        let (events, freshness) = cluster.lookups.events(pod, max_age);
        let events = events.as_ref().map_or(&[][..], |list| &list.items);
        waiting.is_provisional |= matches!(freshness, Fact::Pending);
        match WaitingPod::find(pod, &sources.settings.node_name, since, events, clock.wall) {
            Some(found) => waiting.pods.push(found),
            None => unread += usize::from(freshness.known().is_none()),
        }
    }
    waiting.unknown = if cluster.may_not_watch_pods() {
        Some("the agent may not read this node's pods: grant the rights that the chart grants".to_owned())
    } else if unread > 0 {
        Some(format!("the agent could not get the Events of {}", plural(unread, "starting pod")))
    } else {
        let rest = plural(left_out, "more starting pod");
        (left_out > 0)
            .then(|| format!("the agent checked {MAX_PODS} pods, and not {rest}: ask about one by name"))
    };
    waiting
}

/// Waits for the API server's answers, for a command that scans only once.
pub fn await_waiting_pods(sources: &Sources, question: &Question, limit: Duration) {
    if let Some(cluster) =
        sources.names.cluster.as_ref().filter(|_| waiting_pods(sources, question).is_provisional)
    {
        cluster.settle(limit);
    }
}

/// Returns a filter for the subject's pods, or `None` if such a subject cannot have a starting pod.
fn pods_of(subject: Option<&Subject>, cluster: &Cluster) -> Option<impl Fn(&PodFacts) -> bool> {
    let subject = match subject {
        Some(Subject::Pid(_) | Subject::Incident(_)) => return None,
        Some(Subject::Path(path)) => Some(Subject::PodUid(VolumePath::parse(path)?.pod_uid?)),
        Some(Subject::Volume(name)) => {
            let claim = cluster.lookups.volume(name).known().and_then(|volume| {
                let claim = volume.claim.as_ref()?;
                Some(Subject::Claim { namespace: Some(claim.namespace.clone()), name: claim.name.clone() })
            });
            claim.or(subject.cloned())
        }
        other => other.cloned(),
    };
    Some(move |pod: &PodFacts| match &subject {
        None => true,
        Some(Subject::Claim { namespace, name }) => {
            namespace.as_ref().is_none_or(|namespace| namespace == pod.namespace())
                && pod.claims().any(|claim| claim == name)
        }
        Some(Subject::Volume(name)) => pod.volumes.iter().any(|volume| volume.name == *name),
        Some(subject) => subject.is_pod(&pod.pod),
    })
}
