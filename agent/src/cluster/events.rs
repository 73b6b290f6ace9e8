//! Posts a Warning on each pod that an incident affects, and on the Node if kubelet or the runtime is blocked.
//!
//! An Event's note cannot be changed. So a new verdict is a new Event, and one that still holds only gets its
//! series counted up, which keeps it from expiring.

use super::{
    Cluster,
    api::{Api, Backoff, Failed, Pace, escaped},
    note,
};
use crate::model::{
    Cause, Incident, Pod, Severity,
    bounded::Cache,
    bulletin::{Alarm, INCIDENT_ANNOTATION, RECOVERED, REPORTER},
};
use http::Method;
use serde_json::json;
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, SystemTime},
};
use tokio::time::{Instant, timeout};

const JOB: &str = "post Events";
const INTERVAL: Duration = Duration::from_secs(2);
const BURST: u32 = 25;
/// The least time between a Warning and the next Event on one object, so that a flapping fault cannot flood it.
const GAP_PER_OBJECT: Duration = Duration::from_secs(10);
/// The API server's default.
const EXPIRY: Duration = Duration::from_secs(3600);
const REPEAT_AFTER: Duration = Duration::from_secs(1200);
const MAX_POSTED: usize = 4096;

/// An incident's ID, and a pod or, for `None`, the Node.
type Key = (String, Option<Pod>);

enum Posted {
    Own {
        verdict: (Cause, String),
        path: String,
        count: u32,
        time: Instant,
    },
    /// By the agent before this one. Its incident may be found again until then.
    Inherited {
        cause: Cause,
        until: Instant,
    },
}

impl Posted {
    fn cause(&self) -> Cause {
        let (Self::Own { verdict: (cause, _), .. } | Self::Inherited { cause, .. }) = self;
        *cause
    }

    fn says(&self, latest: &(Cause, String)) -> bool {
        matches!(self, Self::Own { verdict, .. } if verdict == latest)
    }
}

struct Poster<'a> {
    api: &'a Api<'a>,
    cluster: &'a Cluster,
    posted: BTreeMap<Key, Posted>,
    /// Those that are due and have not been posted.
    owed: BTreeSet<Key>,
    /// By the pod's UID: until when nothing is posted on it.
    resting: Cache<Option<String>, Instant>,
    /// By incident and the pod's UID.
    called_off: Cache<(String, Option<String>), ()>,
}

enum Step {
    Warn(Key, Arc<Incident>),
    Repeat(Key),
    Recover(Key),
}

pub async fn post(api: &Api<'_>, cluster: &Cluster) {
    let (resting, called_off) = (Cache::new(MAX_POSTED), Cache::new(MAX_POSTED));
    let mut poster =
        Poster { api, cluster, posted: BTreeMap::new(), owed: BTreeSet::new(), resting, called_off };
    let (mut pace, mut backoff) = (Pace::new(INTERVAL, BURST), Backoff::default());
    loop {
        let Some(step) = poster.next_step() else {
            let board = &cluster.board;
            let is_idle =
                poster.posted.is_empty() && board.contents().open.is_empty() && board.legacies().is_empty();
            let _ =
                timeout(if is_idle { Duration::MAX } else { INTERVAL }, cluster.board.for_events.notified())
                    .await;
            continue;
        };
        let (Step::Warn(key, _) | Step::Repeat(key) | Step::Recover(key)) = &step;
        let object = uid(key);
        match poster.take(step).await {
            Ok(()) => backoff = Backoff::default(),
            Err(Failed) => {
                backoff.wait().await;
                // One namespace may refuse Events. The other objects go first.
                poster.resting.insert(object, Instant::now() + GAP_PER_OBJECT);
            }
        }
        pace.wait().await;
    }
}

/// What makes an Event out of date. Each try of a retry loop may be a new process of the same program.
fn verdict(incident: &Incident) -> (Cause, String) {
    let culprit =
        incident.diagnosis.culprit.clone().map(|culprit| crate::model::Culprit { pid: None, ..culprit });
    (incident.diagnosis.cause, format!("{culprit:?}"))
}

