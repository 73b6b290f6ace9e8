//! Fetches API objects on demand, one at a time, and caches them.

use super::{
    api::{Api, Backoff, Pace, UNREADABLE, escaped},
    objects::{Addressee, Attachment, Claim, Driver, Event, List, Node, Object},
    volume::PersistentVolume,
};
use crate::{
    model::{Pod, Text, bounded::Cache, waiting::PodEvent},
    util::lock,
};
use serde::de::DeserializeOwned;
use std::{
    any::Any,
    collections::{HashMap, HashSet, VecDeque},
    net::IpAddr,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};
use tokio::sync::Notify;

const MAX_CACHED: usize = 4096;
const MAX_WANTED: usize = 1024;
const INTERVAL: Duration = Duration::from_millis(500);
const BURST: u32 = 20;
/// Objects that rarely change are cached for this long.
const LONG: Duration = Duration::from_secs(3600);
/// A missing object is fetched again after this time, if only its name is needed.
pub const SOON: Duration = Duration::from_secs(60);
const MAX_EVENTS: usize = 100;
/// These jobs only add a name. The API server selects Services by address from 1.31, and a role may not allow it.
const FIND_SERVICE: &str = "find a Service";
const FIND_POD: &str = "find a pod";

pub enum Fact<T> {
    Known(T),
    Absent,
    /// The object has been requested, and the answer has not arrived.
    Pending,
    /// The API server does not answer, or does not allow it.
    Unavailable,
}

impl<T> Fact<T> {
    fn map<U>(self, convert: impl FnOnce(T) -> U) -> Fact<U> {
        match self {
            Self::Known(value) => Fact::Known(convert(value)),
            Self::Absent => Fact::Absent,
            Self::Pending => Fact::Pending,
            Self::Unavailable => Fact::Unavailable,
        }
    }

    pub fn known(self) -> Option<T> {
        if let Self::Known(value) = self { Some(value) } else { None }
    }
}

type Parsed = Arc<dyn Any + Send + Sync>;

struct Question {
    job: &'static str,
    path: String,
    parse: fn(&str) -> serde_json::Result<Parsed>,
}

struct State {
    /// These are keyed by path. `None` means that there is no such object.
    answers: Cache<String, (Option<Parsed>, Instant)>,
    wanted: VecDeque<Question>,
    /// These paths are queued or being fetched.
    open: HashSet<String>,
    /// Each failing job has its own retry time, so that a forbidden job does not delay the others.
    failing: HashMap<&'static str, (Backoff, Instant)>,
    /// The volumes of these claims are fetched as soon as their names are known.
    followed: HashSet<String>,
    /// Maps a driver and the SHA-256 of a handle to the name of a fetched CSI volume.
    staged_as: Cache<(Text, Text), String>,
}

pub struct Lookups {
    state: Mutex<State>,
    asked: Notify,
}

impl Default for Lookups {
    fn default() -> Self {
        let state = State {
            answers: Cache::new(MAX_CACHED),
            wanted: VecDeque::new(),
            open: HashSet::new(),
            failing: HashMap::new(),
            followed: HashSet::new(),
            staged_as: Cache::new(MAX_CACHED),
        };
        Self { state: Mutex::new(state), asked: Notify::new() }
    }
}

fn claim_path(namespace: &str, name: &str) -> String {
    format!("/api/v1/namespaces/{}/persistentvolumeclaims/{}", escaped(namespace), escaped(name))
}

