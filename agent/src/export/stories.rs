//! Decides which trace each call, helper and incident belongs to, and makes their spans.
//!
//! A span is exported only when it ends, and a stuck call may never end. So an incident makes separate,
//! finished `stuck` spans at once, as children of the span that is still to come. IDs are derived from what
//! they stand for, which lets a child name its parent first.

use super::{
    NamedHelper, NamedOperation, attributes,
    span::{Attributes, Span, Trace},
};
use crate::model::{
    Change, Helper, HelperKind, Moment, Operation, State, Syscall, Text, Use,
    bounded::Cache,
    kubelet::{Role, VolumePath},
};
use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash, RandomState},
    time::Duration,
};

const MAX_STORIES: usize = 4096;
/// For `--show-traces`.
const MAX_KEPT_SPANS: usize = 200;
/// Pods of one incident that get a stuck span of their own.
const MAX_PODS: usize = 256;
const MAX_REMINDER_GAP: Duration = Duration::from_secs(300);

/// What a trace is about.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Topic {
    /// A pod's volume by its name, or a staged one by its path.
    Volume {
        pod: Option<String>,
        name: Text,
        tear_down: bool,
    },
    Process(u32),
    Incident(String),
}

struct Story {
    root: Span,
    spans: Vec<Span>,
    /// The incidents that keep it open.
    holds: Vec<String>,
}

/// An open incident, whose stuck spans are repeated while it lasts.
struct Reminder {
    change: Change,
    due: Moment,
    gap: Duration,
    traces: Vec<Topic>,
}

pub struct Stories {
    ids: RandomState,
    serial: u64,
    /// A trace ends after this long without news. By then whatever is in flight has become an incident.
    quiet: Duration,
    keeps_spans: bool,
    stories: HashMap<Topic, Story>,
    /// Staging traces that a pod's set-up has continued, and outermost helpers' traces.
    continued: Cache<Topic, Topic>,
    of_helpers: Cache<(u32, Moment), Topic>,
    reminders: HashMap<String, Reminder>,
    /// What is ready to leave: routine spans, urgent spans, and whole traces if they are kept.
    pub routine: Vec<Span>,
    pub urgent: Vec<Span>,
    pub finished: Vec<Trace>,
}

fn volume_topic(path: &VolumePath, tear_down: bool) -> Topic {
    let name =
        path.name.clone().filter(|_| path.pod_uid.is_some()).unwrap_or_else(|| path.mount_point.clone());
    Topic::Volume { pod: path.pod_uid.clone(), name, tear_down }
}

impl Stories {
    pub fn new(longest_timeout: Duration, keeps_spans: bool) -> Self {
        Self {
            ids: RandomState::new(),
            serial: 0,
            quiet: longest_timeout + Duration::from_secs(5),
            keeps_spans,
            stories: HashMap::new(),
            continued: Cache::new(MAX_STORIES),
            of_helpers: Cache::new(MAX_STORIES),
            reminders: HashMap::new(),
            routine: Vec::new(),
            urgent: Vec::new(),
            finished: Vec::new(),
        }
    }

    fn id(&self, of: impl Hash) -> u64 {
        self.ids.hash_one(of).max(1)
    }

    fn fresh_id(&mut self) -> u64 {
        self.serial += 1;
        self.id(self.serial)
    }

    fn call_id(&self, call: &Operation) -> u64 {
        self.id(("call", call.tid, call.started))
    }

    fn helper_id(&self, helper: &Helper) -> u64 {
        self.id(("helper", helper.process.pid, helper.started))
    }

