//! Finds the VolumeAttachments of a volume. The API cannot filter them, so this lists all in the cluster.

use super::{
    api::{Api, Failed, Pace, UNREADABLE, escaped, jittered},
    objects::{Attachment, List},
};
use crate::{model::bounded::Cache, util::lock};
use std::{
    collections::HashMap,
    sync::Mutex,
    time::{Duration, Instant},
};
use tokio::{sync::Notify, time::sleep};

const JOB: &str = "list volume attachments";
const PAGE: usize = 500;
/// This allows a million attachments.
const MAX_PAGES: usize = 2000;
const MAX_VOLUMES: usize = 1024;
const MAX_PER_VOLUME: usize = 8;
/// A zone's failure makes many nodes' attaches overdue at the same moment.
const JITTER: Duration = Duration::from_secs(8);
const SHORTEST_GAP: Duration = Duration::from_secs(20);
const LIST_AGAIN_AFTER: Duration = Duration::from_secs(300);

/// Maps a volume, as named in an attachment's source, to the names of its attachments.
type Found = HashMap<String, Vec<String>>;

struct State {
    found: Cache<String, (Vec<String>, Instant)>,
    wanted: Found,
    is_listing: bool,
}

pub struct Attachments {
    state: Mutex<State>,
    asked: Notify,
}

impl Default for Attachments {
    fn default() -> Self {
        let state = State { found: Cache::new(MAX_VOLUMES), wanted: Found::new(), is_listing: false };
        Self { state: Mutex::new(state), asked: Notify::new() }
    }
}

impl Attachments {
    /// Returns the names from the last list. Lists are expensive, so call this only for an overdue attach.
    pub fn of_volume(&self, volume: &str) -> Vec<String> {
        let (mut state, volume) = (lock(&self.state), volume.to_owned());
        let known = state.found.get(&volume).cloned();
        let is_fresh = known.as_ref().is_some_and(|(_, time)| time.elapsed() < LIST_AGAIN_AFTER);
        if !is_fresh && state.wanted.len() < MAX_VOLUMES / 2 {
            state.wanted.insert(volume, Vec::new());
            self.asked.notify_one();
        }
        known.map(|(names, _)| names).unwrap_or_default()
    }

    pub(super) fn is_busy(&self) -> bool {
        let state = lock(&self.state);
        state.is_listing || !state.wanted.is_empty()
    }

    pub(super) async fn list(&self, api: &Api<'_>, with_jitter: bool) {
        let mut gap = SHORTEST_GAP;
        loop {
            self.asked.notified().await;
            if with_jitter {
                sleep(JITTER.mul_f64(fastrand::f64())).await;
            }
            let mut found = {
                let mut state = lock(&self.state);
                state.is_listing = !state.wanted.is_empty();
                std::mem::take(&mut state.wanted)
            };
            if found.is_empty() {
                continue;
            }
            let outcome = search(api, &mut found).await;
            gap = if outcome.is_ok() { SHORTEST_GAP } else { (2 * gap).min(LIST_AGAIN_AFTER) };
            self.store(if outcome.is_ok() { found } else { Found::new() });
            sleep(gap + jittered(JITTER)).await;
        }
    }

    fn store(&self, found: Found) {
        let mut state = lock(&self.state);
        state.is_listing = false;
        for (volume, names) in found {
            state.wanted.remove(&volume);
            state.found.insert(volume, (names, Instant::now()));
        }
    }
}

async fn search(api: &Api<'_>, found: &mut Found) -> Result<(), Failed> {
    let (mut pace, mut next) = (Pace::new(Duration::from_millis(200), 1), String::new());
    for _ in 0..MAX_PAGES {
        pace.wait().await;
        let path =
            format!("/apis/storage.k8s.io/v1/volumeattachments?limit={PAGE}&continue={}", escaped(&next));
        let text = api.get(JOB, &path).await?.unwrap_or_default();
        let page: List<Attachment> =
            api.record(JOB, serde_json::from_str(&text).map_err(|_| UNREADABLE.to_owned()))?;
        for attachment in page.items {
            let names = attachment.spec.source.volume().and_then(|name| found.get_mut(&name));
            if let Some(names) = names.filter(|names| names.len() < MAX_PER_VOLUME) {
                names.push(attachment.metadata.name);
            }
        }
        next = page.metadata.next_page;
        if next.is_empty() {
            return Ok(());
        }
    }
    api.record(JOB, Err(format!("there are more than {}", PAGE * MAX_PAGES)))
}
