//! Builds the rows of an incident's waterfall from the journal's finished work and the work that is still stuck.

use super::{axis, case::Case, words};
use crate::model::{
    Diagnosis, Helper, Moment, Pod, ReportInput, Snapshot, Text, Volume, VolumeMount,
    csi::{Call, StuckCall},
    journal::{Entry, Work},
    plural,
    snapshot::Wait,
};
use std::sync::Arc;

const MAX_ROWS: usize = 40;
const MAX_REQUESTS: usize = 4;
const MAX_DEPTH: usize = 4;

/// Other work is shown if it is within the incident's own duration of it. These are the bounds of that margin.
const MARGIN_SECONDS: (f64, f64) = (10.0, 300.0);

/// If there are too many rows, earlier kinds are kept first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Incident,
    Stuck,
    Failed,
    Held,
    Done,
    Request,
}

pub struct Row {
    pub kind: Kind,
    pub name: String,
    /// This names the process and its pod.
    pub who: String,
    /// This is the path or the command line.
    pub detail: String,
    pub outcome: String,
    pub start: f64,
    pub end: f64,
    /// With several attempts, the row runs from the first to the last.
    pub tries: u64,
    pub depth: usize,
    /// This is set if other rows can go under the row.
    own: Option<Parent>,
    parent: Option<Parent>,
    requests: Vec<Row>,
}

/// Work runs under a helper, which is known by its PID, or else under a CSI call.
#[derive(PartialEq)]
enum Parent {
    Helper(u32),
    CsiCall(String),
}

impl Parent {
    fn of(helper: Option<&Helper>, call: Option<&Arc<Call>>) -> Option<Self> {
        helper
            .map(|helper| Self::Helper(helper.process.pid))
            .or(call.map(|call| Self::CsiCall(call.lasting_id())))
    }
}

pub struct Trace {
    /// Each row is followed by its children.
    pub rows: Vec<Row>,
    /// The incident began at this time.
    pub since: f64,
    pub left_out: usize,
}

/// Returns `None` if the incident has no readable time.
pub fn trace(input: &ReportInput, case: &Case) -> Option<Trace> {
    let (incident, diagnosis) = (case.incident, &case.incident.diagnosis);
    let since = axis::parse(&incident.since)?;
    let until = since + axis::seconds(incident.age_ms as f64);
    let own = Row {
        who: diagnosis.cause.to_string(),
        outcome: case.status().to_lowercase(),
        ..Row::new(Kind::Incident, "incident".to_owned(), since, until)
    };
    let margin = (until - since).clamp(MARGIN_SECONDS.0, MARGIN_SECONDS.1);
    let ended = input.timeline.entries.iter().filter_map(|entry| {
        let Entry::Work { work, count, until: last } = entry else { return None };
        let is_in_trace = work.trace_id.as_ref().is_some_and(|id| incident.trace_ids.contains(id));
        if !is_in_trace && !involves(diagnosis, &work.pods, work.volume.as_ref()) {
            return None;
        }
        let mut row = Row::ended(work, *count, last)?;
        // This work succeeded, but waited for at least half of the incident.
        if row.kind == Kind::Done
            && row.tries == 1
            && row.end.min(until) - row.start.max(since) > (until - since) / 2.0
        {
            row.kind = Kind::Held;
        }
        (is_in_trace || (row.end >= since - margin && row.start <= until + margin)).then_some(row)
    });
    let stuck = case.snapshot(input).map(|snapshot| stuck(snapshot, diagnosis)).unwrap_or_default();
    let mut rows: Vec<_> = [own].into_iter().chain(stuck).chain(ended).collect();
    let distance = |row: &Row| (row.start - since).abs();
    rows.sort_by(|one, other| one.kind.cmp(&other.kind).then(distance(one).total_cmp(&distance(other))));
    let left_out = rows.len().saturating_sub(MAX_ROWS);
    rows.truncate(MAX_ROWS);
    Some(Trace { rows: nested(rows), since, left_out })
}

fn involves<'a>(
    diagnosis: &Diagnosis,
    pods: impl IntoIterator<Item = &'a Pod>,
    volume: Option<&Volume>,
) -> bool {
    // The name of a volume that is not persistent means something only within its pod.
    let is_same = |one: &Volume, other: &Volume| {
        (one.pv.is_some() && one.pv == other.pv)
            || (one.handle.is_some() && one.handle == other.handle && one.driver == other.driver)
    };
    pods.into_iter().any(|pod| diagnosis.pods.iter().any(|other| pod.uid == other.uid))
        || volume.is_some_and(|volume| diagnosis.volumes.iter().any(|other| is_same(volume, other)))
}

