//! Decides which of kubelet's calls a program or a mount call works for. Where nothing tells, the answer is none.

use super::Csi;
use crate::model::{
    Ending, Helper, HelperKind, Moment, Operation, Text, csi::Call, fuse::Reply, kubelet::VolumePath,
};
use std::sync::Arc;

/// A shorter volume ID could be part of a path by chance.
const MIN_ID_BYTES: usize = 6;

/// This is what has been done for a call so far.
#[derive(Default)]
pub struct Work {
    pub moved: Option<Moment>,
    pub fuse_replies: Vec<Reply>,
    failed_child: Option<(Arc<Helper>, Ending)>,
    /// A mount call or a known helper has failed, and says more than another program's exit code.
    is_explained: bool,
}

impl Work {
    pub fn culprit(&self) -> Option<(Arc<Helper>, Ending)> {
        self.failed_child.clone().filter(|_| !self.is_explained)
    }
}

/// The work descends from this driver, by a child or a call that began at this time.
pub type Origin = (u32, Moment);

/// Returns the oldest call, if all are tries of the same work.
fn only<'a>(calls: impl Iterator<Item = &'a Arc<Call>> + Clone) -> Option<&'a Arc<Call>> {
    calls
        .clone()
        .min_by_key(|call| call.started)
        .filter(|first| calls.into_iter().all(|call| call.is_like(first)))
}

fn has_volume_id(path: &Text, call: &Call) -> bool {
    let id = call.request.volume_id.as_ref().map(Text::as_str).filter(|id| id.len() >= MIN_ID_BYTES);
    // `vol-10` must not match `vol-100`.
    let is_whole =
        |(at, id): (usize, &str)| !path.as_str()[at + id.len()..].starts_with(char::is_alphanumeric);
    id.is_some_and(|id| path.as_str().match_indices(id).any(is_whole))
}

impl Csi {
    /// `paths` has the work's target first. `may_be_query` is set for work that a statistics call could need too.
    fn tie(&self, paths: &[&Text], origin: Option<Origin>, may_be_query: bool) -> Option<Arc<Call>> {
        let open: Vec<_> = self.calls().chain(self.loops.given_up()).collect();
        let changing = || open.iter().copied().filter(|call| call.changes_volume());
        // Some drivers have another pod or a unit of systemd mount, so a call's own directory counts from anyone.
        let is_at = |path: &Text, call: &Call| call.path().is_some_and(|own| path.is_within(own));
        let named = paths.iter().take(if origin.is_some() { paths.len() } else { 1 });
        if let Some(call) = named.filter_map(|path| only(changing().filter(|call| is_at(path, call)))).next()
        {
            return Some(Arc::clone(call));
        }
        let (driver, since) = origin?;
        let own = || open.iter().copied().filter(|call| call.driver_pid == driver && call.started <= since);
        let names_volume = paths.iter().any(|path| VolumePath::parse(path).is_some());
        let is_named = |call: &&Arc<Call>| match names_volume {
            true => paths.iter().any(|path| call.paths().any(|own| path.is_within(own))),
            false => paths.iter().any(|path| has_volume_id(path, call)),
        };
        let could_need_it =
            |call: &&Arc<Call>| call.changes_volume() || (may_be_query && call.path().is_some());
        let call = match own().any(|call| is_named(&call)) || names_volume {
            true => only(own().filter(could_need_it).filter(is_named)),
            false => only(own().filter(could_need_it)),
        };
        call.filter(|call| call.changes_volume()).cloned()
    }

    pub fn call_of_helper(&self, helper: &Helper, origin: Option<Origin>) -> Option<Arc<Call>> {
        let may_be_query = matches!(helper.kind, HelperKind::Probe | HelperKind::Other);
        self.tie(&Vec::from_iter(&helper.paths), origin, may_be_query)
    }

    pub fn call_of_operation(&self, operation: &Operation) -> Option<Arc<Call>> {
        if let Some(call) = operation.helper.as_ref().and_then(|helper| helper.csi_call.clone()) {
            return Some(call);
        }
        // A helper that belongs to no call may be older than the calls, so only a path can tie its work.
        let family = [operation.caller.pid, operation.caller.parent];
        let mut drivers = self.calls().chain(self.loops.given_up()).map(|call| call.driver_pid).peekable();
        drivers.peek()?;
        let driver = drivers.find(|pid| family.contains(pid)).filter(|_| operation.helper.is_none());
        self.tie(&Vec::from_iter(operation.paths()), driver.map(|pid| (pid, operation.started)), false)
    }

    fn work_of(&mut self, call: Option<&Arc<Call>>) -> Option<&mut Work> {
        let id = call?.id;
        self.running.values_mut().find(|running| running.call.id == id).map(|running| &mut running.work)
    }

    pub fn note_started(&mut self, helper: &Helper) {
        self.work_of(helper.csi_call.as_ref()).into_iter().for_each(|work| work.moved = Some(helper.started));
    }

    /// `has_failed` is false for a failure that does not count.
    pub fn note_operation(&mut self, operation: &Operation, has_failed: bool) {
        if operation.errno.is_none() && !operation.is_step() {
            self.loops.end_given_up(|call| Some(call.job()) == operation.job());
        }
        if let Some(work) = self.work_of(operation.csi_call.as_ref()) {
            (work.moved, work.is_explained) = (operation.ended, work.is_explained || has_failed);
        }
    }

    pub fn note_exit(&mut self, helper: &Arc<Helper>, ending: Ending, time: Moment) {
        let Some(work) = self.work_of(helper.csi_call.as_ref()) else { return };
        work.moved = Some(time);
        // A shell fails because its child did.
        let is_above_culprit = (work.failed_child.iter().flat_map(|(child, _)| child.lineage()))
            .any(|above| above.process.pid == helper.process.pid);
        match (helper.kind, helper.failed(ending)) {
            _ if helper.is_query() || helper.is_clean_up() => {}
            (HelperKind::Other, true) if is_above_culprit => {}
            (HelperKind::Other, true) => work.failed_child = Some((Arc::clone(helper), ending)),
            (HelperKind::Other, false) if is_tidying(helper) => {}
            (_, true) => work.is_explained = true,
            (_, false) => work.failed_child = None,
        }
    }

    /// Keeps a slow FUSE request of the driver's own with its call, if it has only one.
    pub fn note_reply(&mut self, pid: u32, reply: Reply) {
        let mut own = self.running.values_mut().filter(|running| running.call.driver_pid == pid);
        if let (Some(running), None) = (own.next(), own.next())
            && running.call.started <= reply.sent
        {
            reply.keep_in(&mut running.work.fuse_replies);
        }
    }
}

/// Says whether a program removes what a failed step has left, so that its success does not undo the failure.
fn is_tidying(helper: &Helper) -> bool {
    matches!(helper.process.comm.as_str(), "rm" | "rmdir")
}
