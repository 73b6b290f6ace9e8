//! Adds the helpers and ownership walks that have lasted, and finds the helpers whose job is in fact done.

use super::{Gatherer, Pass, ThreadIndex, failures::MAX_FAILURES};
use crate::{
    kernel::Thread,
    model::{
        Caller, Helper, HelperKind, TimeoutKind,
        snapshot::{Age, FailingHelper, OwnershipWalk, RunningHelper},
    },
    track::Symptoms,
};
use std::{collections::HashSet, sync::Arc, time::Duration};

/// Each costs a read that can block.
const MAX_ADOPTED: usize = 512;
const MAX_TABLES_PER_PASS: usize = 16;
/// How often the probes sample a walk.
const SAMPLE_GAP: Duration = Duration::from_millis(100);

impl Gatherer {
    /// The helpers that started before the agent did, oldest first.
    pub(super) fn running_helpers(&mut self, thread_index: &ThreadIndex) -> Vec<Helper> {
        let mut processes: Vec<_> =
            thread_index.leaders().filter(|thread| HelperKind::of(&thread.comm()).is_some()).collect();
        processes.sort_by_key(|thread| thread.started());
        let adopt = |thread: &Thread| {
            let (pid, cgroup) = (thread.pid(), self.inspector.cgroup(thread));
            self.inspector.follow(pid);
            let process = Caller {
                pid,
                parent: thread.parent(),
                uid: 0,
                comm: thread.comm(),
                cgroup,
                mount_ns: thread.mount_ns(),
            };
            let args = self.node.command_line(pid).unwrap_or_else(|_| process.comm.as_bytes().to_vec());
            Helper::new(process, thread.started(), &args)
        };
        processes.into_iter().take(MAX_ADOPTED).filter_map(adopt).collect()
    }
}

impl Pass<'_> {
    /// Returns the helpers that are done or gone.
    pub(super) fn add_helpers(&mut self, symptoms: &Symptoms) -> Vec<Arc<Helper>> {
        let waiting: HashSet<_> = self
            .snapshot
            .waits
            .iter()
            .flat_map(|wait| &wait.helper)
            .flat_map(|helper| helper.lineage())
            .map(|helper| helper.process.pid)
            .collect();
        let (mut dismissed, mut tables, cutoff) = (Vec::new(), MAX_TABLES_PER_PASS, self.cutoff);
        for helper in symptoms.helpers.iter().filter(|helper| helper.started <= cutoff) {
            let pid = helper.process.pid;
            // Its exit is on its way, unless that was lost.
            let is_gone = !self.thread_index.is_blind() && self.thread_index.living(pid).is_none();
            if is_gone && self.gatherer.vanished.remove(&pid).is_none() {
                self.gatherer.vanished.insert(pid, ());
                continue;
            }
            if is_gone
                || self.serves_fuse(helper)
                || (!waiting.contains(&pid) && self.has_mounted(helper, &mut tables))
            {
                dismissed.push(Arc::clone(helper));
            } else if !waiting.contains(&pid) {
                let uses = self.uses_of(self.with_mount_points(helper).iter());
                let age = self.age(TimeoutKind::Helper, helper.started, false, None, &uses);
                self.suspects.insert(pid);
                self.snapshot.helpers.push(RunningHelper { helper: Arc::clone(helper), age, uses });
            }
        }
        for (helper, ending, tries) in &symptoms.helper_failures {
            if self.snapshot.helper_failures.len() == MAX_FAILURES {
                self.gap(format!("Only {MAX_FAILURES} failing helpers were looked at."));
                break;
            }
            let uses = self.uses_of(self.with_mount_points(helper).iter());
            let age = self.age(TimeoutKind::Retry, tries.first, false, None, &uses);
            if !self.is_deserted(helper.job(), &uses, tries.last) && tries.last >= age.deadline {
                let table = self.node_mounts();
                let filesystems = helper
                    .paths
                    .iter()
                    .filter_map(|path| table.containing(path))
                    .map(|mount| mount.device)
                    .collect();
                self.snapshot.helper_failures.push(FailingHelper {
                    helper: Arc::clone(helper),
                    ending: *ending,
                    tries: *tries,
                    age,
                    uses,
                    filesystems,
                });
            }
        }
        dismissed
    }

    /// Its paths, and where the devices among them are mounted in the table that this pass has read.
    fn with_mount_points(&self, helper: &Helper) -> Vec<crate::model::Text> {
        let devices: Vec<_> =
            helper.paths.iter().filter(|path| path.as_bytes().starts_with(b"/dev/")).collect();
        let mounts = self.node_mounts.clone().unwrap_or_default();
        let mounted =
            mounts.all().iter().filter(|mount| devices.contains(&&mount.source)).map(|mount| &mount.point);
        helper.paths.iter().chain(mounted).cloned().collect()
    }

    fn serves_fuse(&mut self, helper: &Helper) -> bool {
        let pid = helper.process.pid;
        let holders = (helper.kind == HelperKind::Mount)
            .then(|| self.gatherer.fuse_holders())
            .flatten()
            .unwrap_or_default();
        let inspector = &self.gatherer.inspector;
        let is_initialized = |device| {
            inspector
                .filesystem(device)
                .and_then(|found| inspector.fuse_state(found))
                .is_some_and(|state| state.initialized)
        };
        holders.iter().any(|holder| holder.pid == pid && is_initialized(holder.connection))
    }

    /// Whether its target is a mount point, as it sees it.
    fn has_mounted(&self, helper: &Helper, tables: &mut usize) -> bool {
        let Some(target) = helper.paths.first().filter(|_| helper.kind == HelperKind::Mount) else {
            return false;
        };
        let node = &self.gatherer.node;
        let is_in_node = self
            .thread_index
            .living(node.pid())
            .is_none_or(|thread| thread.mount_ns() == helper.process.mount_ns);
        if is_in_node || *tables == 0 {
            return node.mounts().is_ok_and(|mounts| mounts.at(target).is_some());
        }
        *tables -= 1;
        node.mounts_of(helper.process.pid).is_ok_and(|mounts| mounts.at(target).is_some())
    }

    pub(super) fn add_walks(&mut self, symptoms: &Symptoms) {
        for walk in &symptoms.walks {
            let uses = self.uses_of([&walk.directory].into_iter());
            let age = self.age(TimeoutKind::Helper, walk.first, false, None, &uses);
            // It has lasted the timeout only once a call has been seen that late.
            let age = Age {
                deadline: if walk.last >= age.deadline {
                    age.deadline
                } else {
                    age.deadline.max(self.snapshot.clock.now + SAMPLE_GAP)
                },
                ..age
            };
            self.suspects.insert(walk.pid);
            self.snapshot.ownership_walks.push(OwnershipWalk {
                pid: walk.pid,
                directory: walk.directory.clone(),
                calls: walk.calls,
                age,
                uses,
            });
        }
    }
}
