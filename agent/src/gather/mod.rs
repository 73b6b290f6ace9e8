//! Builds a snapshot of the node by expanding from the symptoms: to filesystems, devices, servers and processes.
//!
//! Expansion starts at half the timeout, so that progress has been sampled twice by the deadline.

mod abandoned;
mod activity;
mod aftermath;
mod cluster;
mod departures;
mod failures;
mod filesystems;
mod fuse;
mod health;
mod helpers;
mod history;
mod missing;
mod mounts;
mod names;
mod overview;
mod processes;
mod thread_index;
mod transfers;
mod waits;

use crate::{
    host::{KernelLog, MountTable, Node},
    kernel::{CallTable, FuseHolder, Inspector, References, Thread},
    model::{
        Death, Device, Helper, Job, Moment, Resource, Snapshot, Text, TimeoutKind, Timeouts, VolumeMount,
        WaitTarget,
        bounded::Cache,
        fuse::{Opcode, Request},
        kubelet::VolumePath,
        snapshot::Age,
    },
    track::Symptoms,
    util,
    util::Fresh,
};
pub use names::Names;
use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};
use thread_index::ThreadIndex;

pub struct Settings {
    pub node_name: Text,
    pub timeouts: Timeouts,
    pub show_file_names: bool,
}

pub struct Gatherer {
    pub inspector: Inspector,
    calls: CallTable,
    node: Arc<Node>,
    names: Arc<Names>,
    settings: Settings,
    kernel_log: Option<KernelLog>,
    history: history::History,
    health: health::Health,
    mounts: mounts::Mounts,
    abandoned: abandoned::Abandoned,
    cluster: cluster::Watch,
    departures: departures::Departures,
    call_facts: Cache<failures::LoopKey, failures::KnownFacts>,
    /// The daemons that were found by looking, since they had not replied, and when.
    found_daemons: HashMap<Device, (u32, Moment)>,
    deaths: Cache<u32, Death>,
    /// Helpers that one sweep did not find.
    vanished: Cache<u32, ()>,
    holders: Fresh<Option<Arc<[FuseHolder]>>>,
    /// By thread and the start of its wait.
    paths: Cache<(u32, Moment), Option<Text>>,
    /// By thread and the start of its call: what the call last waited for.
    obstacles: Cache<(u32, Moment), WaitTarget>,
    /// Whether the last snapshot had anything in it, so that the next will need every thread too.
    troubled: bool,
    threads_seen: usize,
}

/// One snapshot in the making.
struct Pass<'a> {
    gatherer: &'a mut Gatherer,
    thread_index: &'a ThreadIndex<'a>,
    requests: &'a [Request],
    snapshot: Snapshot,
    /// Whatever began after this is too young to matter.
    cutoff: Moment,
    /// When this look began. The agent may have been stopped or starved since.
    began: Moment,
    uses: HashMap<Text, Vec<VolumeMount>>,
    /// Processes that a diagnosis may have to look into.
    suspects: BTreeSet<u32>,
    references: Option<Arc<References>>,
    node_mounts: Option<Arc<MountTable>>,
}

impl Gatherer {
    pub fn new(
        inspector: Inspector,
        calls: CallTable,
        node: Arc<Node>,
        names: Arc<Names>,
        kernel_log: Option<KernelLog>,
        settings: Settings,
    ) -> Self {
        Self {
            inspector,
            calls,
            node,
            names,
            kernel_log,
            history: history::History::new(settings.timeouts.default),
            settings,
            health: health::Health::default(),
            mounts: mounts::Mounts::default(),
            abandoned: abandoned::Abandoned::default(),
            cluster: cluster::Watch::default(),
            departures: departures::Departures::default(),
            call_facts: Cache::new(1024),
            found_daemons: HashMap::new(),
            deaths: Cache::new(4096),
            vanished: Cache::new(1024),
            holders: Fresh::default(),
            paths: Cache::new(2048),
            obstacles: Cache::new(2048),
            troubled: false,
            threads_seen: 0,
        }
    }