fn stuck(snapshot: &Snapshot, diagnosis: &Diagnosis) -> Vec<Row> {
    let is_ours =
        |uses: &[VolumeMount]| uses.iter().any(|each| involves(diagnosis, &each.pod, Some(&each.volume)));
    let is_victim = |wait: &Wait| diagnosis.victims.iter().any(|victim| wait.tids.contains(&victim.tid));
    let is_culprit = |pid| diagnosis.culprit.as_ref().is_some_and(|culprit| culprit.pid == Some(pid));
    let waits: Vec<_> = snapshot.waits.iter().filter(|wait| is_victim(wait) || is_ours(&wait.uses)).collect();
    let running =
        snapshot.helpers.iter().filter(|each| is_culprit(each.helper.process.pid) || is_ours(&each.uses));
    let mut helpers: Vec<_> = (waits.iter().filter_map(|wait| Some((helper_of(wait)?, &wait.uses))))
        .chain(running.map(|each| (&*each.helper, &each.uses)))
        .flat_map(|(helper, uses)| helper.lineage().map(move |helper| (helper, uses)))
        .collect();
    helpers.sort_by_key(|(helper, _)| helper.process.pid);
    helpers.dedup_by_key(|(helper, _)| helper.process.pid);
    let calls = snapshot.drivers.iter().flat_map(|driver| {
        let is_blamed = driver.pid.is_some_and(is_culprit);
        let open = driver
            .calls
            .iter()
            .filter(move |each| each.failure.is_none() && (is_blamed || is_ours(&each.uses)));
        open.map(|each| Row::calling(snapshot, &driver.name, each))
    });
    (calls.chain(helpers.into_iter().map(|(helper, uses)| Row::running(snapshot, helper, uses))))
        .chain(waits.iter().map(|wait| Row::waiting(snapshot, wait)))
        .collect()
}

fn helper_of(wait: &Wait) -> Option<&Helper> {
    wait.helper.as_deref().or_else(|| wait.call.as_ref()?.helper.as_deref())
}

/// Sorts the rows by time, and puts each helper's work under it.
fn nested(mut rows: Vec<Row>) -> Vec<Row> {
    // A row goes only under an earlier one, so there can be no cycle.
    let rank = |row: &Row| (row.kind != Kind::Incident, row.own.is_none());
    rows.sort_by(|one, other| {
        (rank(one).0.cmp(&rank(other).0))
            .then(one.start.total_cmp(&other.start))
            .then(rank(one).cmp(&rank(other)))
    });
    let mut placed: Vec<Row> = Vec::new();
    for mut row in rows {
        let is_parent =
            |other: &Row| other.own.is_some() && other.own == row.parent && row.start <= other.end;
        let mut place = placed.len();
        if let Some(parent) = placed.iter().rposition(is_parent) {
            let depth = placed[parent].depth;
            row.depth = MAX_DEPTH.min(depth + 1);
            place = parent + 1 + placed[parent + 1..].iter().take_while(|each| each.depth > depth).count();
        }
        let (depth, requests) = (row.depth + 1, std::mem::take(&mut row.requests));
        placed.splice(
            place..place,
            [row].into_iter().chain(requests.into_iter().map(|each| Row { depth, ..each })),
        );
    }
    placed
}

/// A bind is for the pod at its target, though its source belongs to every pod of the volume.
fn pods_at<'a>(target: Option<&Text>, uses: &'a [VolumeMount]) -> Vec<&'a Pod> {
    let is_there = |each: &VolumeMount| target.is_some_and(|target| target.is_within(&each.path));
    let is_known = uses.iter().any(is_there);
    uses.iter().filter(|each| !is_known || is_there(each)).flat_map(|each| &each.pod).collect()
}

/// A helper's row has its `comm` in its name already.
fn who<'a>(comm: Option<&Text>, pid: u32, pods: impl IntoIterator<Item = &'a Pod>) -> String {
    let process = comm.map_or(format!("pid {pid}"), |comm| format!("{comm} (pid {pid})"));
    let mut pods: Vec<_> = pods.into_iter().collect();
    pods.dedup();
    match pods[..] {
        [] => process,
        [pod] => format!("{process}, for {pod}"),
        _ => format!("{process}, for {}", plural(pods.len(), "pod")),
    }
}

impl Row {
    fn new(kind: Kind, name: String, start: f64, end: f64) -> Self {
        let (who, detail, outcome) = Default::default();
        let (own, parent, requests) = Default::default();
        Self { kind, name, who, detail, outcome, start, end, tries: 1, depth: 0, own, parent, requests }
    }

