//! Answers for a tenant, who may read the Events of their own pods but not the agents' Leases.

use crate::{
    kubectl::{Access, Kubectl},
    objects::Event,
    scope::Scope,
};
use anyhow::{Result, bail};
use mountwatch_model::{Subject, node_status};
use serde::Serialize;
use std::{collections::BTreeMap, time::SystemTime};

/// Holds an incident's latest Warning, if no later Event has ended it.
#[derive(Serialize)]
pub struct Warning {
    pub pod: String,
    pub incident: Option<String>,
    pub reason: String,
    pub note: String,
    pub time: String,
    /// The Warning was last repeated this long ago.
    pub silent_ms: u64,
}

pub fn warnings(kubectl: &dyn Kubectl, scope: &Scope, now: SystemTime) -> Result<Vec<Warning>> {
    let Some(namespace) = &scope.namespace else {
        bail!(
            "you may not read the agents' Leases: check --agent-namespace, or ask about a pod or claim of yours"
        )
    };
    let selector =
        format!("--field-selector=involvedObject.kind=Pod,reportingComponent={}", node_status::REPORTER);
    let Access::Granted(events) = kubectl.list::<Event>(&["events", "--namespace", namespace, &selector])?
    else {
        bail!("you may read neither the agents' Leases nor the Events in {namespace}")
    };
    let mut timeline: Vec<_> =
        events.iter().filter(|event| concerns(scope, event)).map(|e| (last_seen(e), e)).collect();
    timeline.sort_by_key(|(time, _)| *time);
    let mut latest = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (time, event) in timeline {
        let incident = event.incident();
        let of_pod = latest.entry(&event.involved_object.name).or_default();
        match [node_status::RECOVERED, node_status::ABANDONED].contains(&event.reason.as_str()) {
            // An agent posts these only when no incident affects the pod, and a restart can lose one, so all end here.
            true => of_pod.clear(),
            false => drop(of_pod.insert(incident, (time, event))),
        }
    }
    let latest = latest.into_iter().flat_map(|(pod, all)| all.into_iter().map(move |each| (pod, each)));
    let warnings = latest.map(|(pod, (incident, (time, event)))| Warning {
        pod: format!("{namespace}/{pod}"),
        incident: incident.cloned(),
        reason: event.reason.clone(),
        note: event.message.clone(),
        time: humantime::format_rfc3339_micros(time).to_string(),
        silent_ms: now.duration_since(time).unwrap_or_default().as_millis().try_into().unwrap_or(u64::MAX),
    });
    let is_asked =
        |warning: &Warning| scope.incident_id().is_none_or(|id| warning.incident.as_deref() == Some(id));
    Ok(warnings.filter(is_asked).collect())
}

/// Matches by UID, because a pod's Events outlive it and a new pod can have the same name.
fn concerns(scope: &Scope, event: &Event) -> bool {
    let object = &event.involved_object;
    if scope.incident_id().is_some() {
        // The Event that ends a pod's Warning may have another incident's ID.
        return true;
    }
    if scope.pods.is_empty() {
        return matches!(scope.subjects.first(), Some(Subject::Pod { name, .. }) if *name == object.name);
    }
    scope.pods.iter().any(|pod| pod.uids().any(|uid| *uid == object.uid))
}

fn last_seen(event: &Event) -> SystemTime {
    let repeated = event.series.as_ref().and_then(|series| series.last_observed_time.as_ref());
    let time = repeated.or(event.event_time.as_ref()).and_then(|time| humantime::parse_rfc3339(time).ok());
    time.unwrap_or(SystemTime::UNIX_EPOCH)
}
