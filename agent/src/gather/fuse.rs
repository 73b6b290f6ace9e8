//! Describes a FUSE connection, and finds out which process serves it.

use super::{Gatherer, Pass, ThreadIndex, history::Counter, processes::role_by_name};
use crate::{
    kernel::{FuseHolder, Superblock},
    model::{
        Device, Role, ThreadState, TimeoutKind, cgroup,
        fuse::Opcode,
        snapshot::{Daemon, DaemonClue, Filesystem, FuseConnection},
    },
    util,
};
use std::{
    collections::{BTreeSet, HashSet},
    io,
    sync::Arc,
};

const MAX_HOLDERS: usize = 64;

impl Gatherer {
    /// The process that was last known to serve a connection.
    pub(super) fn last_server(&self, connection: Device) -> Option<u32> {
        let replies = self.inspector.fuse_replies(connection);
        // One that was found before the first reply belonged to this connection's past, or to another with its number.
        let found = self
            .found_daemons
            .get(&connection)
            .filter(|(_, time)| replies.server.is_none() || *time > replies.first);
        // A successor is found before it has had anything to reply to.
        replies
            .server
            .filter(|pid| found.is_none() || self.deaths.get(pid).is_none())
            .or(found.map(|(pid, _)| *pid))
    }

    /// `None` if they could not be listed.
    pub(super) fn fuse_holders(&mut self) -> Option<Arc<[FuseHolder]>> {
        let inspector = &self.inspector;
        self.holders.get(|| {
            let search = inspector.searcher();
            let descriptors =
                util::on_worker("descriptors", b"", || search.fuse_descriptors().map_err(io::Error::other))
                    .ok()?;
            Some(inspector.fuse_holders(&descriptors).into())
        })
    }

    /// Has the probes report the exit of the daemons that are older than the agent.
    pub(super) fn find_daemons(&mut self, thread_index: &ThreadIndex) {
        if !self.inspector.filesystems().any(Superblock::is_fuse) {
            return;
        }
        let holders = self.fuse_holders().unwrap_or_default();
        for connection in holders.iter().map(|holder| holder.connection).collect::<BTreeSet<_>>() {
            self.daemon(connection, Some(&holders), thread_index, 0);
        }
    }

    /// Whoever serves the connection now, which need not be who mounted it, or who else holds it.
    fn daemon(
        &mut self,
        connection: Device,
        all_holders: Option<&[FuseHolder]>,
        thread_index: &ThreadIndex,
        unanswered: u32,
    ) -> Option<Daemon> {
        let is_alive = |pid: u32| thread_index.living(pid).is_some();
        let holders: Vec<_> = all_holders
            .into_iter()
            .flatten()
            .filter(|holder| holder.connection == connection && is_alive(holder.pid))
            .collect();
        let last = self.last_server(connection);
        let is_reading = |holder: &&&FuseHolder| {
            let mut threads = thread_index.process(holder.pid).iter();
            threads.any(|thread| {
                matches!(thread.syscall(), Some("read" | "readv" | "splice"))
                    && thread.first_argument() as u32 == holder.fd
            })
        };
        let reader = holders
            .iter()
            .filter(is_reading)
            .max_by_key(|holder| Some(holder.pid) == last)
            .map(|holder| holder.pid);
        let still_serves = |pid: &u32| match all_holders {
            Some(_) if holders.iter().any(|holder| holder.pid == *pid) => true,
            // The list of holders can be a little older than the connection.
            _ => {
                self.deaths.get(pid).is_none()
                    && (thread_index.is_blind() || is_alive(*pid))
                    && holders.is_empty()
            }
        };
        let only_holder = || {
            let pid = holders
                .first()
                .map(|holder| holder.pid)
                .filter(|pid| last.is_none() && holders.iter().all(|holder| holder.pid == *pid))?;
            let thread = thread_index.living(pid)?;
            // A driver keeps a copy of the descriptor for a daemon that may be long gone.
            let is_keeper = role_by_name(&thread.comm()) == Some(Role::Driver)
                && unanswered == 0
                && thread.state() == ThreadState::Sleeping;
            (!is_keeper).then_some(pid)
        };
        let replied = self.inspector.fuse_replies(connection).server;
        let daemon = match (reader, last.filter(still_serves)) {
            (Some(pid), _) | (None, Some(pid)) if Some(pid) == replied => {
                Daemon { pid, known_by: DaemonClue::Replied }
            }
            (Some(pid), _) | (None, Some(pid)) => Daemon { pid, known_by: DaemonClue::Reading },
            (None, None) => {
                return only_holder()
                    .map(|pid| Daemon { pid, known_by: DaemonClue::OnlyHolder })
                    .inspect(|daemon| self.inspector.follow(daemon.pid));
            }
        };
        // It is alive, so a death on record was that of an earlier process with its number.
        self.deaths.remove(&daemon.pid);
        if Some(daemon.pid) == replied {
            self.found_daemons.remove(&connection);
        } else {
            self.found_daemons.insert(connection, (daemon.pid, util::now()));
            self.inspector.follow(daemon.pid);
        }
        Some(daemon)
    }
}

