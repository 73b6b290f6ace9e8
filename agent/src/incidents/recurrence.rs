//! Remembers the incidents that have closed lately, so that a fault which comes back keeps its ID.

use super::open::Open;
use crate::model::{Cause, Finding, Moment, Root, Text};
use std::{collections::VecDeque, time::Duration};

const REMEMBERED_FOR: Duration = Duration::from_secs(600);
const MAX_CLOSED: usize = 256;
const MAX_PATHS: usize = 4;

pub struct Closed {
    pub id: String,
    pub recurrences: u32,
    pub last_found: Moment,
    root: Root,
    cause: Cause,
    paths: Vec<Text>,
}

/// Holds the closed incidents, oldest first.
#[derive(Default)]
pub struct RecentlyClosed(VecDeque<Closed>);

impl RecentlyClosed {
    pub fn remember(&mut self, open: &Open, closing: &Finding) {
        self.0.drain(..usize::from(self.0.len() == MAX_CLOSED));
        self.0.push_back(Closed {
            id: open.id.clone(),
            recurrences: open.recurrences,
            last_found: open.found_in.now,
            root: closing.root.clone(),
            cause: closing.diagnosis.cause,
            paths: closing.paths.iter().take(MAX_PATHS).cloned().collect(),
        });
    }

    /// Device numbers and PIDs are reused, so an equal root alone is not the same fault.
    pub fn take(&mut self, finding: &Finding, now: Moment) -> Option<Closed> {
        self.0.retain(|closed| now - closed.last_found < REMEMBERED_FOR);
        let is_same = |closed: &Closed| {
            let has_a_path = closed.paths.iter().any(|path| finding.paths.contains(path));
            let is_named = matches!(closed.root, Root::Server(_) | Root::Retry(..) | Root::Path(..));
            closed.root == finding.root && closed.cause == finding.diagnosis.cause && (has_a_path || is_named)
        };
        self.0.remove(self.0.iter().rposition(is_same)?)
    }
}
