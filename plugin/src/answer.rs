//! What was found, what could not be seen, and the exit code that follows.

use crate::{events::Warning, kubectl::Forbidden, live::LiveResult};
use mountwatch_model::{Incident, Severity, Text, waiting::WaitingPod};
use serde::Serialize;
use std::cmp::Reverse;

const INCIDENT: u8 = 1;
pub const COULD_NOT_LOOK: u8 = 2;
/// The sense of the gap that says that an ID is not open, and where its record is. In text it is the verdict.
pub const NOT_OPEN: &str = "incident";

#[derive(Default, Serialize)]
pub struct Answer {
    pub schema: u64,
    #[serde(skip)]
    pub title: String,
    /// Whose word this is, as in "3 agents in namespace mountwatch".
    #[serde(skip)]
    pub sources: Option<String>,
    pub degraded: Vec<Gap>,
    pub incidents: Vec<Found>,
    pub waiting_pods: Vec<WaitingPod>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<Warning>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub live: Vec<LiveResult>,
}

#[derive(Serialize)]
pub struct Found {
    #[serde(flatten)]
    pub incident: Incident,
    /// False if it is the last word of an agent that has gone silent.
    pub current: bool,
    /// It is here because one of the subject's own incidents leads to it.
    #[serde(skip)]
    pub is_related: bool,
}

#[derive(Serialize)]
pub struct Gap {
    pub sense: String,
    pub node: Option<Text>,
    pub reason: String,
    /// With this gap, no news is not good news.
    #[serde(skip)]
    pub blinds: bool,
}

impl Answer {
    pub fn note(&mut self, sense: &str, node: Option<&Text>, reason: impl Into<String>) {
        self.degraded.push(Gap {
            sense: sense.into(),
            node: node.cloned(),
            reason: reason.into(),
            blinds: false,
        });
    }

    pub fn doubt(&mut self, sense: &str, node: Option<&Text>, reason: impl Into<String>) {
        self.degraded.push(Gap {
            sense: sense.into(),
            node: node.cloned(),
            reason: reason.into(),
            blinds: true,
        });
    }

    /// Someone may lack the right to a list on purpose, and still wants to hear that all is well.
    pub fn unlisted(&mut self, sense: &str, error: &anyhow::Error, consequence: &str) {
        let say = if error.is::<Forbidden>() { Self::note } else { Self::doubt };
        say(self, sense, None, format!("{error:#}, so {consequence}"));
    }

    pub fn add_related(&mut self, incident: Incident, current: bool) {
        let is_same =
            |found: &Found| found.incident.id == incident.id && found.incident.node == incident.node;
        if !self.incidents.iter().any(is_same) {
            self.incidents.push(Found { incident, current, is_related: true });
        }
    }

    pub fn add_waiting(&mut self, waiting: WaitingPod) {
        if self.waiting_pods.iter().all(|other| other.pod.uid != waiting.pod.uid) {
            self.waiting_pods.push(waiting);
        }
    }

    /// The subject's own incidents first, then by gravity, by the pods affected and by age.
    pub fn sort(&mut self) {
        self.incidents.sort_by_key(|Found { incident, current, is_related }| {
            let diagnosis = &incident.diagnosis;
            (*is_related, Reverse((diagnosis.severity, *current, diagnosis.pods.len(), incident.age_ms)))
        });
        self.waiting_pods.sort_by_key(|waiting| Reverse(waiting.age_ms));
        self.degraded.sort_by_key(|gap| !gap.blinds);
    }

    pub fn is_blind(&self) -> bool {
        self.degraded.iter().any(|gap| gap.blinds)
    }

    pub fn exit_code(&self) -> u8 {
        let is_grave = |found: &Found| found.current && found.incident.diagnosis.severity > Severity::Info;
        match self.incidents.iter().any(is_grave) || !self.events.is_empty() || !self.waiting_pods.is_empty()
        {
            true => INCIDENT,
            false if self.is_blind() => COULD_NOT_LOOK,
            false => 0,
        }
    }
}
