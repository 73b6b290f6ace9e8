//! Turns sleeping threads and calls in flight into waits, with the paths and volumes that they name.

use super::Pass;
use crate::{
    kernel::Thread,
    model::{
        Lock, Moment, Operation, Resource, Stack, Text, ThreadState, TimeoutKind, WaitTarget,
        kubelet::VolumePath,
        snapshot::{Age, Wait},
    },
    track::Symptoms,
};
use std::collections::{HashMap, HashSet};

/// Naming a path costs some fifty reads. Where thousands of processes wait, the rest follow in later passes.
const NEW_PATHS_PER_PASS: usize = 200;

/// How far the clocks of two run queues can be apart.
const CLOCK_SLACK: std::time::Duration = std::time::Duration::from_millis(20);

/// One thread's wait, before the like ones are merged.
struct Waiter<'a> {
    pid: u32,
    tid: u32,
    since: Moment,
    is_lower_bound: bool,
    obstacle: WaitTarget,
    thread: Option<&'a Thread>,
    call: Option<&'a Operation>,
}

impl<'a> Pass<'a> {
    pub(super) fn add_waits(&mut self, symptoms: &'a Symptoms) {
        let mut waiters = self.waiters(symptoms);
        // A lock's owner matters however briefly it has waited.
        let owners: HashSet<_> = waiters
            .iter()
            .filter(|waiter| waiter.since <= self.cutoff)
            .filter_map(|waiter| waiter.obstacle.lock?.owner)
            .collect();
        waiters.retain(|waiter| {
            (waiter.since <= self.cutoff || owners.contains(&(waiter.pid, waiter.tid)))
                && waiter.pid != std::process::id()
        });
        waiters.sort_by_key(|waiter| (waiter.since, waiter.tid));
        self.suspects.extend(owners.iter().map(|(pid, _)| pid));

        let helpers: HashMap<_, _> =
            symptoms.helpers.iter().map(|helper| (helper.process.pid, helper)).collect();
        let mut merged = HashMap::new();
        let mut path_budget = NEW_PATHS_PER_PASS;
        for waiter in waiters {
            let stack = waiter.thread.map(|thread| thread.stack.clone()).unwrap_or_default();
            let target = waiter.call.map(|call| &call.target);
            let index = *merged
                .entry((waiter.pid, waiter.obstacle.clone(), stack.clone(), target))
                .or_insert(self.snapshot.waits.len());
            if let Some(wait) = self.snapshot.waits.get_mut(index) {
                wait.tids.push(waiter.tid);
                continue;
            }
            let helper = helpers.get(&waiter.pid).map(|helper| (*helper).clone());
            let wait = self.wait(waiter, stack, helper, &mut path_budget);
            self.snapshot.waits.push(wait);
        }
    }

