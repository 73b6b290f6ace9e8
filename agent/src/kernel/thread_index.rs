//! Indexes the threads of one sweep by ID and by process.

use super::threads::Thread;
use crate::model::ThreadState;
use std::{cell::OnceCell, collections::HashMap};

pub struct ThreadIndex<'a> {
    pub threads: &'a [Thread],
    by_tid: HashMap<u32, &'a Thread>,
    by_pid: HashMap<u32, Vec<&'a Thread>>,
    by_namespace: OnceCell<HashMap<u32, Vec<u32>>>,
}

impl<'a> ThreadIndex<'a> {
    pub fn new(threads: &'a [Thread]) -> Self {
        let mut by_pid: HashMap<_, Vec<_>> = HashMap::new();
        threads.iter().for_each(|thread| by_pid.entry(thread.pid()).or_default().push(thread));
        Self {
            threads,
            by_tid: threads.iter().map(|thread| (thread.tid(), thread)).collect(),
            by_pid,
            by_namespace: OnceCell::new(),
        }
    }

    pub fn thread(&self, tid: u32) -> Option<&'a Thread> {
        self.by_tid.get(&tid).copied()
    }

    pub fn process(&self, pid: u32) -> &[&'a Thread] {
        self.by_pid.get(&pid).map_or(&[], Vec::as_slice)
    }

    /// Finds a thread of the process that has not exited.
    pub fn living(&self, pid: u32) -> Option<&'a Thread> {
        self.process(pid).iter().find(|thread| thread.state() != ThreadState::Zombie).copied()
    }

    /// Lists one living thread of each process.
    pub fn leaders(&self) -> impl Iterator<Item = &'a Thread> {
        self.by_pid.keys().filter_map(|pid| self.living(*pid))
    }

    fn by_namespace(&self) -> &HashMap<u32, Vec<u32>> {
        self.by_namespace.get_or_init(|| {
            let mut leaders: Vec<_> =
                self.leaders().filter(|thread| thread.pid() != std::process::id()).collect();
            leaders.sort_by_key(|thread| thread.started());
            let mut found: HashMap<_, Vec<_>> = HashMap::new();
            leaders
                .into_iter()
                .for_each(|thread| found.entry(thread.mount_ns()).or_default().push(thread.pid()));
            found
        })
    }

    /// Lists the mount namespaces that have a process.
    pub fn namespaces(&self) -> impl Iterator<Item = u32> {
        self.by_namespace().keys().copied()
    }

    /// Lists the processes of a mount namespace, oldest first.
    pub fn in_namespace(&self, namespace: u32) -> &[u32] {
        self.by_namespace().get(&namespace).map_or(&[], Vec::as_slice)
    }

    /// Counts each parent's children that have not been reaped.
    pub fn zombies(&self) -> HashMap<u32, u32> {
        let mut counts = HashMap::new();
        for (_, threads) in self.by_pid.iter().filter(|(pid, _)| self.living(**pid).is_none()) {
            *counts.entry(threads[0].parent()).or_default() += 1;
        }
        counts
    }

    /// Says whether the sweep is off. The absence of a thread then proves nothing.
    pub fn is_blind(&self) -> bool {
        self.threads.is_empty()
    }
}
