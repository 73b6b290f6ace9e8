//! Defines the questions that the diagnosis asks of a back end. Every answer follows from the snapshot alone.

use super::case::{Case, Link, Rule};
use crate::model::{
    Cause, Device, Endpoint, Moment, Resource, Root, Snapshot, StuckWork,
    snapshot::{BlockDevice, Breakage, Filesystem, FuseConnection, Server, Wait},
};
use std::{cmp::Reverse, collections::HashMap};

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
    first_of_daemons: HashMap<(u32, [bool; 3]), Device>,
}

fn plight(connection: &FuseConnection) -> Option<(u32, [bool; 3])> {
    Some((
        connection.owner()?,
        [
            connection.connected,
            connection.is_orphaned(),
            connection.is_failing() && !connection.is_orphaned(),
        ],
    ))
}

impl<'a> WaitIndex<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let mut by_process: HashMap<_, Vec<_>> = HashMap::new();
        snapshot.waits.iter().for_each(|wait| by_process.entry(wait.pid).or_default().push(wait));
        let youngest_first = snapshot.waits.iter().rev();
        let oldest =
            youngest_first.filter_map(|wait| Some((wait.obstacle.resource?, wait.age.since))).collect();
        let connections =
            snapshot.filesystems.iter().filter_map(|(device, found)| Some((*device, found.fuse.as_ref()?)));
        let mut connections: Vec<_> = connections.collect();
        connections.sort_by_key(|(device, found)| {
            Reverse((
                found.has_no_request() && !found.is_failing(),
                found.oldest.filter(|_| !found.is_failing()).map(|(_, age)| age.since),
                *device,
            ))
        });
        let first_of_daemons =
            connections.into_iter().filter_map(|(device, found)| Some((plight(found)?, device))).collect();
        Self { snapshot, by_process, oldest, first_of_daemons }
    }

    /// Finds the connection that has been stuck the longest, of those with this one's daemon and state.
    pub fn first_of_daemon(&self, connection: &FuseConnection) -> Option<Device> {
        self.first_of_daemons.get(&plight(connection)?).copied()
    }

    pub fn of_process(&self, pid: u32) -> impl Iterator<Item = &'a Wait> {
        self.by_process.get(&pid).into_iter().flatten().copied()
    }

    /// Says when the longest wait on a resource began.
    pub fn oldest_on(&self, resource: Resource) -> Option<Moment> {
        self.oldest.get(&resource).copied()
    }
}