    /// The topic of the first volume among `paths`. A pod's set-up continues the staging that it binds from.
    fn topic<'a>(&mut self, paths: impl Iterator<Item = &'a Text>, tear_down: bool, pid: u32) -> Topic {
        let mut volumes = paths.filter_map(VolumePath::parse);
        let Some(first) = volumes.next() else { return Topic::Process(pid) };
        let topic = volume_topic(&first, tear_down);
        if let Some(earlier) = self.continued.get(&topic).filter(|earlier| self.stories.contains_key(earlier))
        {
            return earlier.clone();
        }
        let staging =
            volumes.find(|path| path.role == Role::Staging).map(|path| volume_topic(&path, tear_down));
        let is_free = |staging: &Topic| {
            self.stories.contains_key(staging) && !self.continued.iter().any(|(_, taken)| taken == staging)
        };
        let Some(staging) = staging.filter(|staging| !self.stories.contains_key(&topic) && is_free(staging))
        else {
            return topic;
        };
        self.continued.insert(topic, staging.clone());
        staging
    }

    /// A helper and all below it share a trace. `call` decides it if the helpers' own arguments do not.
    fn helper_topic(&mut self, helper: &Helper, call: Option<&Operation>) -> Topic {
        let outermost = helper.lineage().last().unwrap_or(helper);
        let key = (outermost.process.pid, outermost.started);
        if let Some(topic) = self.of_helpers.get(&key) {
            return topic.clone();
        }
        let paths =
            outermost.paths.iter().chain(&helper.paths).chain(call.into_iter().flat_map(Operation::paths));
        let topic = self.topic(paths, outermost.kind == HelperKind::Unmount, key.0);
        self.of_helpers.insert(key, topic.clone());
        topic
    }

    fn call_topic(&mut self, call: &Operation) -> Topic {
        match &call.helper {
            Some(helper) => self.helper_topic(helper, Some(call)),
            None => self.topic(call.paths(), call.syscall == Syscall::Umount2, call.caller.pid),
        }
    }

    /// Whether a span already names this helper, or one above it, as its parent.
    pub fn expects(&self, helper: &Helper) -> bool {
        helper.lineage().last().is_some_and(|outermost| {
            self.of_helpers.get(&(outermost.process.pid, outermost.started)).is_some()
        })
    }

    /// Puts a span into its trace, which this begins if need be. Returns the trace's ID.
    fn add(&mut self, topic: &Topic, mut span: Span, uses: &[Use], urgent: bool) -> u128 {
        if !self.stories.contains_key(topic) {
            self.begin(topic, &span);
        }
        let Some(story) = self.stories.get_mut(topic) else { return 0 };
        let root = &mut story.root;
        (span.trace_id, span.parent) = (root.trace_id, span.parent.or(Some(root.id)));
        (root.start, root.end) = (root.start.min(span.start), root.end.max(span.end));
        root.error = span.error.clone();
        if root.attribute("k8s.pod.name").is_none() && !uses.is_empty() {
            root.attributes = attributes::of_uses(uses);
        }
        if self.keeps_spans && story.spans.len() < MAX_KEPT_SPANS {
            story.spans.push(span.clone());
        }
        if urgent { &mut self.urgent } else { &mut self.routine }.push(span);
        root.trace_id
    }

    fn begin(&mut self, topic: &Topic, first: &Span) {
        if self.stories.len() >= MAX_STORIES {
            self.end_stories(|story| story.holds.is_empty());
        }
        let name = match topic {
            Topic::Volume { tear_down: false, .. } => "volume set-up",
            Topic::Volume { tear_down: true, .. } => "volume tear-down",
            Topic::Process(_) => "mount calls",
            Topic::Incident(_) => "volume fault",
        };
        let trace_id = u128::from(self.fresh_id()) << 64 | u128::from(self.fresh_id());
        let root =
            Span { trace_id, ..span(self.fresh_id(), None, name, first.start, first.end, Vec::new(), None) };
        self.stories.insert(topic.clone(), Story { root, spans: Vec::new(), holds: Vec::new() });
    }

    pub fn operation(&mut self, named: &NamedOperation, now: Moment) -> u128 {
        let call = &named.operation;
        let start = call
            .sequence
            .as_ref()
            .filter(|_| !call.is_step())
            .map_or(call.started, |sequence| sequence.started);
        let parent = call.helper.as_ref().map(|helper| self.helper_id(helper));
        let error = call.errno.map(|errno| errno.to_string());
        let span = span(
            self.call_id(call),
            parent,
            call.syscall,
            start,
            call.ended.unwrap_or(now),
            attributes::of_operation(named),
            error,
        );
        let topic = self.call_topic(call);
        self.add(&topic, span, &named.uses, false)
    }

    pub fn helper(&mut self, named: &NamedHelper, now: Moment) -> u128 {
        let helper = &named.helper;
        let parent = helper.parent.as_ref().map(|parent| self.helper_id(parent));
        let error = named.ending.filter(|ending| helper.failed(*ending)).map(|ending| ending.to_string());
        let end = named.ended.unwrap_or(now);
        let span = span(
            self.helper_id(helper),
            parent,
            &helper.process.comm,
            helper.started,
            end,
            attributes::of_helper(named),
            error,
        );
        let topic = self.helper_topic(helper, None);
        self.add(&topic, span, &named.uses, false)
    }

    /// Returns the IDs of the incident's traces.
    pub fn incident(&mut self, change: &Change) -> Vec<String> {
        let earlier = self.reminders.remove(&change.id);
        let gap = (change.finding.age.deadline - change.finding.age.since).max(Duration::from_secs(1));
        let mut reminder = earlier.unwrap_or(Reminder {
            change: change.clone(),
            due: change.time + gap,
            gap,
            traces: Vec::new(),
        });
        let (before, after) = (&reminder.change.finding, &change.finding);
        let has_newcomer = after.diagnosis.pods.len() > before.diagnosis.pods.len()
            || after.calls.len() + after.helpers.len() > before.calls.len() + before.helpers.len();
        reminder.change = change.clone();
        if change.state == State::Closed {
            self.close_incident(&reminder);
        } else if change.is_news || has_newcomer {
            self.stuck_spans(&mut reminder, change.time);
        }
        let ids = self.ids_of(&reminder.traces);
        if change.state != State::Closed {
            self.reminders.insert(change.id.clone(), reminder);
        }
        ids
    }

    pub fn trace_ids(&self, incident: &str) -> Vec<String> {
        self.reminders.get(incident).map(|reminder| self.ids_of(&reminder.traces)).unwrap_or_default()
    }

    fn ids_of(&self, topics: &[Topic]) -> Vec<String> {
        topics
            .iter()
            .filter_map(|topic| self.stories.get(topic))
            .map(|story| format!("{:032x}", story.root.trace_id))
            .collect()
    }

    /// One under each stuck call and helper, and one for each other pod, so that any pod's name finds the incident.
    fn stuck_spans(&mut self, reminder: &mut Reminder, now: Moment) {
        let change = reminder.change.clone();
        let (finding, diagnosis) = (&change.finding, &change.finding.diagnosis);
        let use_among = |paths: Vec<&Text>| {
            paths.iter().find_map(|path| finding.uses.iter().find(|each| path.is_within(&each.path)))
        };
        let mut places = Vec::new();
        for call in &finding.calls {
            let victim = diagnosis.victims.iter().find(|victim| victim.tid == call.tid);
            places.push((
                self.call_topic(call),
                Some(self.call_id(call)),
                call.started,
                use_among(call.paths().collect()),
                victim,
            ));
        }
        for helper in &finding.helpers {
            let victim = diagnosis.victims.iter().find(|victim| victim.pid == helper.process.pid);
            let since = finding.age.since.max(helper.started);
            places.push((
                self.helper_topic(helper, None),
                Some(self.helper_id(helper)),
                since,
                use_among(helper.paths.iter().collect()),
                victim,
            ));
        }
        let mut spans: Vec<_> = places
            .into_iter()
            .map(|(topic, parent, since, place, victim)| {
                (topic, parent, since, place.and_then(|place| place.pod.as_ref()), place, victim)
            })
            .collect();
        let elsewhere = |pod, place| {
            (
                Topic::Incident(change.id.clone()),
                None,
                finding.age.since,
                pod,
                place,
                diagnosis.victims.first(),
            )
        };
        for pod in diagnosis.pods.iter().take(MAX_PODS) {
            if !spans.iter().any(|span| span.3 == Some(pod)) {
                spans.push(elsewhere(
                    Some(pod),
                    finding.uses.iter().find(|each| each.pod.as_ref() == Some(pod)),
                ));
            }
        }
        if spans.is_empty() {
            spans.push(elsewhere(None, finding.uses.first()));
        }
        for (topic, parent, since, pod, place, victim) in spans {
            let stuck = span(
                self.fresh_id(),
                parent,
                "stuck",
                since,
                now,
                attributes::of_incident(&change, pod, place, victim),
                Some(diagnosis.summary.clone()),
            );
            self.add(&topic, stuck, place.map_or(&[], std::slice::from_ref), true);
            if !reminder.traces.contains(&topic) {
                self.stories
                    .get_mut(&topic)
                    .into_iter()
                    .for_each(|story| story.holds.push(change.id.clone()));
                reminder.traces.push(topic);
            }
        }
    }

    fn close_incident(&mut self, reminder: &Reminder) {
        let (change, finding) = (&reminder.change, &reminder.change.finding);
        for topic in &reminder.traces {
            let Some(story) = self.stories.get_mut(topic) else { continue };
            story.holds.retain(|id| *id != change.id);
            let uid = story.root.attribute("k8s.pod.uid");
            let place = finding
                .uses
                .iter()
                .find(|each| each.pod.as_ref().map(|pod| pod.uid.as_str()) == uid)
                .or(finding.uses.first());
            let attributes = attributes::of_incident(
                change,
                place.and_then(|place| place.pod.as_ref()),
                place,
                finding.diagnosis.victims.first(),
            );
            let whole = span(
                self.fresh_id(),
                None,
                "incident",
                finding.age.since,
                change.time,
                attributes,
                Some(finding.diagnosis.summary.clone()),
            );
            self.add(topic, whole, &[], true);
        }
    }

    /// Repeats the stuck spans that are due, and ends the traces that have gone quiet.
    pub fn tick(&mut self, now: Moment) {
        let due: Vec<_> = self.reminders.extract_if(|_, reminder| reminder.due <= now).collect();
        for (id, mut reminder) in due {
            self.stuck_spans(&mut reminder, now);
            reminder.gap = (2 * reminder.gap).min(MAX_REMINDER_GAP);
            reminder.due = now + reminder.gap;
            self.reminders.insert(id, reminder);
        }
        let quiet = self.quiet;
        self.end_stories(|story| story.holds.is_empty() && now - story.root.end >= quiet);
    }

    pub fn end_all(&mut self) {
        self.end_stories(|_| true);
    }

    fn end_stories(&mut self, is_over: impl Fn(&Story) -> bool) {
        let mut ended: Vec<_> =
            self.stories.extract_if(|_, story| is_over(story)).map(|(_, story)| story).collect();
        if !ended.is_empty() {
            self.continued.retain(|_, staging| self.stories.contains_key(staging));
        }
        ended.sort_by_key(|story| story.root.start);
        for Story { root, mut spans, .. } in ended {
            if self.keeps_spans {
                spans.push(root.clone());
                self.finished.push(Trace(spans));
            }
            self.routine.push(root);
        }
    }
}

fn span(
    id: u64,
    parent: Option<u64>,
    name: impl ToString,
    start: Moment,
    end: Moment,
    attributes: Attributes,
    error: Option<String>,
) -> Span {
    Span { trace_id: 0, id, parent, name: name.to_string(), start, end, attributes, error }
}
