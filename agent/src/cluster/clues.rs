//! Collects what is known about an incident whose cause is `unknown`, because that reason alone helps nobody.

use super::{Fact, lookups::Lookups, objects::Event};
use crate::model::{Cause, Errno, Finding, Operation, Pod, Text, redact, waiting::REASONS};
use std::time::Duration;
use tokio::time::{Instant, sleep};

const EVENTS_MAX_AGE: Duration = Duration::from_secs(15);
/// A note cannot be changed later, so the Warning waits this long for the pod's Events.
const EVENTS_TIMEOUT: Duration = Duration::from_secs(2);
const EVENTS_POLL: Duration = Duration::from_millis(50);

/// The facts that an Event's note adds to the summary. All of them are already redacted.
#[derive(Clone, Default)]
pub struct Clues {
    pub errno: Option<Errno>,
    pub source: Option<Text>,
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
            kubelet_message: None,
        })
    }
}

/// Fetches kubelet's latest Warning about the pod's volumes.
pub async fn kubelet_message(lookups: &Lookups, pod: &Pod) -> Option<Text> {
    let deadline = Instant::now() + EVENTS_TIMEOUT;
    loop {
        match lookups.warnings(pod, EVENTS_MAX_AGE) {
            Fact::Pending if Instant::now() < deadline => sleep(EVENTS_POLL).await,
            fact => return latest_message(&fact.known()?.items),
        }
    }
}

fn latest_message(events: &[Event]) -> Option<Text> {
    let about_volumes = events.iter().filter(|event| REASONS.contains(&event.reason.as_str()));
    about_volumes.max_by_key(|event| &event.last_timestamp).map(|event| redact::message(&event.message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_message_about_a_volume_is_taken_and_redacted() {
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
        let message = latest_message(&events).unwrap().to_string();
        assert!(message.starts_with("mount failed") && !message.contains("hunter2"), "{message}");
    }
}
