//! Counts waiters that are killed before the timeout and restarted. No single wait in such a loop is ever
//! overdue, so the other checks miss it.

use super::sources::Sources;
use crate::{
    backend::api::Scan,
    kernel::Thread,
    model::{
        Device, Resource, Text, TimeoutKind,
        faults::AbandonedWaits,
        snapshot::{Age, Tries, Wait},
    },
    track::{GIVEN_UP_AFTER, MIN_TRIES},
    util,
};
use std::{collections::HashMap, time::Duration};

/// Each entry has the number of answers from the filesystem's server. A new answer ends the loop.
#[derive(Default)]
pub struct Abandoned {
    /// The longest waiter on each filesystem.
    watched: HashMap<Device, (Wait, Text, u64)>,
    loops: HashMap<Device, (AbandonedWaits, u64)>,
}

impl Abandoned {
    /// Returns the filesystems whose waiters keep being killed and restarted.
    pub fn watch(&mut self, sources: &Sources, threads: &[Thread]) -> Vec<Resource> {
        let (kernel, now) = (&sources.kernel, util::now());
        let answers_of = |device| {
            let superblock = kernel.filesystem(device)?;
            sources.readers.of(superblock).answers(kernel, superblock)
        };
        let mut waiting: HashMap<Device, Vec<_>> = HashMap::new();
        for (thread, sleeper) in threads.iter().filter_map(|thread| Some((thread, kernel.sleeper(thread)?))) {
            if let (Some(Resource::Filesystem(device)), true) = (
                sleeper.obstacle.resource,
                sleeper.obstacle.request.is_some() || sleeper.obstacle.server.is_some(),
            ) {
                waiting.entry(device).or_default().push((thread, sleeper));
            }
        }
        self.loops.retain(|device, (each, answers)| {
            answers_of(*device) == Some(*answers) && now - each.tries.last <= GIVEN_UP_AFTER
        });
        let still_waits = |device: &Device, wait: &Wait| {
            waiting
                .get(device)
                .into_iter()
                .flatten()
                .any(|(thread, sleeper)| thread.tid() == wait.tids[0] && sleeper.since == wait.age.since)
        };
        for (device, (last, comm, answers)) in
            self.watched.extract_if(|device, (wait, ..)| !still_waits(device, wait))
        {
            let first = Tries { count: 1, first: last.age.since, last: now, last_gap: Duration::ZERO };
            let tries = match self.loops.get(&device).map(|(earlier, _)| earlier) {
                _ if answers_of(device) != Some(answers) => continue,
                // Waiters that overlapped in time count as one try.
                Some(earlier) if last.age.since < earlier.last.age.deadline => continue,
                Some(earlier) => earlier.tries.again(now),
                None => first,
            };
            self.loops.insert(device, (AbandonedWaits { last, comm, tries }, answers));
        }
        for (device, waiters) in &waiting {
            let oldest = waiters.iter().min_by_key(|(_, sleeper)| sleeper.since);
            let (Some((thread, sleeper)), Some(answers)) = (oldest, answers_of(*device)) else { continue };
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
            // Until the wait is counted, its deadline holds the time when it was last seen.
            self.watched.entry(*device).or_insert_with(|| (wait(), thread.comm(), answers)).0.age.deadline =
                now;
        }
        self.loops
            .iter()
            .filter(|(_, (each, _))| each.tries.count >= MIN_TRIES)
            .map(|(device, _)| Resource::Filesystem(*device))
            .collect()
    }

    pub fn add(&self, scan: &mut Scan) {
        for (device, (each, _)) in self.loops.iter().filter(|(_, (each, _))| each.tries.count >= MIN_TRIES) {
            let Some(filesystem) = scan.snapshot.filesystems.get(device) else { continue };
            let age = scan.age(
                TimeoutKind::Retry,
                each.tries.first,
                false,
                Some(&filesystem.fstype),
                &filesystem.uses,
            );
            if each.tries.last >= age.deadline {
                scan.snapshot
                    .abandoned
                    .push(AbandonedWaits { last: Wait { age, ..each.last.clone() }, ..each.clone() });
            }
        }
    }
}
