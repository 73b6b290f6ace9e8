//! Recognises a process that keeps changing the owner of a volume's files.

use crate::model::{Moment, Text, bounded::Cache};
use std::time::Duration;

/// A walk over a network filesystem can pause this long to list a directory.
const OVER_AFTER: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub struct Walk {
    pub pid: u32,
    pub directory: Text,
    pub first: Moment,
    pub last: Moment,
    pub calls: u64,
}

pub struct Walks(Cache<(u32, Text), Walk>);

impl Default for Walks {
    fn default() -> Self {
        Self(Cache::new(512))
    }
}

impl Walks {
    /// `directory` is the volume's directory, or `None` if the sampled call was outside any volume.
    pub fn sample(&mut self, pid: u32, time: Moment, directory: Option<Text>, calls: u64) {
        let Some(directory) = directory else { return };
        let key = (pid, directory.clone());
        let walk = match self.0.remove(&key) {
            Some(walk) if time - walk.last < OVER_AFTER => {
                Walk { last: time, calls: walk.calls + calls, ..walk }
            }
            _ => Walk { pid, directory, first: time, last: time, calls },
        };
        self.0.insert(key, walk);
    }

    pub fn take_finished(&mut self, now: Moment) -> impl Iterator<Item = Walk> + use<> {
        let mut finished = Vec::new();
        self.0.retain(|_, walk| {
            let is_over = now - walk.last >= OVER_AFTER;
            // A single sample is no walk.
            finished.extend((is_over && walk.last > walk.first).then(|| walk.clone()));
            !is_over
        });
        finished.into_iter()
    }

    pub fn ongoing(&self, now: Moment, cutoff: Moment) -> Vec<Walk> {
        self.0
            .iter()
            .map(|(_, walk)| walk)
            .filter(|walk| walk.first <= cutoff && now - walk.last < OVER_AFTER)
            .cloned()
            .collect()
    }
}