impl Poster<'_> {
    fn keys(&self, id: &str, alarm: &Alarm) -> Vec<Key> {
        let live = alarm.pod_uids.iter().filter(|uid| self.cluster.pods.is_live(uid));
        let pods = live.filter_map(|uid| Some(self.cluster.pods.get(uid)?.pod.clone()));
        let targets = alarm.blocks_node.then_some(None).into_iter().chain(pods.map(Some));
        targets.map(|target| (id.to_owned(), target)).collect()
    }

    /// Takes over the last agent's Warnings, once it is known which of their pods are still there.
    fn inherit(&mut self) {
        if !self.cluster.pods.is_current() {
            return;
        }
        let legacies = std::mem::take(&mut *self.cluster.board.legacies());
        for legacy in legacies {
            let (cause, until) = (legacy.alarm.cause, Instant::now() + legacy.patience.min(EXPIRY));
            let room = MAX_POSTED.saturating_sub(self.posted.len());
            for key in self.keys(&legacy.id, &legacy.alarm).into_iter().take(room / 2) {
                self.posted.entry(key).or_insert(Posted::Inherited { cause, until });
            }
        }
    }

    fn has_rested(&self, key: &Key) -> bool {
        self.resting.get(&uid(key)).is_none_or(|until| Instant::now() >= *until)
    }

    /// The most pressing thing to do now.
    fn next_step(&mut self) -> Option<Step> {
        self.inherit();
        let board = &self.cluster.board;
        let open = board.contents().open;
        let mut alarms: Vec<_> =
            open.values().filter(|each| each.diagnosis.severity > Severity::Info).collect();
        alarms.sort_by_key(|incident| Reverse(incident.diagnosis.severity));
        let (mut due, mut holding) = (Vec::new(), BTreeSet::new());
        for &incident in &alarms {
            let verdict = verdict(incident);
            let alarm = Alarm::of(&incident.diagnosis);
            for key in alarm.iter().flat_map(|alarm| self.keys(&incident.id, alarm)) {
                if self.posted.get(&key).is_none_or(|posted| !posted.says(&verdict)) {
                    due.push((key.clone(), incident));
                }
                holding.insert(key);
            }
        }
        board.count_lost(self.owed.iter().filter(|(id, _)| !open.contains_key(id)).count());
        self.owed = due.iter().map(|(key, _)| key.clone()).collect();

        let may_warn = |key: &Key| {
            (self.posted.len() < MAX_POSTED || self.posted.contains_key(key)) && self.has_rested(key)
        };
        let may_go = due.into_iter().filter(|(key, _)| may_warn(key));
        if let Some((key, incident)) = may_go.min_by_key(|(key, _)| self.resting.get(&uid(key))) {
            return Some(Step::Warn(key, Arc::clone(incident)));
        }
        self.posted.retain(|(_, pod), _| pod.as_ref().is_none_or(|pod| self.cluster.pods.is_live(&pod.uid)));
        let troubled: BTreeSet<_> = holding.iter().map(uid).collect();
        self.posted.iter().filter(|(key, _)| self.has_rested(key)).find_map(|(key @ (id, _), posted)| {
            let has_relapsed =
                || open.contains_key(id) && self.called_off.get(&(id.clone(), uid(key))).is_some();
            match posted {
                Posted::Own { time, .. } if holding.contains(key) => {
                    (time.elapsed() >= REPEAT_AFTER).then(|| Step::Repeat(key.clone()))
                }
                // It is not well while another incident has it.
                _ if troubled.contains(&uid(key)) => None,
                Posted::Inherited { until, .. } if Instant::now() < *until => None,
                // One that swings between slow and stuck is not called off at every swing.
                Posted::Own { time, .. } if has_relapsed() && time.elapsed() < REPEAT_AFTER => None,
                _ => Some(Step::Recover(key.clone())),
            }
        })
    }

    async fn take(&mut self, step: Step) -> Result<(), Failed> {
        match step {
            Step::Warn(key, incident) => {
                let (verdict, time) = (verdict(&incident), Instant::now());
                let note = note::warning(&incident, key.1.as_ref());
                let path = self.create(&key, "Warning", &note::reason(verdict.0), &note).await?;
                self.resting.insert(uid(&key), time + GAP_PER_OBJECT);
                self.owed.remove(&key);
                self.posted.insert(key, Posted::Own { verdict, path, count: 1, time });
            }
            Step::Repeat(key) => {
                let Some(Posted::Own { path, count, time, .. }) = self.posted.get_mut(&key) else {
                    return Ok(());
                };
                let series = json!({"series": {"count": *count + 1, "lastObservedTime": now()}});
                let patch = (Method::PATCH, "application/merge-patch+json");
                match self.api.write(JOB, patch, path, &series).await? {
                    Some(_) => (*count, *time) = (*count + 1, Instant::now()),
                    // It has expired all the same, and is posted anew.
                    None => drop(self.posted.remove(&key)),
                }
            }
            Step::Recover(key) => {
                let Some(posted) = self.posted.get(&key) else { return Ok(()) };
                self.create(&key, "Normal", RECOVERED, &format!("{}: this is over.", posted.cause())).await?;
                self.posted.remove(&key);
                self.called_off.insert((key.0.clone(), uid(&key)), ());
            }
        }
        Ok(())
    }

    /// Returns the Event's path.
    async fn create(&self, (id, pod): &Key, kind: &str, reason: &str, note: &str) -> Result<String, Failed> {
        let node = self.cluster.node_name.as_str();
        // These are the UIDs under which `kubectl describe` looks: a Node's name, and a static pod's hash.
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

fn uid((_, pod): &Key) -> Option<String> {
    pod.as_ref().map(|pod| pod.uid.clone())
}

fn now() -> String {
    humantime::format_rfc3339_micros(SystemTime::now()).to_string()
}
