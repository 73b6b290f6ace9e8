//! Records how the syscalls of stuck threads end. The agent attaches this probe only while threads are stuck.

use crate::{
    kernel::{int, now},
    task,
};
use aya_ebpf::{
    macros::{map, raw_tracepoint},
    maps::HashMap,
    programs::RawTracePointContext,
};
use mountwatch_ebpf::{
    layout::ProbeField,
    tables::{MAX_WAITERS, WaitEnd},
};

#[map]
static WAITERS: HashMap<u32, WaitEnd> = HashMap::with_max_entries(MAX_WAITERS, 0);

#[raw_tracepoint]
fn waiter_returned(context: RawTracePointContext) -> u32 {
    if let Some(entry) = WAITERS.get_ptr_mut(task::current_tid()) {
        // SAFETY: the map is preallocated, and only this thread writes to its entry. The time is written
        // last, so that the agent never sees half a result.
        unsafe {
            if (*entry).time_ns == 0 {
                let syscall = i64::from(int(context.arg(0), ProbeField::RegsSyscall) as i32);
                entry.write_volatile(WaitEnd { time_ns: 0, syscall, result: context.arg(1) });
                (&raw mut (*entry).time_ns).write_volatile(now());
            }
        }
    }
    0
}
