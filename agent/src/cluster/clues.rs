//! Collects what is known about an incident whose cause is `unknown`, because that reason alone helps nobody.

use super::{lookups::Lookups, objects::Event};
use crate::model::{Cause, Errno, Finding, Incident, Operation, Pod, Text, redact, waiting::REASONS};
use std::time::{Duration, SystemTime};

const MIN_REFRESH: Duration = Duration::from_secs(15);
const MAX_REFRESH: Duration = Duration::from_secs(300);

/// The facts that an Event's note adds to the summary. All of them are already redacted.
#[derive(Clone, Default)]
pub struct Clues {
    pub errno: Option<Errno>,
    pub source: Option<Text>,
    /// The call is on a directory of the pod with this UID.
    pub owner: Option<String>,
    pub kubelet_message: Option<Text>,
}

impl Clues {
    /// Takes the errno and the source from the call that fails or hangs. A known cause needs no clues.
    pub fn of(finding: &Finding) -> Option<Self> {
        let call: Option<&Operation> =
            finding.failed_calls.first().map(|call| &**call).or(finding.calls.first());
        (finding.diagnosis.cause == Cause::Unknown).then(|| Self {
            errno: call.and_then(|call| call.errno),
            source: call.and_then(|call| call.source.clone()),
            owner: call.and_then(|call| call.volume_path()?.pod_uid),
            kubelet_message: None,
        })
    }
}

/// Gives kubelet's latest Warning about the pod's volumes, from what has been fetched so far. It does not wait.
pub fn kubelet_message(lookups: &Lookups, incident: &Incident, pod: &Pod) -> Option<Text> {
    // Kubelet may never say anything, so the Events are fetched less often as the incident gets older.
    let age = humantime::parse_rfc3339(&incident.since)
        .ok()
        .and_then(|since| SystemTime::now().duration_since(since).ok());
    let refresh = (age.unwrap_or_default() / 2).clamp(MIN_REFRESH, MAX_REFRESH);
    let events = (incident.diagnosis.cause == Cause::Unknown).then(|| lookups.warnings(pod, refresh))?;
    latest_message(&events.known()?.items, &incident.since)
}

/// `since` is in RFC 3339, like the Events' times, which have only whole seconds.
fn latest_message(events: &[Event], since: &str) -> Option<Text> {
    let since = since.split(['.', 'Z']).next();
    let current = events
        .iter()
        .filter(|event| REASONS.contains(&event.reason.as_str()) && event.last_timestamp.as_deref() >= since);
    current.max_by_key(|event| &event.last_timestamp).map(|event| redact::message(&event.message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_message_about_a_volume_is_taken_and_redacted_unless_it_is_older_than_the_fault() {
        let event = |reason: &str, minute: u8, message: &str| Event {
            reason: reason.to_owned(),
            message: message.to_owned(),
            last_timestamp: Some(format!("2030-01-01T12:0{minute}:00Z")),
        };
        let events = [
            event("FailedMount", 2, "mount failed with password=hunter2"),
            event("FailedMount", 1, "an older failure"),
            event("Unknown", 3, "the agent's own Warning"),
        ];
        let message = latest_message(&events, "2030-01-01T12:02:00.500000Z").unwrap().to_string();
        assert!(message.starts_with("mount failed") && !message.contains("hunter2"), "{message}");
        assert_eq!(latest_message(&events, "2030-01-01T12:02:01.000000Z"), None);
    }
}
