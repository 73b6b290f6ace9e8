//! Follows helpers from their exec to the end of their job.

use super::{Ended, retries::Retries};
use crate::model::{
    Death, Ending, Helper, HelperKind, Job, Moment, Operation, Syscall, csi::Call, fuse::Reply,
    snapshot::Tries,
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
            if matches!(helper.kind, HelperKind::Mount | HelperKind::Other)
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
            // Only the end of its CSI call shows whether another program has done its job.
            let helper = self.end(pid, time, None, ended).filter(|helper| helper.kind != HelperKind::Other);
            let job = helper.and_then(|helper| job(&helper));
            job.inspect(|job| self.failures.succeeded(job));
        }
    }

    pub fn dismiss(&mut self, helper: &Helper, now: Moment, ended: &mut Vec<Ended>) {
        if self.get(helper.process.pid).is_some_and(|running| running.started == helper.started) {
            self.end(helper.process.pid, now, None, ended);
        }
    }

    /// Returns the helper, if the process was one.
    pub fn exit(&mut self, death: &Death, ended: &mut Vec<Ended>) -> Option<Arc<Helper>> {
        let is_explained = self.explained.contains(&death.process.pid);
        let helper = self.end(death.process.pid, death.time, Some(death.ending), ended)?;
        // Another program's exit code counts only if its CSI call then fails.
        let counts = !is_explained && helper.kind != HelperKind::Other && !helper.is_clean_up();
        match job(&helper).filter(|_| counts) {
            Some(_) if helper.failed(death.ending) => self.failed(&helper, death.ending, death.time),
            Some(job) => self.failures.succeeded(&job),
            None => {}
        }
        Some(helper)
    }

    pub fn failed(&mut self, helper: &Arc<Helper>, ending: Ending, time: Moment) {
        if let Some(job) = helper.job() {
            self.failures.failed(&helper.process, job, (Arc::clone(helper), ending), helper.started, time);
        }
    }

    pub fn end_failures_where(&mut self, test: impl Fn(&Helper) -> bool) {
        self.failures.end_where(|(helper, _)| test(helper));
    }

    /// A driver's child that outlives its call is a daemon, unless it is a known helper.
    pub fn end_children(&mut self, time: Moment, is_over: impl Fn(&Call) -> bool, ended: &mut Vec<Ended>) {
        let is_left = |helper: &&Arc<Helper>| {
            helper.kind == HelperKind::Other && helper.csi_call.as_deref().is_none_or(&is_over)
        };
        for pid in self.all().filter(is_left).map(|helper| helper.process.pid).collect::<Vec<_>>() {
            self.end(pid, time, None, ended);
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
