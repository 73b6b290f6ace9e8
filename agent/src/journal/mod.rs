//! Keeps incidents, their snapshots and the work on volumes in the state directory, and reads them back.
//!
//! One thread does all writes, so callers never wait for the disk.

pub mod frame;
mod saved;
mod segments;
mod timeline;

pub use segments::{Stream, read};
pub use timeline::{ReadErrors, timeline};

use crate::{
    model::{Moment, SavedIncident, Snapshot, journal::Record},
    util,
    util::{Queue, lock},
};
use segments::Writer;
use std::{
    io,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    thread,
    time::Duration,
};

const QUEUE_CAPACITY: usize = 4096;
/// This limit applies to each stream. The record of an incident with 250 pods is over 100 KiB.
const MAX_WAITING_BYTES: usize = 4 << 20;
const BATCH: usize = 256;
/// Records of calls are batched for this long before they are written.
const WORK_DELAY: Duration = Duration::from_millis(100);
const TIDY_EVERY: Duration = Duration::from_secs(60);
const STALLED_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Limits {
    pub bytes: u64,
    pub age: Duration,
}

enum Task {
    Append(Stream, Vec<u8>),
    /// Tells the writer to check the slots in `Shared`.
    Wake,
}

#[derive(Default)]
struct Shared {
    /// Each slot holds one value, because a snapshot is large and only the latest list of incidents matters.
    snapshot: Option<Record>,
    saved: Option<Vec<SavedIncident>>,
    /// The current write began at this time.
    busy_since: Option<Moment>,
    failure: Option<String>,
    is_done: bool,
}

pub struct Journal {
    queue: Queue<Task>,
    waiting_bytes: [AtomicUsize; 3],
    shared: Mutex<Shared>,
    /// The first count has not been reported as a `lost` event. The second has not been written to the journal.
    lost: [AtomicU64; 2],
}

pub fn directory(state_dir: &Path) -> PathBuf {
    state_dir.join("journal")
}

fn now() -> String {
    let clock = util::clock();
    clock.rfc3339(clock.now)
}

impl Journal {
    pub fn start(state_dir: &Path, limits: Limits) -> io::Result<Arc<Self>> {
        let journal = Arc::new(Self {
            queue: Queue::new(QUEUE_CAPACITY),
            waiting_bytes: Default::default(),
            shared: Mutex::default(),
            lost: Default::default(),
        });
        journal.append(&Record::Started { time: now(), version: env!("CARGO_PKG_VERSION").to_owned() });
        let (own, directory) = (Arc::clone(&journal), directory(state_dir));
        thread::Builder::new().name("journal".into()).spawn(move || own.write(&directory, limits))?;
        Ok(journal)
    }

    /// Returns the incidents that were open when the previous agent ended. This call can block.
    pub fn inheritance(state_dir: &Path) -> io::Result<Vec<SavedIncident>> {
        saved::load(&directory(state_dir))
    }

    pub fn append(&self, record: &Record) {
        let (stream, frame) = (Stream::of(record), frame::encode(record));
        let (waiting, length) = (&self.waiting_bytes[stream as usize], frame.len());
        let has_room = waiting.fetch_add(length, Ordering::Relaxed) < MAX_WAITING_BYTES;
        if !has_room || !self.queue.push([Task::Append(stream, frame)], stream != Stream::Work).is_empty() {
            waiting.fetch_sub(length, Ordering::Relaxed);
            self.count_lost(1);
        }
    }

    /// Returns false if the previous snapshot has not been written yet.
    pub fn append_snapshot(&self, incidents: Vec<String>, snapshot: &Snapshot) -> bool {
        let slot = &mut lock(&self.shared).snapshot;
        let is_free = slot.is_none();
        if is_free {
            let time = snapshot.clock.rfc3339(snapshot.clock.now);
            *slot = Some(Record::Snapshot { time, incidents, snapshot: Box::new(snapshot.clone()) });
            drop(self.queue.push([Task::Wake], true));
        }
        is_free
    }

    pub fn save_open(&self, open: Vec<SavedIncident>) {
        if lock(&self.shared).saved.replace(open).is_none() {
            drop(self.queue.push([Task::Wake], true));
        }
    }

    fn count_lost(&self, count: usize) {
        for counter in &self.lost {
            counter.fetch_add(count as u64, Ordering::Relaxed);
        }
    }

    pub fn take_lost(&self) -> u64 {
        self.lost[0].swap(0, Ordering::Relaxed)
    }

    pub fn trouble(&self) -> Option<String> {
        let shared = lock(&self.shared);
        let has_stalled = shared.busy_since.is_some_and(|since| util::now() - since >= STALLED_AFTER);
        let why = has_stalled.then(|| "its disk does not answer".to_owned()).or(shared.failure.clone())?;
        Some(format!("history is not being kept, because {why}: fix the disk, or set --state-dir"))
    }

    /// Waits up to `limit` for the queued records to be written.
    pub fn close(&self, limit: Duration) {
        self.queue.close();
        let start = util::now();
        while !lock(&self.shared).is_done && util::now() - start < limit {
            thread::sleep(Duration::from_millis(2));
        }
    }

    fn write(&self, directory: &Path, limits: Limits) {
        let mut writers = Stream::ALL.map(|stream| Writer::new(directory, stream, limits));
        let mut unsaved = None;
        while let Some(tasks) = self.queue.take(BATCH, TIDY_EVERY) {
            let (snapshot, saved) = {
                let mut shared = lock(&self.shared);
                shared.busy_since = Some(util::now());
                (shared.snapshot.take(), shared.saved.take())
            };
            unsaved = saved.or(unsaved);
            let mut outcomes = Vec::from_iter(unsaved.as_deref().map(|open| saved::save(directory, open)));
            unsaved.take_if(|_| outcomes.iter().all(Result::is_ok));
            let frames = tasks.into_iter().filter_map(|task| match task {
                Task::Append(stream, frame) => {
                    self.waiting_bytes[stream as usize].fetch_sub(frame.len(), Ordering::Relaxed);
                    Some((stream, frame))
                }
                Task::Wake => None,
            });
            for (stream, frame) in
                frames.chain(snapshot.map(|record| (Stream::Snapshots, frame::encode(&record))))
            {
                let outcome = writers[stream as usize].append(&frame);
                self.count_lost(usize::from(!matches!(outcome, Ok(true))));
                outcomes.push(outcome.map(drop));
            }
            let has_written = !outcomes.is_empty();
            let mut failure = outcomes.into_iter().find_map(Result::err);
            if has_written && failure.is_none() {
                self.note_losses(&mut writers[Stream::Incidents as usize]);
            }
            for writer in &mut writers {
                failure = failure.or(writer.settle().err());
            }
            let mut shared = lock(&self.shared);
            shared.busy_since = None;
            if has_written {
                shared.failure = failure.map(|error| format!("writing fails with: {error}"));
            }
            drop(shared);
            self.queue.linger(BATCH, WORK_DELAY);
        }
        lock(&self.shared).is_done = true;
    }

    /// Records the number of lost records, so that `history` can show the gap.
    fn note_losses(&self, writer: &mut Writer) {
        let count = self.lost[1].load(Ordering::Relaxed);
        if count > 0 && writer.append(&frame::encode(&Record::Lost { time: now(), count })).is_ok() {
            self.lost[1].fetch_sub(count, Ordering::Relaxed);
        }
    }
}
