//! Reads and tidies the maps in which the probes keep FUSE requests, latencies, errors and daemons.

use super::members::FuseField;
use crate::{
    kernel::{Answer, Memory, take_map},
    model::{
        Device, Errno, Moment,
        fuse::{Errors, InFlight, Latency, Opcode, Request, Streak, Traffic},
    },
};
use anyhow::Result;
use aya::{
    Ebpf, Pod,
    maps::{HashMap, MapData},
};
use mountwatch_ebpf::tables::{
    self, Connection, ErrorCount, ErrorKey, Histogram, HistogramKey, LATENCY_BUCKETS, MAX_REQUESTS,
};
use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

/// A younger request is not checked against kernel memory.
const SUSPECT_AFTER: Duration = Duration::from_millis(20);

/// An address that has been unused for this long is unlikely to be reused soon.
const UNUSED_AFTER: Duration = Duration::from_secs(2);

pub struct FuseTables {
    requests: HashMap<MapData, u64, tables::Request>,
    connections: HashMap<MapData, u32, Connection>,
    histograms: HashMap<MapData, HistogramKey, Histogram>,
    errors: HashMap<MapData, ErrorKey, ErrorCount>,
}

/// This summarises the replies on one connection.
#[derive(Clone, Copy, Default)]
pub struct Replies {
    pub count: u64,
    pub first: Moment,
    /// The first and the newest of the answered requests were sent at these times.
    pub first_sent: Moment,
    pub youngest_sent: Moment,
    /// This process wrote the last reply.
    pub server: Option<u32>,
    pub root_failing: Option<(Moment, Errno)>,
    /// The latest reply that shows a broken volume came at this time, and nothing has shown since that it works.
    pub broken: Option<Moment>,
}

/// Iteration restarts when its current key is deleted, so it needs a bound and can repeat keys.
fn entries<K: Pod, V: Pod>(map: &HashMap<MapData, K, V>) -> impl Iterator<Item = (K, V)> {
    map.iter().take(2 * MAX_REQUESTS as usize).flatten()
}

impl FuseTables {
    pub fn new(ebpf: &mut Ebpf) -> Result<Self> {
        Ok(Self {
            requests: take_map(ebpf, "REQUESTS")?,
            connections: take_map(ebpf, "CONNECTIONS")?,
            histograms: take_map(ebpf, "HISTOGRAMS")?,
            errors: take_map(ebpf, "ERRORS")?,
        })
    }

    pub fn sent_at(&self, request: u64) -> Option<Moment> {
        self.requests
            .get(&request, 0)
            .ok()
            .filter(|entry| entry.owner != 0)
            .map(|entry| Moment(entry.started_ns))
    }

    /// A request whose waiter was killed before the daemon read it is freed without ever ending.
    /// Such entries are dropped here, and so are those that have gone unused.
    pub fn in_flight(&mut self, memory: &Memory, now: Moment) -> Vec<Request> {
        let mut requests = Vec::new();
        for (address, request) in entries(&self.requests).collect::<BTreeMap<_, _>>() {
            let sent = Moment(request.started_ns);
            if request.owner == 0 {
                let is_unused = |entry: tables::Request| entry.started_ns == request.started_ns;
                if now - sent >= UNUSED_AFTER && self.requests.get(&address, 0).is_ok_and(is_unused) {
                    let _ = self.requests.remove(&address);
                }
                continue;
            }
            let is_alive = || {
                memory
                    .read::<u32>(address, FuseField::RequestReferences)
                    .is_some_and(|count| (1..16).contains(&count))
                    && memory.read(address, FuseField::RequestOwner) == Some(request.owner)
                    && memory.read(address, FuseField::RequestOpcode) == Some(request.opcode)
            };
            if now - sent < SUSPECT_AFTER || is_alive() {
                requests.push(Request {
                    connection: Device(request.device),
                    opcode: Opcode(request.opcode),
                    sent,
                });
            } else if self.sent_at(address) == Some(sent) {
                // The request may have ended in the meantime.
                let _ = self.requests.remove(&address);
            }
        }
        requests
    }

    pub fn replies(&self, device: Device) -> Replies {
        self.connections.get(&device.0, 0).map_or(Replies::default(), |connection| Replies {
            count: connection.answered,
            first: Moment(connection.born_ns),
            first_sent: Moment(connection.first_sent_ns),
            youngest_sent: Moment(connection.youngest_sent_ns),
            server: Some(connection.server).filter(|pid| *pid != 0),
            broken: (connection.broken_ns > connection.healed_ns).then_some(Moment(connection.broken_ns)),
            // A single failure can be transient.
            root_failing: (connection.failures > 1)
                .then_some((Moment(connection.failing_since_ns), Errno(connection.failure_errno as i32))),
        })
    }

    fn histograms_of(&self, device: Device) -> impl Iterator<Item = (Opcode, Histogram)> {
        let born_ns = self.connections.get(&device.0, 0).ok().map(|connection| connection.born_ns);
        Opcode::all().filter_map(move |opcode| {
            let found = self.histograms.get(&HistogramKey { device: device.0, opcode: opcode.0 }, 0).ok()?;
            (Some(found.born_ns) == born_ns).then_some((opcode, found))
        })
    }

    /// Gives the latest answer to each kind of request.
    pub fn latest_answers(&self, device: Device) -> impl Iterator<Item = (Opcode, Answer)> {
        let latest = |(opcode, found): (_, Histogram)| {
            (opcode, Answer::new(found.latest_ns, found.latest_errno as i32))
        };
        self.histograms_of(device).map(latest)
    }

