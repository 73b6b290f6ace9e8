//! Tracks kubelet's calls to CSI drivers, from the dial to the answer.

mod dials;
mod loops;
#[cfg(test)]
mod tests;
mod ties;

pub use dials::DialTrouble;
pub use loops::FailedCall;

use crate::model::{
    Caller, Death, Ending, Errno, Helper, Moment, Text,
    bounded::Cache,
    csi::{Call, Code, Failure, Outcome, Step},
    fuse::Reply,
};
use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

const MAX_CALLS: usize = 2048;
const MAX_SOCKETS: usize = 256;

#[derive(Debug)]
pub struct EndedCall {
    pub call: Arc<Call>,
    /// This is `None` if the agent stops first.
    pub outcome: Option<Outcome>,
    pub fuse_replies: Vec<Reply>,
    /// The child whose failure explains the call's, if it is no known helper.
    pub failed_child: Option<(Arc<Helper>, Ending)>,
}

#[derive(Default)]
pub struct CsiSymptoms {
    /// Each call in flight comes with the last time that its work moved on.
    pub running: Vec<(Arc<Call>, Option<Moment>)>,
    pub failed: Vec<FailedCall>,
    pub dials: Vec<DialTrouble>,
    /// The key is a socket.
    pub deaths: HashMap<Text, Death>,
}

/// The decoder bounds the number of connections, and reports the end of each.
struct Connection {
    caller: Caller,
    socket: Text,
    listener: u32,
    started: Moment,
    is_greeted: bool,
    has_called: bool,
    /// The driver has spoken, and kubelet has not read that.
    waits_for_kubelet: bool,
}

struct Running {
    call: Arc<Call>,
    timeout: Option<Duration>,
    work: ties::Work,
}

pub struct Csi {
    connections: HashMap<u64, Connection>,
    /// The key is a connection and a stream.
    running: BTreeMap<(u64, u32), Running>,
    loops: loops::Loops,
    dials: dials::Dials,
    /// These hold the process that last served each socket, and the last such process that exited.
    servers: Cache<Text, u32>,
    deaths: Cache<Text, Death>,
    last_id: u64,
    pub lost: u64,
}

impl Default for Csi {
    fn default() -> Self {
        Self {
            connections: HashMap::new(),
            running: BTreeMap::new(),
            loops: Default::default(),
            dials: Default::default(),
            servers: Cache::new(MAX_SOCKETS),
            deaths: Cache::new(MAX_SOCKETS),
            last_id: 0,
            lost: 0,
        }
    }
}

impl CsiSymptoms {
    pub fn is_empty(&self) -> bool {
        self.running.is_empty() && self.failed.is_empty() && self.dials.is_empty()
    }

    /// Says whether kubelet is held up before it can say which volume it wants.
    pub fn hides_volumes(&self) -> bool {
        let mut calls =
            self.running.iter().map(|(call, _)| call).chain(self.failed.iter().map(|each| &each.call));
        !self.dials.is_empty() || calls.any(|call| call.path().is_none())
    }
}

impl Csi {
    /// Returns the calls that the step ends.
    pub fn observe(&mut self, id: u64, time: Moment, step: Step) -> Vec<EndedCall> {
        let unanswered = |code| Outcome { time, code, message: None, is_answer: false };
        match step {
            Step::Dialled { caller, socket, listener } => {
                let (is_greeted, has_called, waits_for_kubelet) = (false, false, false);
                if self.is_csi_socket(&socket) {
                    self.servers.insert(socket.clone(), listener);
                }
                let new = Connection {
                    caller,
                    socket,
                    listener,
                    started: time,
                    is_greeted,
                    has_called,
                    waits_for_kubelet,
                };
                self.connections.insert(id, new);
            }
            Step::Greeted => {
                self.connections.get_mut(&id).into_iter().for_each(|each| each.is_greeted = true)
            }
            Step::Unread(has_unread) => {
                self.connections.get_mut(&id).into_iter().for_each(|each| each.waits_for_kubelet = has_unread)
            }
            Step::Requested { stream, reader, request, timeout } => {
                let Some(connection) = self.connections.get_mut(&id) else { return Vec::new() };
                let started = if std::mem::replace(&mut connection.has_called, true) {
                    time
                } else {
                    connection.started
                };
                let (socket, kubelet) = (connection.socket.clone(), connection.caller.clone());
                self.dials.clear(&socket);
                self.servers.insert(socket.clone(), reader);
                self.last_id += 1;
                let call = Arc::new(Call {
                    id: self.last_id,
                    socket,
                    kubelet,
                    driver_pid: reader,
                    started,
                    request,
                });
                if self.running.len() < MAX_CALLS {
                    self.running.insert((id, stream), Running { call, timeout, work: Default::default() });
                } else {
                    self.lost += 1;
                }
            }
            Step::Answered { stream, code, message } => {
                return Vec::from_iter(self.end((id, stream), |_| Outcome {
                    time,
                    code,
                    message,
                    is_answer: true,
                }));
            }
            Step::Reset { stream, by_driver } => {
                let otherwise = if by_driver { Code::INTERNAL } else { Code::CANCELED };
                return Vec::from_iter(
                    self.end((id, stream), |running| unanswered(running.code_at(time, otherwise))),
                );
            }
            Step::Closed => return self.close(id, time),
            Step::Dropped => {
                self.connections.remove(&id);
                self.running.retain(|(connection, _), _| *connection != id);
            }
        }
        Vec::new()
    }

