//! Counts the attempts of followed processes, such as FUSE daemons, to make TCP connections. It reads no data.

use crate::{
    kernel::{context_word, now, program, word},
    maps::FOLLOWED,
    sockets::{self, get},
    task,
};
use aya_ebpf::{macros::map, maps::LruHashMap};
use mountwatch_ebpf::{
    layout::{ProbeField, SocketField},
    tables::{ConnectKey, Connects, MAX_CONNECTS},
};

const ESTABLISHED: u32 = 1;
const SYN_SENT: u32 = 2;
const AF_INET6: u16 = 10;
/// A process that gives up sooner has only found a faster address.
const PATIENT_NS: u64 = 1_000_000_000;

#[repr(C)]
struct Attempt {
    key: ConnectKey,
    started_ns: u64,
}

/// The key is the `struct sock`. An attempt ends in an interrupt, where the process is not known.
#[map]
static CONNECTING: LruHashMap<u64, Attempt> = LruHashMap::with_max_entries(MAX_CONNECTS / 2, 0);

#[map]
static CONNECTS: LruHashMap<ConnectKey, Connects> = LruHashMap::with_max_entries(MAX_CONNECTS, 0);

program!("raw_tp", tcp_state, |context| {
    let (socket, old, new) =
        (context_word(context, 0), context_word(context, 1) as u32, context_word(context, 2) as u32);
    match (old, new) {
        (_, SYN_SENT) => begin(socket),
        (SYN_SENT, _) => end(socket, new == ESTABLISHED),
        _ => None,
    }
});

/// sshfs disowns its `ssh`, which then leads back to it only through the socket on its standard input.
#[inline(always)]
fn owner() -> Option<u32> {
    let followed = |pid: u32| FOLLOWED.get_ptr(pid).map(|_| pid);
    let current = task::current();
    followed(task::current_pid())
        .or_else(|| {
            followed(task::number(get(sockets::of_file(task::file(current, 0)), SocketField::PeerPid)))
        })
        .or_else(|| followed(task::pid(word(current, ProbeField::TaskParent))))
}

#[inline(always)]
fn begin(socket: u64) -> Option<()> {
    let pid = owner()?;
    let address: [u32; 4] = match get::<u16>(socket, SocketField::Family) {
        AF_INET6 => get(socket, SocketField::RemoteAddress6),
        _ => [0, 0, 0xffff_u32.to_be(), get(socket, SocketField::RemoteAddress)],
    };
    let key = ConnectKey { address, pid, port: get(socket, SocketField::RemotePort), unused: 0 };
    CONNECTING.insert(socket, Attempt { key, started_ns: now() }, 0).ok()
}

#[inline(always)]
fn end(socket: u64, has_connected: bool) -> Option<()> {
    // SAFETY: the map is preallocated, and the kernel changes a socket's state under the socket's lock.
    let Attempt { key, started_ns } = unsafe { CONNECTING.get_ptr(socket)?.read() };
    let _ = CONNECTING.remove(socket);
    let mut connects = Connects { succeeded_ns: 0, failing_since_ns: 0, failed_ns: 0, failures: 0, errno: 0 };
    if has_connected {
        return CONNECTS.insert(key, Connects { succeeded_ns: started_ns, ..connects }, 0).ok();
    }
    let (time, errno) = (now(), get::<u32>(socket, SocketField::Error));
    if errno == 0 && time - started_ns < PATIENT_NS {
        return None;
    }
    // SAFETY: the map is preallocated. A race loses at most one failure of many.
    if let Some(earlier) = unsafe { CONNECTS.get(key) } {
        connects = *earlier;
    }
    if connects.failures == 0 {
        connects.failing_since_ns = started_ns;
    }
    (connects.failed_ns, connects.failures, connects.errno) =
        (time, connects.failures.saturating_add(1), errno);
    CONNECTS.insert(key, connects, 0).ok()
}