    /// Finds what was there before the agent: kubelet and the FUSE daemons.
    /// Returns the helpers that are running.
    pub fn survey(&mut self) -> Vec<Helper> {
        let threads = self.sweep(true, &mut Vec::new());
        let thread_index = ThreadIndex::new(&threads);
        let is_kubelet = |thread: &&Thread| {
            thread.comm() == *"kubelet"
                && crate::model::cgroup::pod_uid(&self.inspector.cgroup(thread)).is_none()
        };
        if let Some(kubelet) = thread_index.leaders().filter(is_kubelet).min_by_key(|thread| thread.started())
        {
            self.node.set_kubelet(kubelet.pid());
        }
        self.inspector.list_filesystems(util::now());
        self.find_daemons(&thread_index);
        self.survey_mounts(&thread_index);
        self.running_helpers(&thread_index)
    }

    pub fn timeout(&self) -> Duration {
        self.settings.timeouts.default
    }

    pub fn cutoff(&self, now: Moment) -> Moment {
        Moment(now.0.saturating_sub(self.settings.timeouts.shortest().as_nanos() as u64 / 2))
    }

    /// Also returns the helpers that turn out to have done their job.
    pub fn snapshot(&mut self, mut symptoms: Symptoms) -> (Snapshot, Vec<Arc<Helper>>) {
        let (began, mut gaps) = (util::now(), Vec::new());
        self.departures.begin_scan();
        let mut threads = self.sweep(self.troubled, &mut gaps);
        let requests = self.inspector.fuse_requests();
        let cutoff = self.cutoff(util::now());
        // The tracker can be behind the kernel.
        symptoms.calls.retain(|call| call.device.is_some() || self.calls.has(call.tid, call.started));
        symptoms.failures.retain(|(call, tries)| !self.is_routine(call, tries));
        self.note_activity(&symptoms);
        let is_check_due = self.is_check_due();
        let mut resources = self.unhealthy_filesystems(&mut symptoms, is_check_due, cutoff);
        let has_odd_mounts = self.watch_mounts(std::mem::take(&mut symptoms.changes), is_check_due, cutoff);
        resources.extend(self.watch_abandoned(&threads, util::now()));
        let old_requests = requests.iter().filter(|request| {
            request.sent <= cutoff && ![Opcode::SETLKW, Opcode::INIT].contains(&request.opcode)
        });
        let slow: BTreeSet<_> = old_requests.map(|request| request.connection).collect();
        if !slow.is_empty() {
            let mounts = self.node.mounts().unwrap_or_default();
            let on_node =
                slow.into_iter().filter(|connection| mounts.of_device(*connection).next().is_some());
            resources.extend(on_node.map(Resource::Filesystem));
        }

        let was_troubled = self.troubled;
        self.troubled = !(resources.is_empty()
            && symptoms.calls.is_empty()
            && symptoms.helper_failures.is_empty()
            && symptoms.failures.is_empty()
            && symptoms.walks.is_empty())
            || has_odd_mounts
            || symptoms.helpers.iter().any(|helper| helper.started <= cutoff)
            || threads
                .iter()
                .any(|thread| self.inspector.sleeper(thread).is_some_and(|sleeper| sleeper.since <= cutoff));
        if self.troubled && !was_troubled {
            threads = self.sweep(true, &mut gaps);
        }
        self.threads_seen = threads.len();
        let mut snapshot =
            Snapshot::empty(self.settings.node_name.clone(), util::clock(), self.settings.timeouts.clone());
        snapshot.gaps = gaps;
        snapshot.cluster = self.cluster_facts();
        let gathered = if self.troubled {
            let thread_index = &ThreadIndex::new(&threads);
            let pass = Pass {
                gatherer: self,
                thread_index,
                requests: &requests,
                snapshot,
                cutoff,
                began,
                uses: HashMap::new(),
                suspects: BTreeSet::new(),
                references: None,
                node_mounts: None,
            };
            pass.expand(&symptoms, resources)
        } else {
            self.node.tidy();
            (snapshot, Vec::new())
        };
        self.history.forget_unsampled();
        self.forget_past_states();
        gathered
    }

