//! Decides which FUSE cause holds, or whether the daemon is itself held up.

use super::explain::{
    DEADLOCK, GONE, INVALIDATES, NEVER_INITIALIZED, ROOT_FAILS, STOPPED, UNRESPONSIVE, daemon_of,
};
use crate::{
    backend::api::{Case, Lead, Link, Mounted, Rule, Rules, Step, Verdict, WaitIndex},
    model::{
        Cause, Resource, Root, Snapshot, StuckWork, ThreadState,
        snapshot::{Breakage, Filesystem, FuseConnection, Wait},
    },
};
use std::time::Duration;

/// A daemon's own wait counts as part of handling a request if it begins this soon after the request.
const HANDLING_TIME: Duration = Duration::from_millis(500);

/// A daemon with thousands of waits is held up by the oldest ones.
const MAX_LEADS: usize = 24;

pub struct FuseRules;

impl Rules for FuseRules {
    fn broken(&self, how: Breakage, wait: Option<&Wait>) -> Option<&'static Rule> {
        if how == Breakage::DaemonGone { Some(&GONE) } else { wait.is_none().then_some(&ROOT_FAILS) }
    }

    fn filesystem<'a>(
        &self,
        waits: &WaitIndex<'a>,
        (device, filesystem): Mounted<'a>,
        wait: Option<&Wait>,
    ) -> Step<'a> {
        let Some(connection) = &filesystem.fuse else { return Step::NotMine };
        let here = |rule: &'static Rule| rule.at(Root::Filesystem(device));
        if !connection.connected || (connection.daemon.is_none() && connection.last_server.is_some()) {
            return Step::Cause(here(&GONE));
        }
        if !connection.initialized {
            return Step::Cause(here(&NEVER_INITIALIZED));
        }
        if connection.has_no_request() && wait.is_none_or(|wait| wait.obstacle.request.is_none()) {
            return Step::NO_FAULT;
        }
        let Some(daemon) = connection.daemon else { return Step::Cause(here(&UNRESPONSIVE)) };
        if is_stopped(waits.snapshot, connection) {
            return Step::Cause(here(&STOPPED));
        }
        if waits.of_process(daemon.pid).any(|wait| wait.stack.has(INVALIDATES)) {
            return Step::Cause(here(&DEADLOCK));
        }
        // A thread of the daemon that calls into a hang long after it began, while others still read, is only a victim.
        let resource = Resource::Filesystem(device);
        let holds_it_up = |own: &&Wait| {
            let is_own_request = own.obstacle.request.is_some() && own.obstacle.resource == Some(resource);
            !is_own_request
                || connection.unread > 0
                || !connection.has_reader
                || own.age.since - waits.oldest_on(resource).unwrap_or(own.age.since) < HANDLING_TIME
        };
        let own_waits = Lead::Daemon(
            daemon.pid,
            waits.of_process(daemon.pid).filter(holds_it_up).take(MAX_LEADS).collect(),
        );
        let leads = [own_waits].into_iter().chain(connection.server.iter().map(Lead::Server));
        Step::Below(leads.collect(), Some(here(&UNRESPONSIVE)))
    }

    /// A chain that comes back to itself is a deadlock if a daemon is part of it.
    fn cycle(&self, links: &[Link]) -> Option<Verdict> {
        let connections = links.windows(2).filter_map(|pair| match pair {
            [Link::Filesystem(device), Link::Daemon(_)] => Some(*device),
            _ => None,
        });
        connections.min().map(|device| DEADLOCK.at(Root::Filesystem(device)))
    }

    /// A daemon that has been continued has nothing to answer until the next try.
    fn has_passed(&self, cause: Cause, filesystem: &Filesystem) -> bool {
        let is_idle = |connection: &FuseConnection| connection.has_reader && connection.has_no_request();
        cause == Cause::FuseDaemonUnresponsive && filesystem.fuse.as_ref().is_some_and(is_idle)
    }

    fn stuck_work(&self, case: &Case, work: &mut StuckWork) {
        let Some((device, Filesystem { fuse: Some(connection), .. })) = case.filesystem() else { return };
        let oldest = connection.oldest.map(|(opcode, _)| opcode);
        let own =
            case.all_waits().filter(|wait| wait.obstacle.resource == Some(Resource::Filesystem(device)));
        let opcodes = own.filter_map(|wait| wait.obstacle.request).chain(oldest);
        work.requests = connection.answers.map(|_| (device, opcodes.collect()));
        work.has_waits |= oldest.is_some();
    }
}

fn is_stopped(snapshot: &Snapshot, connection: &FuseConnection) -> bool {
    match daemon_of(snapshot, connection).and_then(|(_, daemon)| daemon.state) {
        Some(ThreadState::Stopped | ThreadState::Frozen) => true,
        // Under `strace` a daemon is caught in that state all the time, and works.
        Some(ThreadState::Traced) => connection.answers.is_none_or(|answers| answers.gain() == 0),
        _ => false,
    }
}