    fn ended(work: &Work, tries: u64, last: &str) -> Option<Self> {
        let first_end = axis::parse(&work.time)?;
        let start = first_end - axis::seconds(work.duration_ms);
        let end = axis::parse(last).filter(|_| tries > 1).unwrap_or(first_end).max(first_end);
        let call = work.csi_call_id.clone().map(Parent::CsiCall);
        let above = work.helper_pid.map(Parent::Helper);
        let (suffix, own, parent) = match (&work.command, &work.csi) {
            (Some(_), _) => (" helper".to_owned(), Some(Parent::Helper(work.pid)), above.or(call)),
            (None, Some(csi)) => (format!(" to {}", csi.driver), call, None),
            (None, None) => ("(2)".to_owned(), None, above.or(call)),
        };
        let (name, message) =
            (format!("{}{suffix}", work.name), work.csi.as_ref().and_then(|csi| csi.message.as_ref()));
        let path = work.target.as_ref().or(work.source.as_ref());
        Some(Self {
            who: who(work.command.is_none().then_some(&work.comm), work.pid, &work.pods),
            detail: work.command.clone().or(message.or(path).map(Text::to_string)).unwrap_or_default(),
            outcome: work.error.as_ref().map_or("ok".to_owned(), |error| format!("failed: {error}")),
            tries,
            own,
            parent,
            requests: Self::requests(work, start, first_end),
            ..Self::new(if work.error.is_some() { Kind::Failed } else { Kind::Done }, name, start, end)
        })
    }

    /// Returns the longest FUSE requests, sorted by time.
    fn requests(work: &Work, start: f64, end: f64) -> Vec<Self> {
        let mut requests: Vec<_> = (work.fuse_requests.iter())
            .map(|request| {
                let sent = end.min(start + axis::seconds(request.offset_ms));
                let answered = end.min(sent + axis::seconds(request.duration_ms));
                Self::new(Kind::Request, format!("FUSE {}", request.opcode), sent, answered)
            })
            .collect();
        requests.sort_by(|one, other| (other.end - other.start).total_cmp(&(one.end - one.start)));
        let shorter = requests.drain(MAX_REQUESTS.min(requests.len())..).count();
        requests.sort_by(|one, other| one.start.total_cmp(&other.start));
        if let Some(last) = requests.last_mut().filter(|_| shorter > 0) {
            last.who = format!("and {}", plural(shorter, "shorter request"));
        }
        requests
    }

    fn unfinished(snapshot: &Snapshot, name: String, started: Moment) -> Self {
        let now = axis::since_epoch(snapshot.clock.wall);
        Self::new(Kind::Stuck, name, now - (snapshot.clock.now - started).as_secs_f64(), now)
    }

    fn running(snapshot: &Snapshot, helper: &Helper, uses: &[VolumeMount]) -> Self {
        let process = &helper.process;
        Self {
            who: who(None, process.pid, pods_at(helper.paths.first(), uses)),
            detail: helper.command_line(),
            outcome: "still running".to_owned(),
            own: Some(Parent::Helper(process.pid)),
            parent: Parent::of(helper.parent.as_deref(), helper.csi_call.as_ref()),
            ..Self::unfinished(snapshot, format!("{} helper", process.comm), helper.started)
        }
    }

    fn calling(snapshot: &Snapshot, driver: &Text, StuckCall { call, uses, .. }: &StuckCall) -> Self {
        Self {
            who: who(Some(&call.kubelet.comm), call.kubelet.pid, pods_at(call.request.target.as_ref(), uses)),
            detail: call.path().map(Text::to_string).unwrap_or_default(),
            outcome: "no answer".to_owned(),
            own: Parent::of(None, Some(call)),
            ..Self::unfinished(snapshot, format!("{} to {driver}", call.request.method), call.started)
        }
    }

    fn waiting(snapshot: &Snapshot, wait: &Wait) -> Self {
        let syscall = wait.call.as_ref().map(|call| call.syscall.to_string()).or(wait.syscall.clone());
        let mut name = syscall.map_or("wait".to_owned(), |name| format!("{name}(2)"));
        if wait.tids.len() > 1 {
            name += &format!(" in {} threads", wait.tids.len());
        }
        let target =
            wait.call.as_ref().and_then(|call| call.subject()).or_else(|| helper_of(wait)?.paths.first());
        let comm = snapshot.processes.get(&wait.pid).map(|process| &process.comm);
        Self {
            who: who(comm, wait.pid, pods_at(target.or(wait.path.as_ref()), &wait.uses)),
            detail: wait.path.as_ref().map(Text::to_string).unwrap_or_default(),
            outcome: match wait.obstacle.request {
                Some(opcode) => format!("no answer to {opcode}"),
                None => "still waiting".to_owned(),
            },
            parent: Parent::of(helper_of(wait), wait.csi_call()),
            ..Self::unfinished(snapshot, name, wait.age.since)
        }
    }

    pub fn length(&self) -> String {
        let span = words::span(self.end - self.start);
        if self.tries > 1 { format!("{} times in {span}", self.tries) } else { span.to_string() }
    }
}
