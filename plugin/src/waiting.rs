//! Finds the pods that Kubernetes says wait for a volume. It needs no agent, and every list that it reads has a limit.

use crate::{
    answer::Answer,
    kubectl::{Kubectl, Page, all_at_once},
    objects::Pod,
    scope::Scope,
    target::{Name, Target},
};
use anyhow::{Context, Result};
use mountwatch_model::{
    plural,
    waiting::{PodEvent, REASONS, WaitingPod},
};
use std::{
    cmp::Reverse,
    collections::BTreeSet,
    time::{Duration, SystemTime},
};

const DATA_SOURCE: &str = "waiting-pods";
const MAX_LISTED_PODS: usize = 1000;
/// This limit applies to each reason, across the whole cluster.
const MAX_WARNINGS: usize = 2000;
const MAX_EVENTS_OF_POD: usize = 500;
/// Each of these pods costs a run of kubectl.
const MAX_CHECKED_PODS: usize = 48;
const AT_ONCE: usize = 8;
/// Kubelet retries about every two minutes, and can always post one Event about a pod every five.
const REPEATED_WITHIN: Duration = Duration::from_secs(600);

struct Search<'a> {
    kubectl: &'a dyn Kubectl,
    answer: &'a mut Answer,
    now: SystemTime,
}

pub fn find(kubectl: &dyn Kubectl, target: &Target, scope: &Scope, answer: &mut Answer, now: SystemTime) {
    let mut search = Search { kubectl, answer, now };
    let listed = match target {
        Target::Cluster => search.warned_pods(),
        Target::Node(node) => {
            search.list_pods(&format!("spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed"))
        }
        _ => return search.check(&scope.pods),
    };
    match listed {
        Ok(pods) => search.check(&pods),
        Err(error) => search.doubt(&format!("{error:#}")),
    }
}

impl Search<'_> {
    fn doubt(&mut self, why: &str) {
        self.answer.doubt(
            DATA_SOURCE,
            None,
            format!("{why}, so a pod that waits for a volume may be missed"),
        );
    }

    fn items<T>(&mut self, page: Page<T>, what: &str) -> Vec<T> {
        if !page.is_last() {
            self.doubt(&format!("only the first {} {what} were read", page.items.len()));
        }
        page.items
    }

    fn list_pods(&mut self, fields: &str) -> Result<Vec<Pod>> {
        let page = self.kubectl.page("/api/v1/pods", fields, MAX_LISTED_PODS)?;
        Ok(self.items(page.granted("list the pods of all namespaces")?, "pods"))
    }

    /// Returns the pods that have had a Warning about a volume and may still be starting.
    fn warned_pods(&mut self) -> Result<Vec<Pod>> {
        let (kubectl, mut warnings) = (self.kubectl, Vec::<PodEvent>::new());
        let list = |reason: &&str| {
            let fields = format!("involvedObject.kind=Pod,reason={reason}");
            kubectl
                .page("/api/v1/events", &fields, MAX_WARNINGS)?
                .granted("list the Events of all namespaces")
        };
        for (reason, page) in REASONS.iter().zip(all_at_once(&REASONS, list)) {
            warnings.extend(self.items(page?, &format!("{reason} Events")));
        }
        if warnings.is_empty() {
            return Ok(Vec::new());
        }
        let warned: BTreeSet<_> = warnings.iter().map(|event| event.involved_object.uid.clone()).collect();
        let mut pods = self.list_pods("status.phase=Pending,spec.nodeName!=")?;
        pods.retain(|pod| pod.uids().any(|uid| warned.contains(uid)));

        // After a reboot a pod waits in phase Running. Those are too many to list, so they are fetched by name.
        let mut seen: BTreeSet<_> = pods.iter().flat_map(Pod::uids).cloned().collect();
        warnings.sort_by_key(|event| Reverse(event.last_seen()));
        let others: Vec<(Name, Name)> = warnings
            .iter()
            .take_while(|event| event.last_seen() + REPEATED_WITHIN >= self.now)
            .map(|event| &event.involved_object)
            .filter(|pod| seen.insert(pod.uid.clone()))
            .filter_map(|pod| pod.namespace.parse().ok().zip(pod.name.parse().ok()))
            .collect();
        let get = |(namespace, name): &(Name, Name)| {
            kubectl.get::<Pod>(&["pods", name, "--namespace", namespace])?.granted("read pods")
        };
        pods.extend(self.fetch_each(&others, get).into_iter().flatten());
        Ok(pods)
    }

    fn check(&mut self, pods: &[Pod]) {
        let (kubectl, now) = (self.kubectl, self.now);
        let mut starting: Vec<_> = pods
            .iter()
            .filter_map(|pod| {
                let metadata = &pod.metadata;
                let (stage, since) =
                    pod.status.stage(&metadata.creation_timestamp, &metadata.deletion_timestamp);
                let node = pod.spec.node_name.as_ref().filter(|_| stage.is_starting())?;
                Some((since.unwrap_or(now), node, pod))
            })
            .collect();
        starting.sort_by_key(|(since, ..)| *since);
        let check = |(since, node, pod): &(SystemTime, &Name, &Pod)| {
            // Kubelet knows a static pod by the UID that comes last.
            let uid: Name = pod.uids().last().context("a pod has no UID")?.parse()?;
            let namespace: Name = pod.metadata.namespace.parse()?;
            let path = format!("/api/v1/namespaces/{namespace}/events");
            let events = kubectl.page(&path, &format!("involvedObject.uid={uid}"), MAX_EVENTS_OF_POD)?;
            let events = events.granted(&format!("list the Events in {namespace}"))?.items;
            let pod = mountwatch_model::Pod {
                uid: uid.to_string(),
                namespace: Some((*namespace).into()),
                name: Some(pod.metadata.name.as_str().into()),
                workload: None,
            };
            Ok(WaitingPod::find(&pod, &(***node).into(), *since, &events, now))
        };
        for waiting in self.fetch_each(&starting, check).into_iter().flatten() {
            self.answer.add_waiting(waiting);
        }
    }

    /// Runs kubectl for the first pods. A failure for one pod does not affect the others.
    fn fetch_each<T: Sync, U: Send>(&mut self, pods: &[T], fetch: impl Fn(&T) -> Result<U> + Sync) -> Vec<U> {
        let (checked, rest) = pods.split_at(pods.len().min(MAX_CHECKED_PODS));
        if !rest.is_empty() {
            self.doubt(&format!(
                "{MAX_CHECKED_PODS} pods were checked and {} skipped",
                plural(rest.len(), "other")
            ));
        }
        let (mut fetched, mut failure) = (Vec::new(), None);
        for some in checked.chunks(AT_ONCE) {
            let before = fetched.len();
            for outcome in all_at_once(some, &fetch) {
                fetched.extend(outcome.map_err(|error| failure = Some(error)));
            }
            // A whole round failed, and each further round could also take the whole timeout.
            if fetched.len() == before {
                break;
            }
        }
        failure.iter().for_each(|error| self.doubt(&format!("{error:#}")));
        fetched
    }
}
