//! Makes one timeline of a subject's records, with retries folded. It is pure.

use super::Stream;
use crate::model::{
    Culprit, Incident, Pod, State, Subject, Text, Volume,
    journal::{Entry, Record, Timeline, Work},
};
use std::{
    collections::{BTreeSet, HashMap},
    io,
};

const MAX_ENTRIES: usize = 5000;

/// Counts what a reader had to skip.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ReadErrors {
    pub damaged: u64,
    pub newer_files: u64,
}

/// Collects a subject's other names. A pod has only a UID until its name is known, and a staging directory
/// has neither pod nor claim.
struct Aliases<'a> {
    subject: Option<&'a Subject>,
    uids: BTreeSet<String>,
    volumes: BTreeSet<Text>,
    /// If the subject is an incident, this holds its last record and that record's paths.
    incident: Option<(Box<Incident>, Vec<Text>)>,
}

fn volume_names(volume: &Volume) -> impl Iterator<Item = &Text> {
    volume.pv.iter().chain(&volume.handle)
}

impl Aliases<'_> {
    fn learn(&mut self, pods: &[Pod], volumes: &[Volume], are_one_use: bool) {
        let Some(subject) = self.subject else { return };
        let own: Vec<_> = pods.iter().filter(|pod| subject.is_pod(pod)).map(|pod| pod.uid.clone()).collect();
        let is_own = |volume: &&Volume| subject.is_volume(volume) || (are_one_use && !own.is_empty());
        self.volumes.extend(volumes.iter().filter(is_own).flat_map(volume_names).cloned());
        self.uids.extend(own);
    }

    /// The work of an incident is what was done for its pods, volumes and paths while it lasted.
    fn learn_incident(&mut self, incident: Box<Incident>, paths: Vec<Text>) {
        self.uids.extend(incident.diagnosis.pods.iter().map(|pod| pod.uid.clone()));
        self.volumes.extend(incident.diagnosis.volumes.iter().flat_map(volume_names).cloned());
        self.incident = Some((incident, paths));
    }

    fn is_in_period(&self, time: &str) -> bool {
        self.incident.as_ref().is_none_or(|(last, _)| {
            time >= last.since.as_str() && (last.state != State::Closed || time <= last.time.as_str())
        })
    }

    fn covers(&self, pods: &[Pod], volumes: &[Volume]) -> bool {
        let Some(subject) = self.subject else { return true };
        // Other pods' work on a shared volume is not part of this pod's history.
        let goes_by_volume = pods.is_empty() || !matches!(subject, Subject::Pod { .. } | Subject::PodUid(_));
        let is_own = |volume| {
            subject.is_volume(volume) || volume_names(volume).any(|name| self.volumes.contains(name))
        };
        pods.iter().any(|pod| self.uids.contains(&pod.uid)) || (goes_by_volume && volumes.iter().any(is_own))
    }

    fn covers_work(&self, work: &Work) -> bool {
        let paths: Vec<_> = work.target.iter().chain(&work.source).cloned().collect();
        self.covers(&work.pods, work.volume.as_slice())
            || self.incident.iter().any(|(_, own)| paths.iter().any(|path| own.contains(path)))
            || self.subject.is_some_and(|subject| subject.is_among(&paths, &[work.pid].into()))
    }
}

/// `read` gives a stream's records in order, and may be asked for each twice. `since` is a time as records have it.
/// An incident that is the subject is given whole, however old it is.
pub fn timeline(
    read: impl Fn(Stream, &mut dyn FnMut(Record)) -> io::Result<ReadErrors>,
    streams: &[Stream],
    subject: Option<&Subject>,
    since: &str,
) -> io::Result<Timeline> {
    let mut aliases = Aliases { subject, uids: BTreeSet::new(), volumes: BTreeSet::new(), incident: None };
    let id = subject.and_then(Subject::incident_id);
    for stream in streams.iter().filter(|_| subject.is_some()) {
        read(*stream, &mut |record| match record {
            Record::Work(work) => aliases.learn(&work.pods, work.volume.as_slice(), true),
            Record::Incident { incident, paths, .. } if id == Some(&incident.id) => {
                aliases.learn_incident(incident, paths)
            }
            Record::Incident { incident, .. } => {
                aliases.learn(&incident.diagnosis.pods, &incident.diagnosis.volumes, false)
            }
            _ => {}
        })?;
    }
    let mut builder = Builder { since: if id.is_some() { "" } else { since }, ..Builder::default() };
    for stream in streams {
        let errors = read(*stream, &mut |record| builder.add(record, &aliases))?;
        builder.timeline.damaged += errors.damaged;
        builder.timeline.newer_files += errors.newer_files;
    }
    Ok(builder.finish())
}

