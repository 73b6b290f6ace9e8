//! Finds out which process serves a FUSE connection, and remembers how its last daemon ended.

use super::{
    connection,
    tables::{FuseTables, Replies},
};
use crate::{
    kernel::{Inspector, Thread, ThreadIndex},
    model::{
        Death, Device, Moment,
        bounded::Cache,
        snapshot::{Daemon, DaemonClue},
    },
    util::{self, Fresh},
};
use mountwatch_ebpf::records::Descriptor;
use std::{
    collections::{BTreeSet, HashMap},
    io,
    sync::Arc,
};

const FUSE_DEVICE: Device = Device(10 << 20 | 229);
const MAX_DEATHS: usize = 4096;

/// A process holds this descriptor of `/dev/fuse`, which belongs to a connection.
#[derive(Clone, Copy, Debug)]
pub struct FuseHolder {
    pub connection: Device,
    pub pid: u32,
    pub fd: u32,
}

pub struct Daemons {
    /// These daemons had not replied, and were found by their descriptors at that time.
    found: HashMap<Device, (u32, Moment)>,
    pub deaths: Cache<u32, Death>,
    holders: Fresh<Option<Arc<[FuseHolder]>>>,
}

impl Daemons {
    pub fn new() -> Self {
        Self { found: HashMap::new(), deaths: Cache::new(MAX_DEATHS), holders: Fresh::default() }
    }

    pub fn keep_only(&mut self, is_served: impl Fn(Device) -> bool) {
        self.found.retain(|connection, _| is_served(*connection));
    }

    /// Names the process that was last known to serve a connection.
    pub fn last_server(&self, connection: Device, replies: &Replies) -> Option<u32> {
        // A daemon found before the first reply is out of date, or served an earlier connection with this number.
        let found =
            self.found.get(&connection).filter(|(_, time)| replies.server.is_none() || *time > replies.first);
        // A successor is found before it has had anything to reply to.
        replies
            .server
            .filter(|pid| found.is_none() || self.deaths.get(pid).is_none())
            .or(found.map(|(pid, _)| *pid))
    }

    /// Returns `None` if the descriptors could not be listed.
    pub fn holders(&mut self, kernel: &Inspector) -> Option<Arc<[FuseHolder]>> {
        self.holders.get(|| {
            let search = kernel.searcher();
            let list = || search.of_character_device(FUSE_DEVICE).map_err(io::Error::other);
            let holder = |descriptor: &Descriptor| {
                let connection = connection::connection_of_device(&kernel.memory, descriptor.private)?;
                Some(FuseHolder { connection, pid: descriptor.pid, fd: descriptor.fd })
            };
            Some(util::on_worker("descriptors", b"", list).ok()?.iter().filter_map(holder).collect())
        })
    }

    /// Tells the probes to report the exit of the daemons that are older than the agent.
    pub fn survey(&mut self, kernel: &Inspector, tables: &FuseTables, threads: &ThreadIndex) {
        let holders = self.holders(kernel).unwrap_or_default();
        for connection in holders.iter().map(|holder| holder.connection).collect::<BTreeSet<_>>() {
            self.find(kernel, threads, connection, &tables.replies(connection), Some(&holders), |_| false);
        }
    }

    /// Finds the process that serves the connection now. Other processes may have mounted it, or may hold it open.
    pub fn find(
        &mut self,
        kernel: &Inspector,
        threads: &ThreadIndex,
        connection: Device,
        replies: &Replies,
        all_holders: Option<&[FuseHolder]>,
        is_keeper: impl Fn(&Thread) -> bool,
    ) -> Option<Daemon> {
        let is_alive = |pid: u32| threads.living(pid).is_some();
        let holders: Vec<_> = all_holders
            .into_iter()
            .flatten()
            .filter(|holder| holder.connection == connection && is_alive(holder.pid))
            .collect();
        let last = self.last_server(connection, replies);
        let is_reading = |holder: &&&FuseHolder| {
            threads.process(holder.pid).iter().any(|thread| {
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
                self.deaths.get(pid).is_none() && (threads.is_blind() || is_alive(*pid)) && holders.is_empty()
            }
        };
        let only_holder = || {
            let pid = holders
                .first()
                .map(|holder| holder.pid)
                .filter(|pid| last.is_none() && holders.iter().all(|holder| holder.pid == *pid))?;
            (!is_keeper(threads.living(pid)?)).then_some(pid)
        };
        let replied = replies.server;
        let daemon = match (reader, last.filter(still_serves)) {
            (Some(pid), _) | (None, Some(pid)) if Some(pid) == replied => {
                Daemon { pid, known_by: DaemonClue::Replied }
            }
            (Some(pid), _) | (None, Some(pid)) => Daemon { pid, known_by: DaemonClue::Reading },
            (None, None) => {
                return only_holder()
                    .map(|pid| Daemon { pid, known_by: DaemonClue::OnlyHolder })
                    .inspect(|daemon| kernel.follow(daemon.pid));
            }
        };
        // The daemon is alive, so a death on record was that of an earlier process with its number.
        self.deaths.remove(&daemon.pid);
        if Some(daemon.pid) == replied {
            self.found.remove(&connection);
        } else {
            self.found.insert(connection, (daemon.pid, util::now()));
            kernel.follow(daemon.pid);
        }
        Some(daemon)
    }
}
