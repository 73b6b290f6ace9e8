//! Reads sockets, and holds the maps that the probes for CSI calls share.

use crate::{
    kernel::{read, word},
    maps::{lose, settings},
    task,
};
use aya_ebpf::{
    macros::map,
    maps::{Array, LruHashMap},
};
use mountwatch_ebpf::{
    layout::{ProbeField, SocketField},
    tables::{CsiEnd, CsiSettings, Loss, MAX_CSI_ENDS, MAX_DRIVERS},
};

pub const AF_UNIX: u16 = 1;

#[unsafe(no_mangle)]
static SOCKET_OFFSETS: [u32; SocketField::SPECS.len()] = [0; SocketField::SPECS.len()];

#[map]
pub static CSI_SETTINGS: Array<CsiSettings> = Array::with_max_entries(1, 0);

/// No probe sees a socket close, so the entries of closed sockets stay until they are replaced or evicted.
#[map]
pub static CSI_ENDS: LruHashMap<u64, CsiEnd> = LruHashMap::with_max_entries(MAX_CSI_ENDS, 0);

/// A record of these connections was dropped. Without this list, the agent would take their calls for hung.
#[map]
static CSI_LOST: LruHashMap<u64, u8> = LruHashMap::with_max_entries(MAX_CSI_ENDS / 2, 0);

/// Maps the main thread of each process that has read a CSI call to its start time.
#[map]
pub static DRIVERS: LruHashMap<u64, u64> = LruHashMap::with_max_entries(MAX_DRIVERS, 0);

#[inline(always)]
pub fn offset(member: SocketField) -> u64 {
    // SAFETY: this is a plain static. The read is volatile because the agent sets the value before loading.
    u64::from(unsafe { (&raw const SOCKET_OFFSETS[member as usize]).read_volatile() })
}

#[inline(always)]
pub fn get<T: Default + Copy>(base: u64, member: SocketField) -> T {
    read(base + offset(member))
}

/// Returns the `struct sock` of an open file that is a socket.
#[inline(always)]
pub fn of_file(file: u64) -> u64 {
    get(word(file, ProbeField::FilePrivate), SocketField::Sock)
}

/// Returns the address of the current thread's user registers. The agent attaches no CSI probe unless it knows them.
#[inline(always)]
pub fn registers() -> Option<u64> {
    Some(word(task::current(), ProbeField::TaskStack) + u64::from(settings()?.registers))
}

#[inline(always)]
pub fn lose_connection(connection: u64) {
    let _ = CSI_LOST.insert(connection, 1, 0);
    lose(Loss::CsiCalls);
}