impl Lookups {
    /// Returns the cached value, and requests a new one if it is older than `max_age`.
    fn get<T: DeserializeOwned + Send + Sync + 'static>(
        &self,
        job: &'static str,
        path: String,
        max_age: impl FnOnce(Option<&T>) -> Duration,
    ) -> Fact<Arc<T>> {
        let mut state = lock(&self.state);
        let cached = state.answers.get(&path).cloned();
        let cached = cached.map(|(value, time)| (value.and_then(|value| value.downcast().ok()), time));
        let is_fresh =
            cached.as_ref().is_some_and(|(value, time)| time.elapsed() < max_age(value.as_deref()));
        let may_ask = state.failing.get(job).is_none_or(|(_, due)| Instant::now() >= *due);
        if !is_fresh && may_ask && state.wanted.len() < MAX_WANTED && state.open.insert(path.clone()) {
            let parse = |text: &str| Ok(Arc::new(serde_json::from_str::<T>(text)?) as Parsed);
            state.wanted.push_back(Question { job, path, parse });
            self.asked.notify_one();
        }
        match cached {
            Some((value, _)) => value.map_or(Fact::Absent, Fact::Known),
            None if state.failing.contains_key(job) => Fact::Unavailable,
            None => Fact::Pending,
        }
    }

    /// Returns the name of a claim's volume, or `Absent` while the claim is unbound.
    pub fn volume_of(&self, namespace: &str, claim: &str, max_age: Duration) -> Fact<String> {
        let is_bound = |claim: &Object<Claim>| !claim.spec.volume_name.is_empty();
        let age = |claim: Option<&_>| if claim.is_some_and(is_bound) { LONG } else { max_age };
        match self.get("get claims", claim_path(namespace, claim), age) {
            Fact::Known(claim) if is_bound(&claim) => Fact::Known(claim.spec.volume_name.clone()),
            Fact::Known(_) | Fact::Absent => Fact::Absent,
            Fact::Pending => Fact::Pending,
            Fact::Unavailable => Fact::Unavailable,
        }
    }

    /// Fetches a claim again, because it may have been replaced under the same name, and then its volume.
    pub(super) fn prefetch(&self, namespace: &str, claim: &str) {
        self.follow(namespace, claim, Duration::ZERO);
    }

    /// Asks for a claim and its volume, unless they are known.
    pub(super) fn name(&self, namespace: &str, claim: &str) {
        self.follow(namespace, claim, Duration::MAX);
    }

    fn follow(&self, namespace: &str, claim: &str, max_age: Duration) {
        let path = claim_path(namespace, claim);
        self.get::<Object<Claim>>("get claims", path.clone(), |_| max_age);
        let mut state = lock(&self.state);
        if state.open.contains(&path) {
            state.followed.insert(path);
        }
    }

    pub fn volume(&self, name: &str) -> Fact<Arc<PersistentVolume>> {
        let path = format!("/api/v1/persistentvolumes/{}", escaped(name));
        self.get("get volumes", path, |found| if found.is_some() { LONG } else { SOON })
    }

    /// Finds the volume with this staging directory among those fetched so far. The API has no such query.
    pub fn staged_at(&self, driver: &Text, hash: &Text) -> Option<String> {
        lock(&self.state).staged_as.get(&(driver.clone(), hash.clone())).cloned()
    }

    /// Volumes of a driver that has no CSIDriver object are attached too.
    pub fn needs_attach(&self, driver: &str) -> Fact<bool> {
        let path = format!("/apis/storage.k8s.io/v1/csidrivers/{}", escaped(driver));
        match self.get::<Object<Driver>>("get CSI drivers", path, |_| 10 * SOON) {
            Fact::Known(driver) => Fact::Known(driver.spec.attach_required != Some(false)),
            Fact::Absent => Fact::Known(true),
            Fact::Pending => Fact::Pending,
            Fact::Unavailable => Fact::Unavailable,
        }
    }

    pub fn node(&self, name: &str, max_age: Duration) -> Fact<Arc<Node>> {
        self.get("get nodes", node_path(name), |_| max_age)
    }

    pub fn attachment(&self, name: &str, max_age: Duration) -> Fact<Arc<Attachment>> {
        let path = format!("/apis/storage.k8s.io/v1/volumeattachments/{}", escaped(name));
        self.get("get volume attachments", path, |_| max_age)
    }

    /// Returns a name such as `Service storage/minio`. The API server answers from its cache.
    pub fn owner_of(&self, address: IpAddr) -> Option<String> {
        let find = |job, kind, resource, selector: String| {
            let path = format!("/api/v1/{resource}?resourceVersion=0&fieldSelector={}", escaped(&selector));
            self.get::<List<Object<Addressee>>>(job, path, |_| 10 * SOON).map(|list| match &list.items[..] {
                [only] if !only.spec.host_network => {
                    Some(format!("{kind} {}/{}", only.metadata.namespace, only.metadata.name))
                }
                _ => None,
            })
        };
        match find(FIND_SERVICE, "Service", "services", format!("spec.clusterIP={address}")) {
            Fact::Known(Some(name)) => Some(name),
            Fact::Pending => None,
            _ => find(FIND_POD, "pod", "pods", format!("status.podIP={address},status.phase=Running"))
                .known()?,
        }
    }

    pub fn warnings(&self, pod: &Pod, max_age: Duration) -> Fact<Arc<List<Event>>> {
        self.get("list events", events_path(pod, ",type=Warning"), |_| max_age)
    }

    /// Returns a pod's cached Events, and `Known` if they were fetched within `max_age`.
    pub fn events(&self, pod: &Pod, max_age: Duration) -> (Option<Arc<List<PodEvent>>>, Fact<()>) {
        const JOB: &str = "list events";
        let path = events_path(pod, "");
        // Freshness is read first, so that an answer arriving in between cannot make the old one look new.
        let is_fresh = lock(&self.state).answers.get(&path).is_some_and(|(_, time)| time.elapsed() < max_age);
        let events = self.get(JOB, path, |_| max_age).known();
        let freshness = match is_fresh {
            true => Fact::Known(()),
            false if lock(&self.state).failing.contains_key(JOB) => Fact::Unavailable,
            false => Fact::Pending,
        };
        (events, freshness)
    }

    pub(super) fn is_busy(&self) -> bool {
        !lock(&self.state).open.is_empty()
    }

    pub(super) async fn fetch(&self, api: &Api<'_>) {
        let (mut pace, unreported) = (Pace::new(INTERVAL, BURST), Mutex::default());
        let optional = api.recording_in(&unreported);
        loop {
            let Some(question) = lock(&self.state).wanted.pop_front() else {
                self.asked.notified().await;
                continue;
            };
            pace.wait().await;
            let api = if [FIND_SERVICE, FIND_POD].contains(&question.job) { &optional } else { api };
            let parse = |text: Option<String>| {
                let parsed = text.as_deref().map(question.parse).transpose();
                api.record(question.job, parsed.map_err(|_| UNREADABLE.to_owned()))
            };
            let answer = api.get(question.job, &question.path).await.and_then(parse).ok();
            self.store(question, answer);
        }
    }

    fn store(&self, Question { job, path, .. }: Question, answer: Option<Option<Parsed>>) {
        if lock(&self.state).followed.remove(&path)
            && let Some(Some(parsed)) = &answer
            && let Some(claim) = parsed.downcast_ref::<Object<Claim>>()
            && !claim.spec.volume_name.is_empty()
        {
            self.volume(&claim.spec.volume_name);
        }
        let mut state = lock(&self.state);
        state.open.remove(&path);
        match answer {
            Some(value) => {
                state.failing.remove(job);
                if let Some(volume) =
                    value.as_ref().and_then(|value| value.downcast_ref::<PersistentVolume>())
                    && let Some(csi) = &volume.csi
                {
                    state
                        .staged_as
                        .insert((csi.driver.as_str().into(), csi.handle_hash()), volume.name.clone());
                }
                state.answers.insert(path, (value, Instant::now()));
            }
            None => {
                let State { failing, wanted, open, followed, .. } = &mut *state;
                let (backoff, due) = failing.entry(job).or_insert((Backoff::default(), Instant::now()));
                *due = Instant::now() + backoff.lengthen();
                wanted.retain(|question| question.job != job || !open.remove(&question.path));
                followed.retain(|path| open.contains(path));
            }
        }
    }
}

