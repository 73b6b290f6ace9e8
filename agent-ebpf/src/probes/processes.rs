//! Reports the start of mount helpers and of drivers' children, and the exit of every followed process.

use crate::{
    kernel::{self, int, now, word},
    maps::{FOLLOWED, follow, lose},
    sockets::DRIVERS,
    task,
    writer::Writer,
};
use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use aya_log_ebpf::trace;
use mountwatch_ebpf::{
    layout::ProbeField,
    records::{Exec, Kind, ProcessExit},
    tables::Loss,
};

/// A program this many generations below a driver is still the driver's.
const GENERATIONS: usize = 6;

/// Holds the first four letters of each helper's name. The agent fills these in, and checks the full name
/// itself.
#[unsafe(no_mangle)]
static HELPER_PREFIXES: [u32; 32] = [0; 32];

#[raw_tracepoint]
fn process_exec(context: RawTracePointContext) -> u32 {
    let current = task::current();
    let prefix: u32 = kernel::read(current + kernel::offset(ProbeField::TaskComm));
    // SAFETY: this is a plain static. The reads are volatile because the agent sets the value before loading.
    let is_helper = HELPER_PREFIXES.iter().any(|known| unsafe { core::ptr::read_volatile(known) } == prefix);
    let (pid, (driver, branch)) = (task::current_pid(), driver_above(current));
    if ((is_helper && prefix != 0) || driver != 0) && pid != 0 {
        trace!(&context, "following process {}", pid);
        follow(pid);
        let _ = announce(current, pid, driver, branch);
    }
    0
}

/// Returns the driver that a process descends from, and the driver's child on the way, or zeros.
#[inline(always)]
fn driver_above(mut child: u64) -> (u64, u64) {
    for _ in 0..GENERATIONS {
        let parent = word(word(child, ProbeField::TaskParent), ProbeField::TaskLeader);
        // SAFETY: the map is preallocated, and a value is one word.
        if unsafe { DRIVERS.get(parent) }
            .is_some_and(|started| *started == word(parent, ProbeField::TaskStarted))
        {
            return (parent, child);
        }
        child = parent;
    }
    (0, 0)
}

#[inline(always)]
fn announce(current: u64, pid: u32, driver: u64, branch: u64) -> Option<()> {
    let (writer, record) = Writer::start::<Exec>(Kind::Exec, pid, now())?;
    (record.driver, record.branch_ns) = (task::tid(driver).into(), word(branch, ProbeField::TaskStarted));
    writer.caller(&mut record.caller);
    let mm = word(current, ProbeField::TaskMm);
    let start = word(mm, ProbeField::MmArgStart);
    record.argument_bytes = writer.user_bytes(start, word(mm, ProbeField::MmArgEnd).wrapping_sub(start));
    if !writer.send() {
        lose(Loss::ProcessEvents);
    }
    Some(())
}

#[raw_tracepoint]
fn process_exit(_: RawTracePointContext) -> u32 {
    let _ = report_exit();
    0
}

#[inline(always)]
fn report_exit() -> Option<()> {
    let pid = task::current_pid();
    FOLLOWED.get_ptr(pid)?;
    let current = task::current();
    let signal = word(current, ProbeField::TaskSignal);
    // Two exiting threads can both see that no thread is left. Only one of them succeeds in removing the
    // entry.
    if int(signal, ProbeField::SignalLive) != 0 || FOLLOWED.remove(pid).is_err() {
        return None;
    }
    let (writer, record) = Writer::start::<ProcessExit>(Kind::ProcessExit, pid, now())?;
    writer.caller(&mut record.caller);
    let group_status = int(signal, ProbeField::SignalExitCode);
    record.status = if group_status != 0 { group_status } else { int(current, ProbeField::TaskExitCode) };
    record.oom_killed = u32::from(word(signal, ProbeField::SignalOomMm) != 0);
    if !writer.send() {
        lose(Loss::ProcessEvents);
    }
    Some(())
}
