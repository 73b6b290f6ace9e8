//! Follows helpers from their exec to the end of their job.

use super::{Ended, retries::Retries};
use crate::model::{
    Death, Ending, Helper, HelperKind, Job, Moment, Operation, Syscall, fuse::Reply, snapshot::Tries,
};
use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

const MAX_HELPERS: usize = 8192;
const MAX_NESTING: usize = 6;
/// A helper has this long to exit after its mount appears. After that, it counts as a daemon.
const EXIT_GRACE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Helpers {
    running: HashMap<u32, Arc<Helper>>,
    /// The helpers whose mount has appeared, each with the time.
    mounted: HashMap<u32, Moment>,
    /// The helpers whose last call failed. That call explains more than the exit code will.
    explained: HashSet<u32>,
    fuse_replies: HashMap<u32, Vec<Reply>>,
    failures: Retries<Job, (Arc<Helper>, Ending)>,
}

/// Returns `None` for a helper whose parent is a helper of the same kind, because the two are one try.
fn job(helper: &Helper) -> Option<Job> {
    helper.job().filter(|_| helper.parent.as_ref().is_none_or(|parent| parent.kind != helper.kind))
}

impl Helpers {
    pub fn get(&self, pid: u32) -> Option<&Arc<Helper>> {
        self.running.get(&pid)
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Helper>> {
        self.running.values()
    }

    /// Lists the helpers whose job is not done.
    pub fn running(&self) -> impl Iterator<Item = &Arc<Helper>> {
        self.all().filter(|helper| !self.mounted.contains_key(&helper.process.pid))
    }

    /// Returns false if the table is full.
    pub fn start(&mut self, helper: Helper, ended: &mut Vec<Ended>) -> bool {
        let pid = helper.process.pid;
        // One helper can exec another.
        let replaced = self.end(pid, helper.started, None, ended);
        let parent = replaced.or_else(|| self.running.get(&helper.process.parent).cloned());
        let helper = match parent.filter(|parent| parent.lineage().count() < MAX_NESTING) {
            Some(parent) => helper.started_by(parent),
            None => helper,
        };
        self.running.len() < MAX_HELPERS && self.running.insert(pid, Arc::new(helper)).is_none()
    }

    pub fn note_reply(&mut self, pid: u32, reply: Reply) {
        if self.running.get(&pid).is_some_and(|helper| helper.started <= reply.sent) {
            reply.keep_in(self.fuse_replies.entry(pid).or_default());
        }
    }

    /// Records which helpers' jobs a finished call completes.
    pub fn note(&mut self, operation: &Operation) {
        for pid in
            operation.helper.iter().flat_map(|helper| helper.lineage()).map(|helper| helper.process.pid)
        {
            match operation.errno {
                Some(_) if self.running.contains_key(&pid) => self.explained.insert(pid),
                _ => self.explained.remove(&pid),
            };
        }
        let (Some(time), Some(target)) = (operation.ended, &operation.target) else { return };
        let is_unmount = operation.syscall == Syscall::Umount2;
        if operation.errno.is_none() && (is_unmount || operation.attaches()) {
            // The job is done, whoever did it.
            self.failures.succeeded(&(
                if is_unmount { HelperKind::Unmount } else { HelperKind::Mount },
                target.clone(),
            ));
        }
        if operation.errno.is_some() || !operation.attaches() {
            return;
        }
        let callers: Vec<_> = operation
            .helper
            .iter()
            .flat_map(|helper| helper.lineage())
            .map(|helper| helper.process.pid)
            .collect();
        for (pid, helper) in &self.running {
            if helper.kind == HelperKind::Mount
                && (callers.contains(pid) || helper.paths.first() == Some(target))
            {
                self.mounted.entry(*pid).or_insert(time);
            }
        }
    }

    pub fn settle(&mut self, now: Moment, ended: &mut Vec<Ended>) {
        let lingering: Vec<_> = self
            .mounted
            .iter()
            .filter(|(_, time)| now - **time >= EXIT_GRACE)
            .map(|(pid, time)| (*pid, *time))
            .collect();
        for (pid, time) in lingering {
            let job = self.end(pid, time, None, ended).and_then(|helper| job(&helper));
            job.inspect(|job| self.failures.succeeded(job));
        }
    }

    pub fn dismiss(&mut self, helper: &Helper, now: Moment, ended: &mut Vec<Ended>) {
        if self.get(helper.process.pid).is_some_and(|running| running.started == helper.started) {
            self.end(helper.process.pid, now, None, ended);
        }
    }

    pub fn exit(&mut self, death: &Death, ended: &mut Vec<Ended>) {
        let is_explained = self.explained.contains(&death.process.pid);
        let Some(helper) = self.end(death.process.pid, death.time, Some(death.ending), ended) else { return };
        let Some(job) = job(&helper).filter(|_| !is_explained) else { return };
        if helper.failed(death.ending) {
            self.failures.failed(
                &helper.process,
                job,
                (Arc::clone(&helper), death.ending),
                helper.started,
                death.time,
            );
        } else {
            self.failures.succeeded(&job);
        }
    }

    fn end(
        &mut self,
        pid: u32,
        time: Moment,
        ending: Option<Ending>,
        ended: &mut Vec<Ended>,
    ) -> Option<Arc<Helper>> {
        let helper = self.running.remove(&pid)?;
        self.mounted.remove(&pid);
        self.explained.remove(&pid);
        let fuse_replies = self.fuse_replies.remove(&pid).unwrap_or_default();
        ended.push(Ended::Helper { helper: Arc::clone(&helper), time, ending, fuse_replies });
        Some(helper)
    }

    pub fn failures(&mut self, now: Moment) -> Vec<(Arc<Helper>, Ending, Tries)> {
        let is_being_tried =
            |wanted: &Job| self.running.values().any(|helper| job(helper).as_ref() == Some(wanted));
        self.failures
            .ongoing(now, is_being_tried)
            .map(|((helper, ending), tries)| (helper, ending, tries))
            .collect()
    }
}