impl Pass<'_> {
    pub(super) fn fuse_connection(
        &mut self,
        superblock: &Superblock,
        filesystem: &Filesystem,
    ) -> Option<FuseConnection> {
        let (device, now) = (superblock.device, self.snapshot.clock.now);
        let state = self.gatherer.inspector.fuse_state(superblock)?;
        let (unread, listed) = self.gatherer.inspector.fuse_queues(superblock).unwrap_or_default();
        let requests = || {
            self.requests
                .iter()
                .filter(|request| request.connection == device && request.opcode != Opcode::SETLKW)
        };
        // Requests that travel by io_uring are in neither queue.
        let unanswered = listed.max(
            (requests().filter(|request| request.sent <= self.cutoff).count() as u32).saturating_sub(unread),
        );
        let oldest =
            requests().filter(|request| request.opcode != Opcode::INIT).min_by_key(|request| request.sent);
        let oldest = oldest.map(|request| {
            (
                request.opcode,
                self.age(
                    TimeoutKind::Request,
                    request.sent,
                    false,
                    Some(&filesystem.fstype),
                    &filesystem.uses,
                ),
            )
        });

        let all_holders = if state.connected { self.gatherer.fuse_holders() } else { Some(Arc::default()) };
        if all_holders.is_none() {
            self.gap("The holders of FUSE descriptors could not be listed.".to_owned());
        }
        let holders = all_holders
            .iter()
            .flat_map(|all| all.iter())
            .filter(|holder| holder.connection == device)
            .map(|holder| holder.pid);
        let holders: Vec<_> = holders
            .filter(|pid| self.thread_index.living(*pid).is_some())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .take(MAX_HOLDERS)
            .collect();
        let is_served = state.connected && state.initialized;
        let daemon = is_served
            .then(|| self.gatherer.daemon(device, all_holders.as_deref(), self.thread_index, unanswered))
            .flatten();
        let last_server = self.gatherer.last_server(device).filter(|_| daemon.is_none() && state.initialized);
        let death = last_server.and_then(|pid| self.gatherer.deaths.get(&pid)).cloned();
        self.suspects.extend(
            daemon.map(|daemon| daemon.pid).into_iter().chain(last_server).chain(holders.iter().copied()),
        );

        let replies = Some(self.gatherer.inspector.fuse_replies(device))
            .filter(|_| self.gatherer.inspector.sees_fuse_replies());
        Some(FuseConnection {
            connected: state.connected,
            initialized: state.initialized,
            has_reader: state.has_reader,
            unread,
            unanswered,
            oldest,
            answers: replies.map(|replies| {
                self.gatherer.history.sample(Counter::FuseAnswers(device), now, replies.count)
            }),
            youngest_answered: replies.map(|replies| replies.youngest_sent),
            daemon,
            last_server,
            daemon_pod_runs: death
                .as_ref()
                .and_then(|death| death.process.pod_uid())
                .map(|uid| self.pod_runs(&uid)),
            death,
            holders,
        })
    }

    /// Whether a pod has any process besides its sandbox.
    fn pod_runs(&self, uid: &str) -> bool {
        let mut seen = HashSet::new();
        let mut cgroups = self
            .thread_index
            .leaders()
            .filter(|thread| thread.comm() != *"pause" && seen.insert(thread.cgroup_id()));
        cgroups.any(|thread| cgroup::pod_uid(&self.gatherer.inspector.cgroup(thread)).as_deref() == Some(uid))
    }
}