/// Two attempts are the same if the program or call, its arguments and its result are equal.
type Try = (Text, Option<String>, Option<Text>, Option<Text>, Option<String>);

#[derive(Default)]
struct Builder<'a> {
    since: &'a str,
    timeline: Timeline,
    /// Maps each incident's ID to its last record and the records that changed its diagnosis.
    incidents: HashMap<String, (Box<Incident>, Vec<Entry>)>,
    /// For each volume or target that keeps failing, this maps an attempt to its first index in the timeline.
    loops: HashMap<Option<Text>, HashMap<Try, usize>>,
}

fn verdict(incident: &Incident) -> impl PartialEq {
    let diagnosis = &incident.diagnosis;
    let culprit = diagnosis.culprit.clone().map(|culprit| Culprit { pid: None, ..culprit });
    (diagnosis.cause, diagnosis.severity, culprit)
}

impl Builder<'_> {
    fn add(&mut self, record: Record, aliases: &Aliases) {
        let is_recent = record.time() >= self.since;
        let id = aliases.subject.and_then(Subject::incident_id);
        match record {
            Record::Incident { incident, .. } if id == Some(&incident.id) => self.add_incident(incident),
            Record::Incident { .. } if id.is_some() => {}
            _ if !aliases.is_in_period(record.time()) => {}
            Record::Incident { incident, paths, ids } => {
                let diagnosis = &incident.diagnosis;
                let is_own =
                    |subject: &Subject| subject.is_involved(diagnosis) || subject.is_among(&paths, &ids);
                if self.incidents.contains_key(&incident.id)
                    || aliases.covers(&diagnosis.pods, &diagnosis.volumes)
                    || aliases.subject.is_some_and(is_own)
                {
                    self.add_incident(incident);
                }
            }
            Record::Work(work) if aliases.covers_work(&work) && is_recent => self.add_work(work),
            Record::Work(work) => self.timeline.earlier += u64::from(aliases.covers_work(&work)),
            Record::Started { time, .. } => self.timeline.entries.push(Entry::AgentStarted { time }),
            Record::Lost { time, count } if is_recent => {
                self.timeline.entries.push(Entry::Lost { time, count })
            }
            Record::Lost { .. } | Record::Snapshot { .. } => {}
        }
    }

    fn add_incident(&mut self, incident: Box<Incident>) {
        let (last, mut news) =
            self.incidents.remove(&incident.id).map_or((None, Vec::new()), |(last, news)| (Some(last), news));
        if incident.state != State::Update || last.is_none_or(|last| verdict(&last) != verdict(&incident)) {
            news.push(Entry::Incident(incident.clone()));
        }
        self.incidents.insert(incident.id.clone(), (incident, news));
    }

    /// A retry loop's successful steps are folded too, until the failing step succeeds.
    fn add_work(&mut self, work: Box<Work>) {
        let place = work
            .volume
            .as_ref()
            .and_then(|volume| volume.handle.clone().or(volume.name.clone()))
            .or(work.target.clone());
        let own: Try = (
            work.name.clone(),
            work.command.clone(),
            work.source.clone(),
            work.target.clone(),
            work.error.clone(),
        );
        let entries = &mut self.timeline.entries;
        let tries = self.loops.entry(place.clone()).or_default();
        if let Some(Entry::Work { count, until, .. }) =
            tries.get(&own).and_then(|index| entries.get_mut(*index))
        {
            (*count, *until) = (*count + 1, work.time);
            return;
        }
        let mends = |failed: &Try| {
            failed.4.is_some() && own.4.is_none() && (&failed.0, &failed.3) == (&own.0, &own.3)
        };
        let is_over = tries.len() >= 64 || tries.keys().any(mends);
        if is_over || (tries.is_empty() && work.error.is_none()) {
            self.loops.remove(&place);
        } else {
            tries.insert(own, entries.len());
        }
        entries.push(Entry::Work { until: work.time.clone(), work, count: 1 });
    }

    fn finish(self) -> Timeline {
        let mut timeline = self.timeline;
        let last_start = timeline
            .entries
            .iter()
            .filter(|entry| matches!(entry, Entry::AgentStarted { .. }))
            .map(Entry::time)
            .max();
        let last_start = last_start.unwrap_or_default().to_owned();
        timeline.entries.retain(|entry| entry.time() >= self.since);
        for (last, news) in self.incidents.into_values() {
            // An open incident is shown in full, however long ago it last changed.
            if *last.time >= *self.since || (last.state != State::Closed && last.time >= last_start) {
                timeline.entries.extend(news);
                timeline.incidents.push(*last);
            } else {
                timeline.earlier += news.len() as u64;
            }
        }
        timeline.incidents.sort_by(|one, other| (&one.since, &one.id).cmp(&(&other.since, &other.id)));
        timeline.entries.sort_by(|one, other| one.time().cmp(other.time()));
        let mut excess = timeline.entries.len().saturating_sub(MAX_ENTRIES);
        timeline.entries.retain(|entry| {
            let goes = excess > 0 && matches!(entry, Entry::Work { .. });
            (excess, timeline.earlier) = (excess - usize::from(goes), timeline.earlier + u64::from(goes));
            !goes
        });
        timeline
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    fn work(time: u32, name: &str, error: Option<&str>, pods: Value) -> Record {
        let work = json!({
            "time": format!("{time:03}"), "duration_ms": 1, "name": name, "pid": time, "comm": "csi", "target": "/t",
            "error": error, "pods": pods, "volume": {"handle": "vol-1"},
        });
        serde_json::from_value(json!({"work": work})).unwrap()
    }

    fn summary(records: &[Record], subject: &str, since: &str) -> Vec<String> {
        let read = |_, visit: &mut dyn FnMut(Record)| {
            records.iter().cloned().for_each(visit);
            Ok(ReadErrors::default())
        };
        let subject = Subject::parse(subject.as_bytes(), b"/").unwrap();
        let entries = timeline(read, &[Stream::Work], Some(&subject), since).unwrap().entries;
        let line = |entry| match entry {
            Entry::Work { work, count, until } => format!("{}-{until} {} x{count}", work.time, work.name),
            other => format!("{other:?}"),
        };
        entries.into_iter().map(line).collect()
    }

    #[test]
    fn a_loop_is_folded_with_its_clean_up_and_ends_with_its_success() {
        let round =
            |time| [work(time, "mount", Some("EIO"), json!([])), work(time + 1, "umount2", None, json!([]))];
        let end = [
            work(7, "mount", None, json!([])),
            work(8, "umount2", None, json!([])),
            work(9, "mount", Some("EIO"), json!([])),
        ];
        let records: Vec<_> = [1, 3, 5].into_iter().flat_map(round).chain(end).collect();
        assert_eq!(
            summary(&records, "/t", ""),
            [
                "001-005 mount x3",
                "002-006 umount2 x3",
                "007-007 mount x1",
                "008-008 umount2 x1",
                "009-009 mount x1"
            ]
        );
        assert_eq!(summary(&records, "/t", "009"), ["009-009 mount x1"]);
    }

    #[test]
    fn a_pod_has_its_staging_and_its_work_from_before_it_had_a_name_and_not_its_neighbours() {
        let records = [
            work(1, "stage", None, json!([])),
            work(2, "publish", None, json!([{"uid": "u-1"}])),
            work(3, "neighbour", None, json!([{"uid": "u-2", "namespace": "shop", "name": "other"}])),
            work(4, "unpublish", None, json!([{"uid": "u-1", "namespace": "shop", "name": "web"}])),
        ];
        assert_eq!(
            summary(&records, "pod/web", ""),
            ["001-001 stage x1", "002-002 publish x1", "004-004 unpublish x1"]
        );
    }
}