    fn end(&mut self, key: (u64, u32), outcome: impl FnOnce(&Running) -> Outcome) -> Option<EndedCall> {
        let running = self.running.remove(&key)?;
        let (outcome, Running { call, work, .. }) = (outcome(&running), running);
        self.loops.note(&call, &outcome);
        let failed_child = work.culprit().filter(|_| outcome.is_answer && outcome.code != Code::OK);
        Some(EndedCall { call, outcome: Some(outcome), fuse_replies: work.fuse_replies, failed_child })
    }

    fn close(&mut self, id: u64, time: Moment) -> Vec<EndedCall> {
        let Some(connection) = self.connections.remove(&id) else { return Vec::new() };
        if self.is_unanswered(&connection) {
            self.dials.fail(connection.socket.clone(), None, connection.started, time);
        }
        let keys: Vec<_> = self.running.range((id, 0)..=(id, u32::MAX)).map(|(key, _)| *key).collect();
        // An answer that waits for a kubelet which then exits is no fault of the driver's.
        if connection.waits_for_kubelet {
            self.lost += keys.iter().filter_map(|key| self.running.remove(key)).count() as u64;
        }
        let outcome = |running: &Running| Outcome {
            time,
            code: running.code_at(time, Code::UNAVAILABLE),
            message: None,
            is_answer: false,
        };
        keys.into_iter().filter_map(|key| self.end(key, outcome)).collect()
    }

    fn is_unanswered(&self, connection: &Connection) -> bool {
        !(connection.is_greeted || connection.has_called || connection.waits_for_kubelet)
            && self.is_csi_socket(&connection.socket)
    }

    /// Before its first call, a socket is known only by its place. Kubelet also dials device and DRA plugins.
    fn is_csi_socket(&self, socket: &Text) -> bool {
        let mut names = socket.as_str().rsplit('/');
        let mut next = || names.next().unwrap_or_default();
        self.servers.get(socket).is_some() || crate::model::kubelet::is_csi_socket([next(), next(), next()])
    }

    pub fn dial_failed(&mut self, socket: Text, time: Moment, errno: Errno) {
        if self.is_csi_socket(&socket) {
            // A full queue of connections means that the driver is there and does not accept.
            self.dials.fail(socket, Some(errno).filter(|errno| errno.0 != libc::EAGAIN), time, time);
        }
    }

    pub fn process_ended(&mut self, death: &Death) {
        let pid = death.process.pid;
        for (socket, _) in self.servers.iter().filter(|(_, server)| **server == pid) {
            self.deaths.insert(socket.clone(), death.clone());
        }
        self.loops.end_given_up(|call| call.driver_pid == pid);
    }

    pub fn calls(&self) -> impl Iterator<Item = &Arc<Call>> {
        self.running.values().map(|running| &running.call)
    }

    /// Says whether the driver may still be at work on a call.
    pub fn is_open(&self, call: &Call) -> bool {
        self.calls().chain(self.loops.given_up()).any(|open| open.id == call.id)
    }

    /// Work is left out if it began after `cutoff`.
    pub fn symptoms(&mut self, now: Moment, cutoff: Moment) -> CsiSymptoms {
        let is_stuck = |((id, _), running): &(&(u64, u32), &Running)| {
            running.call.started <= cutoff
                && self.connections.get(id).is_some_and(|each| !each.waits_for_kubelet)
        };
        let running =
            self.running.iter().filter(is_stuck).map(|(_, each)| (Arc::clone(&each.call), each.work.moved));
        let running: Vec<_> = running.collect();
        let mut failed =
            self.loops.ongoing(now, |call| self.running.values().any(|each| each.call.is_like(call)));
        // One quick error is no symptom, and would make every scan list all threads.
        failed.retain(|each| {
            let Failure { outcome, tries, .. } = &each.failure;
            tries.first <= cutoff && (outcome.is_given_up() || tries.last - tries.first >= now - cutoff)
        });
        let waiting = self.connections.values().filter(|each| self.is_unanswered(each));
        let waiting: Vec<_> =
            waiting.map(|each| (each.socket.clone(), each.started, each.listener)).collect();
        let dials = self.dials.ongoing(now, cutoff, waiting);
        let deaths = self.deaths.iter().map(|(socket, death)| (socket.clone(), death.clone())).collect();
        CsiSymptoms { running, failed, dials, deaths }
    }
}

impl Running {
    /// Kubelet's clock started before it dialled, and the deadline that it sends is rounded.
    fn code_at(&self, time: Moment, otherwise: Code) -> Code {
        let is_late = self.timeout.is_some_and(|timeout| time - self.call.started >= timeout - timeout / 20);
        if is_late { Code::DEADLINE_EXCEEDED } else { otherwise }
    }
}
