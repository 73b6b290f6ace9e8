//! Counts waiters that are killed before the timeout and started again, so that no single wait is ever overdue.

use super::{Gatherer, Pass};
use crate::{
    kernel::Thread,
    model::{
        Device, Moment, Resource, Text, TimeoutKind,
        faults::AbandonedWaits,
        snapshot::{Age, RpcKind, Tries, Wait},
    },
    track::{GIVEN_UP_AFTER, MIN_TRIES},
};
use std::{collections::HashMap, time::Duration};

/// By filesystem. Each has the count of its server's answers, which must not move.
#[derive(Default)]
pub struct Abandoned {
    /// The longest waiter.
    watched: HashMap<Device, (Wait, Text, u64)>,
    loops: HashMap<Device, (AbandonedWaits, u64)>,
}

impl Gatherer {
    /// Returns the filesystems that have such a loop.
    pub(super) fn watch_abandoned(&mut self, threads: &[Thread], now: Moment) -> Vec<Resource> {
        let mut waiting: HashMap<Device, Vec<_>> = HashMap::new();
        for (thread, sleeper) in
            threads.iter().filter_map(|thread| Some((thread, self.inspector.sleeper(thread)?)))
        {
            if let (Some(Resource::Filesystem(device)), true) = (
                sleeper.obstacle.resource,
                sleeper.obstacle.request.is_some() || sleeper.obstacle.server.is_some(),
            ) {
                waiting.entry(device).or_default().push((thread, sleeper));
            }
        }
        let mut abandoned = std::mem::take(&mut self.abandoned);
        abandoned.loops.retain(|device, (each, answers)| {
            self.answers(*device) == Some(*answers) && now - each.tries.last <= GIVEN_UP_AFTER
        });
        let still_waits = |device: &Device, wait: &Wait| {
            waiting
                .get(device)
                .into_iter()
                .flatten()
                .any(|(thread, sleeper)| thread.tid() == wait.tids[0] && sleeper.since == wait.age.since)
        };
        for (device, (last, comm, answers)) in
            abandoned.watched.extract_if(|device, (wait, ..)| !still_waits(device, wait))
        {
            let first = Tries { count: 1, first: last.age.since, last: now, last_gap: Duration::ZERO };
            let tries = match abandoned.loops.get(&device).map(|(earlier, _)| earlier) {
                _ if self.answers(device) != Some(answers) => continue,
                // Waiters that were all there together are one try.
                Some(earlier) if last.age.since < earlier.last.age.deadline => continue,
                Some(earlier) => earlier.tries.again(now),
                None => first,
            };
            abandoned.loops.insert(device, (AbandonedWaits { last, comm, tries }, answers));
        }
        for (device, waiters) in &waiting {
            let oldest = waiters.iter().min_by_key(|(_, sleeper)| sleeper.since);
            let (Some((thread, sleeper)), Some(answers)) = (oldest, self.answers(*device)) else { continue };
            let wait = || Wait {
                pid: thread.pid(),
                tids: vec![thread.tid()],
                age: Age { since: sleeper.since, is_lower_bound: false, deadline: now },
                syscall: thread.syscall().map(str::to_owned),
                path: None,
                stack: thread.stack.clone(),
                obstacle: sleeper.obstacle.clone(),
                call: None,
                helper: None,
                uses: Vec::new(),
            };
            // Until it is counted, its deadline says when it was last seen.
            abandoned
                .watched
                .entry(*device)
                .or_insert_with(|| (wait(), thread.comm(), answers))
                .0
                .age
                .deadline = now;
        }
        self.abandoned = abandoned;
        self.abandoned
            .loops
            .iter()
            .filter(|(_, (each, _))| each.tries.count >= MIN_TRIES)
            .map(|(device, _)| Resource::Filesystem(*device))
            .collect()
    }

    /// How many requests a filesystem's daemon or server has answered, if that is counted.
    fn answers(&self, device: Device) -> Option<u64> {
        let superblock = self.inspector.filesystem(device)?;
        if superblock.is_fuse() && self.inspector.sees_fuse_replies() {
            return Some(self.inspector.fuse_replies(device).count);
        }
        // Other filesystems can share the transport, so its replies say less.
        let own = self.inspector.rpc_successes(superblock, RpcKind::Any);
        own.or_else(|| Some(self.inspector.server_of_filesystem(superblock)?.replies))
    }
}

impl Pass<'_> {
    pub(super) fn add_abandoned(&mut self) {
        for (device, (each, _)) in
            self.gatherer.abandoned.loops.iter().filter(|(_, (each, _))| each.tries.count >= MIN_TRIES)
        {
            let Some(filesystem) = self.snapshot.filesystems.get(device) else { continue };
            let age = self.age(
                TimeoutKind::Retry,
                each.tries.first,
                false,
                Some(&filesystem.fstype),
                &filesystem.uses,
            );
            if each.tries.last >= age.deadline {
                self.snapshot
                    .abandoned
                    .push(AbandonedWaits { last: Wait { age, ..each.last.clone() }, ..each.clone() });
            }
        }
    }
}