fn events_path(pod: &Pod, more_fields: &str) -> String {
    let namespace = escaped(pod.namespace.as_ref().map_or("", |namespace| namespace.as_str()));
    let selector = escaped(&format!("involvedObject.uid={}{more_fields}", pod.uid));
    format!("/api/v1/namespaces/{namespace}/events?limit={MAX_EVENTS}&fieldSelector={selector}")
}

pub(super) fn node_path(name: &str) -> String {
    format!("/api/v1/nodes/{}", escaped(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wanted(lookups: &Lookups) -> Vec<&'static str> {
        lock(&lookups.state).wanted.iter().map(|question| question.job).collect()
    }

    #[test]
    fn a_job_that_fails_backs_off_and_holds_up_no_other() {
        let lookups = Lookups::default();
        assert!(["a", "b"].iter().all(|name| matches!(lookups.volume(name), Fact::Pending)));
        lookups.node("a", LONG);
        let first = lock(&lookups.state).wanted.pop_front().unwrap();
        lookups.store(first, None);

        assert!(["a", "b", "c"].iter().all(|name| matches!(lookups.volume(name), Fact::Unavailable)));
        assert!(matches!(lookups.needs_attach("a"), Fact::Pending));
        assert_eq!(wanted(&lookups), ["get nodes", "get CSI drivers"]);
    }
}