    /// Lists the streaks of errors, the oldest first. A caller may never repeat its request, so the end of one streak
    /// also ends those that have not gone on since.
    pub fn streaks(&self, device: Device) -> Vec<Streak> {
        let connection =
            self.connections.get(&device.0, 0).ok().filter(|found| found.broken_ns > found.healed_ns);
        let Some(Connection { healed_ns, .. }) = connection else { return Vec::new() };
        let open = |(opcode, Histogram { streak, .. })| {
            (streak.failures > 0 && streak.last_ns > healed_ns).then(|| Streak {
                opcode,
                errno: Errno(streak.errno.into()),
                count: streak.failures,
                since: Moment(streak.since_ns),
                last: Moment(streak.last_ns),
                is_long: streak.is_long(),
            })
        };
        let mut streaks: Vec<_> = self.histograms_of(device).filter_map(open).collect();
        streaks.sort_by_key(|streak| (!streak.is_long, streak.since));
        streaks
    }

    /// Lists each connection's error replies, the most frequent first.
    pub fn errors(&self) -> BTreeMap<Device, Vec<Errors>> {
        let counts = entries(&self.errors).map(|(key, value)| ((key.device, key.opcode, key.errno), value));
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for ((device, opcode, errno), ErrorCount { born_ns, count }) in counts.collect::<BTreeMap<_, _>>() {
            if self.connections.get(&device, 0).is_ok_and(|connection| connection.born_ns == born_ns) {
                let (opcode, errno) = (Opcode(opcode).to_string(), Errno(errno as i32).to_string());
                all.entry(Device(device)).or_default().push(Errors { opcode, errno, count });
            }
        }
        all.values_mut().for_each(|errors| errors.sort_by_key(|each| Reverse(each.count)));
        all
    }

    /// Gives each daemon's count of answered requests on all its connections, and their size with the replies.
    pub fn served(&self) -> BTreeMap<u32, (u64, u64)> {
        let mut served = BTreeMap::<_, (u64, u64)>::new();
        for connection in entries(&self.connections).collect::<BTreeMap<_, _>>().into_values() {
            let (count, bytes) = served.entry(connection.server).or_default();
            (*count, *bytes) = (*count + connection.answered, *bytes + connection.bytes);
        }
        served
    }

    /// Frees the entries of connections that are older than `listed` and were not in the list then.
    pub fn forget_closed(&mut self, listed: Moment, was_listed: impl Fn(Device) -> bool) {
        let is_closed = |device, born_ns| born_ns < listed.0 && !was_listed(Device(device));
        let connections: Vec<_> =
            entries(&self.connections).filter(|(device, entry)| is_closed(*device, entry.born_ns)).collect();
        let histograms: Vec<_> =
            entries(&self.histograms).filter(|(key, entry)| is_closed(key.device, entry.born_ns)).collect();
        let errors: Vec<_> =
            entries(&self.errors).filter(|(key, entry)| is_closed(key.device, entry.born_ns)).collect();
        // A key can come twice.
        errors.iter().for_each(|(key, _)| drop(self.errors.remove(key)));
        connections.iter().for_each(|(device, _)| drop(self.connections.remove(device)));
        histograms.iter().for_each(|(key, _)| drop(self.histograms.remove(key)));
    }

    pub fn traffic(
        &self,
        connections: impl Iterator<Item = Device>,
        requests: &[Request],
        now: Moment,
    ) -> Vec<Traffic> {
        let mut errors = self.errors();
        let empty = |device: Device| {
            let errors = errors.remove(&device).unwrap_or_default();
            (device, Traffic { connection: device.0, in_flight: Vec::new(), latency: Vec::new(), errors })
        };
        let mut traffic: BTreeMap<_, _> = connections.map(empty).collect();
        let mut waiting = BTreeMap::new();
        for request in requests {
            let (count, oldest) =
                waiting.entry((request.connection, request.opcode)).or_insert((0, request.sent));
            (*count, *oldest) = (*count + 1, request.sent.min(*oldest));
        }
        for ((device, opcode), (count, oldest)) in waiting {
            if let Some(traffic) = traffic.get_mut(&device) {
                traffic.in_flight.push(InFlight {
                    opcode: opcode.to_string(),
                    count,
                    oldest_ms: (now - oldest).as_millis() as u64,
                });
            }
        }
        let histograms: BTreeMap<_, _> =
            entries(&self.histograms).map(|(key, value)| ((key.device, key.opcode), value)).collect();
        for ((device, opcode), histogram) in histograms {
            let is_current = self
                .connections
                .get(&device, 0)
                .is_ok_and(|connection| connection.born_ns == histogram.born_ns);
            if let Some(traffic) = traffic.get_mut(&Device(device)).filter(|_| is_current) {
                traffic.latency.push(latency(Opcode(opcode), &histogram));
            }
        }
        traffic.into_values().collect()
    }
}

fn latency(opcode: Opcode, histogram: &Histogram) -> Latency {
    let bound = |bucket: usize| (bucket + 1 < LATENCY_BUCKETS).then(|| 4_u64 << (2 * bucket));
    let buckets = histogram.buckets.iter().enumerate().filter(|(_, count)| **count > 0);
    Latency {
        opcode: opcode.to_string(),
        count: histogram.buckets.iter().sum(),
        sum_us: histogram.sum_ns / 1000,
        buckets: buckets.map(|(bucket, count)| (bound(bucket), *count)).collect(),
    }
}
