//! Defines the questions that the diagnosis asks of a back end. Every answer follows from the snapshot alone.

use super::case::{Case, Link, Rule};
use crate::model::{
    Cause, Device, Endpoint, Moment, Resource, Root, Snapshot, StuckWork,
    snapshot::{BlockDevice, Breakage, Filesystem, Server, Wait},
};
use std::collections::HashMap;

/// A back end answers only the questions that concern it.
pub trait Rules: Sync {
    /// Names the rule for one of its filesystems on which calls fail at once. `wait` is a thread that waits there.
    fn broken(&self, _how: Breakage, _wait: Option<&Wait>) -> Option<&'static Rule> {
        None
    }

    /// Judges one of its filesystems that something waits for.
    fn filesystem<'a>(&self, _waits: &WaitIndex<'a>, _mount: Mounted<'a>, _wait: Option<&Wait>) -> Step<'a> {
        Step::NotMine
    }

    /// Judges a block device that something waits for. Every back end is asked.
    fn device<'a>(&self, _snapshot: &'a Snapshot, _device: Device, _block: &'a BlockDevice) -> Step<'a> {
        Step::NotMine
    }

    /// Judges one of its servers. With `None`, the rule for all protocols decides whether the server is unreachable.
    fn server(
        &self,
        _snapshot: &Snapshot,
        _server: &Server,
        _mount: Option<Mounted>,
        _wait: Option<&Wait>,
    ) -> Option<Verdict> {
        None
    }

    /// Judges a wait chain that has come back to its first link. Every back end is asked.
    fn cycle(&self, _links: &[Link]) -> Option<Verdict> {
        None
    }

    /// Says whether a cause that was found for waiters who have since given up no longer holds.
    fn has_passed(&self, _cause: Cause, _filesystem: &Filesystem) -> bool {
        false
    }

    /// Adds the work whose success would show that a case is over. Every back end is asked.
    fn stuck_work(&self, _case: &Case, _work: &mut StuckWork) {}
}

/// A back end that has only a description uses these rules.
impl Rules for () {}

pub type Mounted<'a> = (Device, &'a Filesystem);

#[derive(Clone)]
pub struct Verdict {
    pub root: Root,
    pub rule: &'static Rule,
}

impl Rule {
    pub fn at(&'static self, root: Root) -> Verdict {
        Verdict { root, rule: self }
    }
}

pub enum Step<'a> {
    Cause(Verdict),
    /// The first lead that ends at a cause decides. If none does, the second value is the verdict.
    Below(Vec<Lead<'a>>, Option<Verdict>),
    /// The rules for all back ends decide.
    NotMine,
}

impl Step<'_> {
    /// The resource works, and nothing below it needs to be checked.
    pub const NO_FAULT: Self = Self::Below(Vec::new(), None);
}

pub enum Lead<'a> {
    Server(&'a Endpoint),
    /// The daemon is blocked in one of these waits.
    Daemon(u32, Vec<&'a Wait>),
}

/// Finds a snapshot's waits by process and by resource.
pub struct WaitIndex<'a> {
    pub snapshot: &'a Snapshot,
    by_process: HashMap<u32, Vec<&'a Wait>>,
    oldest: HashMap<Resource, Moment>,
}

impl<'a> WaitIndex<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let mut by_process: HashMap<_, Vec<_>> = HashMap::new();
        snapshot.waits.iter().for_each(|wait| by_process.entry(wait.pid).or_default().push(wait));
        let youngest_first = snapshot.waits.iter().rev();
        let oldest =
            youngest_first.filter_map(|wait| Some((wait.obstacle.resource?, wait.age.since))).collect();
        Self { snapshot, by_process, oldest }
    }

    pub fn of_process(&self, pid: u32) -> impl Iterator<Item = &'a Wait> {
        self.by_process.get(&pid).into_iter().flatten().copied()
    }

    /// Says when the longest wait on a resource began.
    pub fn oldest_on(&self, resource: Resource) -> Option<Moment> {
        self.oldest.get(&resource).copied()
    }
}
