//! Declares the maps that more than one probe uses.

use aya_ebpf::{
    macros::map,
    maps::{Array, HashMap, RingBuf},
};
use mountwatch_ebpf::tables::{Loss, MAX_FOLLOWED, Settings};

#[map]
pub static EVENTS: RingBuf = RingBuf::with_byte_size(2 << 20, 0);

#[map]
static SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);

#[map]
static LOSSES: Array<u64> = Array::with_max_entries(Loss::ALL.len() as u32, 0);

/// The probes report the exit of these processes, which are helpers and FUSE daemons.
#[map]
pub static FOLLOWED: HashMap<u32, u8> = HashMap::with_max_entries(MAX_FOLLOWED, 0);

#[inline(always)]
pub fn settings() -> Option<&'static Settings> {
    SETTINGS.get(0)
}

#[inline(always)]
pub fn lose(what: Loss) {
    if let Some(counter) = LOSSES.get_ptr_mut(what as u32) {
        add(counter, 1);
    }
}

#[inline(always)]
pub fn has_lost(what: Loss) -> bool {
    LOSSES.get(what as u32).is_some_and(|count| *count > 0)
}

#[inline(always)]
pub fn follow(pid: u32) {
    if FOLLOWED.insert(pid, 1, 0).is_err() {
        lose(Loss::ProcessEvents);
    }
}

/// Adds to a counter in a map value that other CPUs share.
#[inline(always)]
pub fn add(counter: *mut u64, amount: u64) {
    // SAFETY: callers pass an aligned field of a map value, which the verifier checks.
    unsafe { core::arch::asm!("lock *(u64 *)({} + 0) += {}", in(reg) counter, in(reg) amount) };
}
