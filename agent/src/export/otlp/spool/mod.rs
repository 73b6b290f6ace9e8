//! Keeps a copy of the urgent batches on disk, from a thread of its own. Delivery never depends on that thread.

mod directory;

use super::{
    Counters, Kind,
    batch::{Batch, Label},
    watched::Watched,
};
use directory::{Directory, file_bytes};
use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::PathBuf,
    time::{Duration, Instant},
};

/// A batch waits up to this long to be written before it is sent.
const WRITE_TIMEOUT: Duration = Duration::from_millis(250);
const HUNG_AFTER: Duration = Duration::from_secs(3);
/// A healthy backend accepts a batch within this time, so most batches are never synced.
const SYNC_AFTER: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_secs(5);

pub struct Spool {
    path: PathBuf,
    counters: Counters,
    state: Watched<State>,
}

/// The outboxes' limits also bound these collections.
#[derive(Default)]
struct State {
    unwritten: BTreeMap<Label, Batch>,
    /// The value is the file's size.
    stored: BTreeMap<Label, u64>,
    unsynced: BTreeSet<Label>,
    unwanted: Vec<Label>,
    sync_due: Option<Instant>,
    /// The current disk operation began at this time.
    busy_since: Option<Instant>,
    /// The files of earlier agents are in the outboxes.
    is_restored: bool,
    is_failing: bool,
}

enum Job {
    Write(Batch),
    Remove(Label),
    Sync(Label),
}

impl State {
    fn next_job(&mut self) -> Option<Job> {
        // Removals come first, as they make room on a full disk.
        let job = self.unwanted.pop().map(Job::Remove);
        let job = job.or_else(|| self.unwritten.values().next().cloned().map(Job::Write));
        job.or_else(|| {
            self.sync_due.filter(|due| *due <= Instant::now())?;
            let label = self.unsynced.pop_first();
            self.sync_due = self.sync_due.filter(|_| label.is_some());
            label.map(Job::Sync)
        })
    }

    fn has_changes(&self) -> bool {
        !self.unwritten.is_empty() || !self.unwanted.is_empty()
    }

    fn is_busy_for(&self, time: Duration) -> bool {
        self.busy_since.is_some_and(|since| since.elapsed() >= time)
    }
}

impl Spool {
    pub fn new(path: PathBuf, counters: Counters) -> Self {
        Self { path, counters, state: Watched::default() }
    }

    /// Waits a moment for the write, unless the disk is known to be in trouble.
    pub fn keep(&self, batch: &Batch) {
        let is_well = self.state.change(|state| {
            state.unwritten.insert(batch.label, batch.clone());
            !state.is_failing && !state.is_busy_for(WRITE_TIMEOUT)
        });
        let is_settled =
            |state: &State| !is_well || state.is_failing || !state.unwritten.contains_key(&batch.label);
        self.state.wait(Instant::now() + WRITE_TIMEOUT, is_settled);
    }

    pub fn forget(&self, label: Label) {
        self.state.change(|state| {
            state.unwritten.remove(&label);
            state.unsynced.remove(&label);
            state.unwanted.extend(state.stored.remove(&label).map(|_| label));
        });
    }

    pub fn has(&self, label: Label) -> bool {
        self.state.lock().stored.contains_key(&label)
    }

    /// Updates the metric, and detects a hung disk.
    pub fn check(&self) {
        let state = self.state.lock();
        let (bytes, is_hung) = (state.stored.values().sum(), state.is_busy_for(HUNG_AFTER));
        drop(state);
        self.counters.metrics.set_spooled_bytes(bytes);
        if is_hung {
            self.fail("it does not answer");
        }
    }

    /// Waits for the disk to catch up, if it can.
    pub fn flush(&self, deadline: Instant) {
        self.state
            .wait(deadline, |state| state.is_failing || !state.has_changes() && state.busy_since.is_none());
    }

    /// Never returns. `restore` is given the batches of these `kinds` that earlier agents left.
    pub fn run(&self, kinds: &[Kind], restore: impl Fn(Batch)) {
        loop {
            let Err(error) = self.serve(kinds, &restore);
            self.state.change(|state| state.busy_since = None);
            self.fail(&error.to_string());
            std::thread::sleep(RETRY_AFTER);
        }
    }

    fn serve(&self, kinds: &[Kind], restore: &impl Fn(Batch)) -> io::Result<std::convert::Infallible> {
        self.state.lock().busy_since = Some(Instant::now());
        let directory = Directory::open(&self.path)?;
        if !self.state.lock().is_restored {
            let labels = directory.list()?.into_iter().filter(|label| kinds.contains(&label.kind));
            labels.filter_map(|label| self.load(&directory, label)).for_each(restore);
            self.state.lock().is_restored = true;
        }
        loop {
            let (job, sync_due) = self.state.change(|state| {
                let job = state.next_job();
                state.busy_since = job.as_ref().map(|_| Instant::now());
                (job, state.sync_due)
            });
            match job {
                Some(Job::Write(batch)) => self.write(&directory, &batch)?,
                Some(Job::Remove(label)) => directory.remove(label),
                Some(Job::Sync(label)) => directory.sync(label)?,
                None => {
                    let hour_hence = Instant::now() + Duration::from_secs(3600);
                    self.state.wait(sync_due.unwrap_or(hour_hence), State::has_changes);
                }
            }
        }
    }

    fn load(&self, directory: &Directory, label: Label) -> Option<Batch> {
        self.state.lock().busy_since = Some(Instant::now());
        match directory.read(label) {
            Ok(batch) => {
                self.state.lock().stored.insert(label, file_bytes(&batch));
                Some(batch)
            }
            Err(error) => {
                log::warn!("dropping the damaged entry {} from the spool: {error}", label.serial);
                self.counters.lose(label.kind, label.items);
                directory.remove(label);
                None
            }
        }
    }

    fn write(&self, directory: &Directory, batch: &Batch) -> io::Result<()> {
        let label = batch.label;
        directory.write(batch).inspect_err(|_| self.counters.fail(label.kind, "spool"))?;
        let was_failing = self.state.change(|state| {
            if state.unwritten.remove(&label).is_some() {
                state.stored.insert(label, file_bytes(batch));
                state.unsynced.insert(label);
                state.sync_due.get_or_insert(Instant::now() + SYNC_AFTER);
            } else {
                // The batch was delivered during the write.
                state.unwanted.push(label);
            }
            std::mem::take(&mut state.is_failing)
        });
        if was_failing {
            log::info!("the spool in {} works again", self.path.display());
        }
        Ok(())
    }

    fn fail(&self, why: &str) {
        if !self.state.change(|state| std::mem::replace(&mut state.is_failing, true)) {
            let path = self.path.display();
            log::warn!(
                "cannot spool to {path} ({why}): undelivered incidents wait in memory, and are lost if the agent stops"
            );
        }
    }
}