    fn waiters(&mut self, symptoms: &'a Symptoms) -> Vec<Waiter<'a>> {
        let mut waiters: HashMap<_, _> = self
            .thread_index
            .threads
            .iter()
            .filter_map(|thread| Some((thread.tid(), self.sleeping(thread)?)))
            .collect();
        for call in &symptoms.calls {
            let thread = self.thread_index.thread(call.tid);
            // An exit probe can be skipped. The thread then proves that the call is over.
            let has_left = thread.map_or(!self.thread_index.is_blind(), |thread| {
                call.device.is_none() && thread.syscall().is_some_and(|name| name != call.syscall.to_string())
            });
            if has_left {
                if call.device.is_none() {
                    self.gatherer.calls.write_off(call.tid, call.started);
                }
                continue;
            }
            // A call that makes progress is often caught between two sleeps.
            let key = (call.tid, call.started);
            let found = waiters.remove(&call.tid).map(|waiter| waiter.obstacle);
            let is_between = thread
                .is_some_and(|thread| thread.state() == ThreadState::Running || thread.is_in_filesystem());
            let earlier = || self.gatherer.obstacles.get(&key).filter(|_| is_between).cloned();
            let mut obstacle = found.or_else(earlier).unwrap_or_default();
            self.gatherer.obstacles.insert(key, obstacle.clone());
            // Tearing down an overlay waits for its layers, which only the stack shows.
            let torn_down = call.device.filter(|device| {
                obstacle.resource.is_none() || (device.is_block() && obstacle.request.is_none())
            });
            obstacle.resource = torn_down.map(Resource::Filesystem).or(obstacle.resource);
            let (pid, tid, since) = (call.caller.pid, call.tid, call.started);
            waiters.insert(
                tid,
                Waiter { pid, tid, since, is_lower_bound: false, obstacle, thread, call: Some(call) },
            );
        }
        waiters.into_values().collect()
    }

    fn sleeping(&self, thread: &'a Thread) -> Option<Waiter<'a>> {
        let inspector = &self.gatherer.inspector;
        let sleeper = inspector.sleeper(thread)?;
        let lock = inspector.lock(thread).map(|lock| {
            // The last reader to take it may have let go. One that has not run since this wait began has not.
            let has_not_run = |owner: &Thread| {
                owner.state() != ThreadState::Running && {
                    let owner_since = inspector.sleeper(owner).map(|owner| owner.since);
                    owner_since.is_some_and(|since| since <= sleeper.since)
                        || owner.asleep() + CLOCK_SLACK >= thread.asleep()
                }
            };
            let owner = lock
                .owner
                .and_then(|tid| self.thread_index.thread(tid))
                .filter(|owner| !lock.shared || has_not_run(owner));
            Lock { id: lock.id, owner: owner.map(|owner| (owner.pid(), owner.tid())) }
        });
        Some(Waiter {
            pid: thread.pid(),
            tid: thread.tid(),
            since: sleeper.since,
            is_lower_bound: !sleeper.since_is_exact,
            obstacle: WaitTarget { lock, ..sleeper.obstacle.clone() },
            thread: Some(thread),
            call: None,
        })
    }

    fn wait(
        &mut self,
        waiter: Waiter,
        stack: Stack,
        helper: Option<std::sync::Arc<crate::model::Helper>>,
        path_budget: &mut usize,
    ) -> Wait {
        let of_call = waiter.call.and_then(|call| call.target.clone().or(call.source.clone()));
        let path = of_call.or_else(|| self.path(waiter.thread?, waiter.since, path_budget));
        let named = waiter
            .call
            .into_iter()
            .flat_map(Operation::paths)
            .chain(helper.iter().flat_map(|helper| &helper.paths));
        Wait {
            pid: waiter.pid,
            tids: vec![waiter.tid],
            age: Age { since: waiter.since, is_lower_bound: waiter.is_lower_bound, deadline: waiter.since },
            syscall: waiter
                .call
                .map(|call| call.syscall.to_string())
                .or_else(|| waiter.thread?.syscall().map(str::to_owned)),
            uses: self.uses_of(named.chain(&path)),
            path,
            stack,
            obstacle: waiter.obstacle,
            call: waiter.call.cloned().map(Box::new),
            helper,
        }
    }

    fn path(&mut self, thread: &Thread, since: Moment, budget: &mut usize) -> Option<Text> {
        let key = (thread.tid(), since);
        if let Some(known) = self.gatherer.paths.get(&key) {
            return known.clone();
        }
        *budget = budget.checked_sub(1)?;
        let path = self.gatherer.inspector.path(thread).map(|(mount_point, inside)| {
            let whole = Text::path([mount_point.as_bytes(), inside.as_bytes()]);
            let shown = VolumePath::parse(&whole).map_or(mount_point, |volume| volume.mount_point);
            if self.gatherer.settings.show_file_names || shown == whole {
                whole
            } else {
                Text::path([shown.as_bytes(), b"<hidden>"])
            }
        });
        self.gatherer.paths.insert(key, path.clone());
        path
    }

    /// A timeout can depend on the filesystem and its driver, so this comes after they are known.
    pub(super) fn set_wait_deadlines(&mut self) {
        let mut waits = std::mem::take(&mut self.snapshot.waits);
        for wait in &mut waits {
            let kind = match (&wait.call, wait.obstacle.request) {
                (Some(_), _) => TimeoutKind::Call,
                (None, Some(_)) => TimeoutKind::Request,
                (None, None) => TimeoutKind::Wait,
            };
            let filesystem = match wait.obstacle.resource {
                Some(Resource::Filesystem(device)) => self.snapshot.filesystems.get(&device),
                _ => None,
            };
            let fstype = filesystem
                .map(|filesystem| &filesystem.fstype)
                .or_else(|| wait.call.as_ref()?.fstype.as_ref());
            let uses = filesystem
                .map(|filesystem| &filesystem.uses)
                .filter(|uses| !uses.is_empty())
                .unwrap_or(&wait.uses);
            wait.age = self.age(kind, wait.age.since, wait.age.is_lower_bound, fstype, uses);
        }
        self.snapshot.waits = waits;
    }
}
