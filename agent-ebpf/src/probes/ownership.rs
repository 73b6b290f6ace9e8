//! Samples processes that change the owner or label of file after file, as kubelet does for `fsGroup`.

use crate::{
    kernel::{now, syscall_entry},
    maps::lose,
    paths::{self, CURRENT_DIRECTORY},
    task,
    writer::Writer,
};
use aya_ebpf::{macros::map, maps::LruHashMap};
use mountwatch_ebpf::{
    records::{Kind, Ownership, Tag},
    tables::Loss,
};

const SAMPLE_EVERY_NS: u64 = 100_000_000;

/// Maps a process to the time of its last sample and the number of its calls since then.
#[map]
static WALKERS: LruHashMap<u32, [u64; 2]> = LruHashMap::with_max_entries(1024, 0);

syscall_entry!(tp_fchownat, fentry_fchownat, 2, |args| sample(args[0], args[1]));
syscall_entry!(tp_lchown, fentry_lchown, 1, |args| sample(CURRENT_DIRECTORY, args[0]));
syscall_entry!(tp_chown, fentry_chown, 1, |args| sample(CURRENT_DIRECTORY, args[0]));
syscall_entry!(tp_lsetxattr, fentry_lsetxattr, 1, |args| sample(CURRENT_DIRECTORY, args[0]));

#[inline(always)]
fn sample(directory: u64, path: u64) -> Option<()> {
    let (pid, time) = (task::current_pid(), now());
    if pid == 0 {
        return None;
    }
    let Some(walker) = WALKERS.get_ptr_mut(pid) else { return WALKERS.insert(pid, [time, 1], 0).ok() };
    // SAFETY: the pointer is to a map value. Threads may race on it, which only makes the count less exact.
    let [sampled_ns, calls] = unsafe { &mut *walker };
    *calls += 1;
    if time.saturating_sub(*sampled_ns) < SAMPLE_EVERY_NS {
        return None;
    }
    let (writer, record) = Writer::start::<Ownership>(Kind::Ownership, task::current_tid(), time)?;
    record.calls = *calls;
    (*sampled_ns, *calls) = (time, 0);
    writer.caller(&mut record.caller);
    paths::record(writer, Tag::Target, directory, path, &mut record.base);
    if !writer.send() {
        lose(Loss::ProcessEvents);
    }
    Some(())
}
