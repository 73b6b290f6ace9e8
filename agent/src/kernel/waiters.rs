//! Learns how the syscalls of stuck threads end. The probe slows every syscall, so it is attached only while needed.

use super::loaded::{Loaded, program, take_map};
use crate::model::{Errno, Moment};
use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{HashMap, MapData},
    programs::{RawTracePoint, raw_trace_point::RawTracePointLink},
};
use mountwatch_ebpf::tables::{MAX_WAITERS, WaitEnd};
use std::collections::{BTreeMap, BTreeSet};

pub struct Waiters {
    ends: HashMap<MapData, u32, WaitEnd>,
    watched: BTreeSet<u32>,
    link: Option<RawTracePointLink>,
}

/// An answer says how a syscall or a request ended.
#[derive(Clone, Copy, Debug)]
pub struct Answer {
    pub time: Moment,
    /// An ordinary error such as ENOENT does not count as a failure.
    pub failure: Option<Errno>,
}

/// Says whether an errno is 0, or an ordinary answer from a filesystem that works.
fn is_working_answer(errno: i32) -> bool {
    use libc::*;
    let of_names = [ENOENT, EEXIST, EXDEV, ENOTDIR, EISDIR, ENAMETOOLONG, ENOTEMPTY, ELOOP];
    let of_requests = [EINVAL, ENOTTY, ERANGE, ENOSYS, ENODATA, EOPNOTSUPP, EAGAIN];
    errno == 0 || of_names.contains(&errno) || of_requests.contains(&errno)
}

impl Answer {
    pub fn new(time_ns: u64, errno: i32) -> Self {
        Self { time: Moment(time_ns), failure: (!is_working_answer(errno)).then_some(Errno(errno)) }
    }
}

impl Waiters {
    pub fn new(ebpf: &mut Ebpf) -> Result<Self> {
        Ok(Self { ends: take_map(ebpf, "WAITERS")?, watched: BTreeSet::new(), link: None })
    }

    /// Watches these threads, up to a limit, and forgets all others. Each thread comes with a time at
    /// which it was waiting, so that the end of an earlier syscall does not count.
    pub fn watch(&mut self, loaded: &Loaded, waits: impl Iterator<Item = (u32, Moment)>) -> Result<()> {
        let wanted: BTreeMap<_, _> = waits.take(MAX_WAITERS as usize).collect();
        for tid in self.watched.extract_if(.., |tid| !wanted.contains_key(tid)) {
            self.ends.remove(&tid)?;
        }
        let mut awaits_an_end = false;
        for (tid, waiting_at) in wanted {
            let ended = self.ends.get(&tid, 0).ok().map(|end| Moment(end.time_ns));
            awaits_an_end |= ended < Some(waiting_at);
            if ended.is_none_or(|time| time != Moment(0) && time < waiting_at) {
                self.ends.insert(tid, WaitEnd { time_ns: 0, syscall: 0, result: 0 }, 0)?;
                self.watched.insert(tid);
            }
        }
        if !awaits_an_end {
            self.link = None;
        } else if self.link.is_none() {
            let mut ebpf = loaded.lock();
            let probe = program::<RawTracePoint>(&mut ebpf, "waiter_returned")?;
            if probe.fd().is_err() {
                probe.load().context("cannot load waiter_returned")?;
            }
            let link = probe.attach("sys_exit").context("cannot attach to tracepoint sys_exit")?;
            self.link = Some(probe.take_link(link)?);
        }
        Ok(())
    }

    pub fn is_watched(&self, tid: u32) -> bool {
        self.watched.contains(&tid)
    }

    /// Gives the first syscall that a watched thread has returned from, and its result.
    pub fn end_of(&self, tid: u32) -> Option<(&'static str, Answer)> {
        let end = self.ends.get(&tid, 0).ok().filter(|end| end.time_ns != 0)?;
        let errno = if (-4095..0).contains(&end.result) { -end.result as i32 } else { 0 };
        Some((syscalls::Sysno::new(end.syscall.try_into().ok()?)?.name(), Answer::new(end.time_ns, errno)))
    }
}