    fn sweep(&mut self, everyone: bool, gaps: &mut Vec<String>) -> Vec<Thread> {
        self.inspector
            .sweep(everyone)
            .inspect_err(|error| gaps.push(format!("Threads could not be listed: {error:#}.")))
            .unwrap_or_default()
    }
}

impl<'a> Pass<'a> {
    fn expand(
        mut self,
        symptoms: &'a Symptoms,
        mut resources: Vec<Resource>,
    ) -> (Snapshot, Vec<Arc<Helper>>) {
        self.gatherer.inspector.list_filesystems(self.snapshot.clock.now);
        self.gatherer.kernel_log.iter_mut().for_each(KernelLog::catch_up);
        self.add_waits(symptoms);
        resources.extend(self.snapshot.waits.iter().filter_map(|wait| wait.obstacle.resource));
        resources.extend(
            self.snapshot.waits.iter().filter_map(|wait| wait.obstacle.overlay.map(Resource::Filesystem)),
        );
        resources.extend(self.add_failures(symptoms));
        self.add_resources(resources);
        self.add_abandoned();
        self.add_bad_states();
        self.set_wait_deadlines();
        let dismissed = self.add_helpers(symptoms);
        self.add_walks(symptoms);
        self.snapshot.churn = symptoms.churn.clone();
        self.add_processes();
        (self.snapshot, dismissed)
    }

    /// The volumes that the paths name, and their pods.
    fn uses_of<'p>(&mut self, paths: impl Iterator<Item = &'p Text>) -> Vec<VolumeMount> {
        let (mut uses, mut seen) = (Vec::new(), BTreeSet::new());
        for path in paths.filter_map(VolumePath::parse) {
            let found = self
                .uses
                .entry(path.mount_point.clone())
                .or_insert_with(|| self.gatherer.names.all_of_path(&path));
            uses.extend(found.iter().filter(|each| seen.insert(each.path.clone())).cloned());
        }
        uses
    }

    /// Whether the pods that a job was for have gone, so that no further try will come.
    fn is_deserted(&mut self, job: Option<Job>, uses: &[VolumeMount], last_try: Moment) -> bool {
        let Gatherer { departures, names, .. } = self.gatherer;
        job.is_some_and(|job| departures.is_deserted(names, &job, uses, last_try, self.snapshot.clock.now))
    }

    /// Read once a pass. An empty table, and a note of the gap, if it cannot be read.
    fn node_mounts(&mut self) -> Arc<MountTable> {
        let known = self.node_mounts.take().map_or_else(|| self.gatherer.node.mounts(), Ok);
        self.node_mounts = known.clone().ok();
        known.unwrap_or_else(|why| {
            self.gap(format!("The node's mount table is missing, and with it some pods: {why}."));
            Arc::default()
        })
    }

    fn age(
        &self,
        kind: TimeoutKind,
        since: Moment,
        is_lower_bound: bool,
        fstype: Option<&Text>,
        uses: &[VolumeMount],
    ) -> Age {
        let driver = uses.iter().find_map(|each| each.volume.driver.as_ref());
        let mut deadline = since + self.snapshot.timeouts.of(kind, fstype, driver);
        // What was seen before its deadline may have ended since. The next look decides.
        if deadline > self.began {
            deadline = deadline.max(self.snapshot.clock.now + Duration::from_nanos(1));
        }
        Age { since, is_lower_bound, deadline }
    }

    fn gap(&mut self, text: String) {
        if !self.snapshot.gaps.contains(&text) && self.snapshot.gaps.len() < 16 {
            self.snapshot.gaps.push(text);
        }
    }
}
