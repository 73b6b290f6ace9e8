//! Posts a Warning on each pod that an incident affects, and on the Node if kubelet or the runtime is blocked.

use super::{
    Cluster,
    api::{Api, Backoff, Failed, Pace, escaped},
    clues::Clues,
    note,
    scheduler::{EventScheduler, Key, Step},
};
use crate::model::node_status::{ABANDONED, INCIDENT_ANNOTATION, RECOVERED, REPORTER};
use http::Method;
use serde_json::json;
use std::time::{Duration, SystemTime};
use tokio::time::timeout;

const JOB: &str = "post Events";
const INTERVAL: Duration = Duration::from_secs(2);
const BURST: u32 = 25;

struct Poster<'a> {
    api: &'a Api<'a>,
    cluster: &'a Cluster,
}

pub async fn post(api: &Api<'_>, cluster: &Cluster) {
    let (poster, mut scheduler) = (Poster { api, cluster }, EventScheduler::new(cluster));
    let (mut pace, mut backoff) = (Pace::new(INTERVAL, BURST), Backoff::default());
    loop {
        let Some((key, step)) = scheduler.next_step() else {
            let patience = if scheduler.is_idle() { Duration::MAX } else { INTERVAL };
            let _ = timeout(patience, cluster.pending.for_events.notified()).await;
            continue;
        };
        match poster.take(&key, step, &mut scheduler).await {
            Ok(()) => backoff = Backoff::default(),
            Err(Failed) => {
                backoff.wait().await;
                // One namespace may refuse Events, so the other objects go first.
                scheduler.pause(&key);
            }
        }
        pace.wait().await;
    }
}

impl Poster<'_> {
    async fn take(&self, key: &Key, step: Step, scheduler: &mut EventScheduler<'_>) -> Result<(), Failed> {
        match step {
            Step::Warn(incident, kubelet_message) => {
                let clues =
                    Clues { kubelet_message, ..self.cluster.pending.clues(&key.0).unwrap_or_default() };
                let (reason, note) = (
                    note::reason(incident.diagnosis.cause),
                    note::warning(&incident, key.1.as_ref(), &clues),
                );
                let path = self.create(key, "Warning", &reason, &note).await?;
                scheduler.warned(key, &incident, path, clues.kubelet_message.is_some());
            }
            Step::Repeat { path, count } => {
                let series = json!({"series": {"count": count, "lastObservedTime": now()}});
                match self
                    .api
                    .write(JOB, (Method::PATCH, "application/merge-patch+json"), &path, &series)
                    .await?
                {
                    Some(_) => scheduler.repeated(key),
                    None => scheduler.expired(key),
                }
            }
            Step::Recover { cause, lasts } => {
                self.create(key, "Normal", RECOVERED, &note::recovery(cause, lasts, key.1.as_ref())).await?;
                scheduler.recovered(key);
            }
            Step::Abandon(cause) => {
                self.create(key, "Normal", ABANDONED, &note::abandonment(cause)).await?;
                scheduler.recovered(key);
            }
        }
        Ok(())
    }

    /// Returns the Event's path.
    async fn create(&self, (id, pod): &Key, kind: &str, reason: &str, note: &str) -> Result<String, Failed> {
        let node = &self.cluster.node_name;
        // `kubectl describe` finds Events by these UIDs: a Node's name, and a static pod's hash.
        let regarding = match pod {
            Some(pod) => {
                json!({"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid})
            }
            None => json!({"apiVersion": "v1", "kind": "Node", "name": node, "uid": node}),
        };
        let name = format!("{REPORTER}.{id}.{:016x}", fastrand::u64(..));
        let event = json!({
            "apiVersion": "events.k8s.io/v1",
            "kind": "Event",
            "metadata": {"name": name, "annotations": {INCIDENT_ANNOTATION: id}},
            "eventTime": now(),
            "type": kind,
            "reason": reason,
            "action": "Diagnose",
            "note": note,
            "regarding": regarding,
            "reportingController": REPORTER,
            "reportingInstance": node.chars().take(128).collect::<String>(),
        });
        let namespace = escaped(regarding["namespace"].as_str().unwrap_or("default"));
        let events = format!("/apis/events.k8s.io/v1/namespaces/{namespace}/events");
        self.api.write(JOB, (Method::POST, "application/json"), &events, &event).await?;
        Ok(format!("{events}/{name}"))
    }
}

fn now() -> String {
    humantime::format_rfc3339_micros(SystemTime::now()).to_string()
}
