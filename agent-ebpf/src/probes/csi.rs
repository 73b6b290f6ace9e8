//! Runs the CSI filter over each buffer that is read from a marked connection, and sends what it passes.

use crate::{
    kernel::{context_word, int, now, program, syscall_argument, word},
    maps::follow,
    sockets::{self, CSI_ENDS, CSI_SETTINGS, DRIVERS, get, lose_connection, offset},
    task,
    writer::Writer,
};
use aya_ebpf::{helpers::generated, programs::ProbeContext};
use core::ffi::c_void;
use mountwatch_ebpf::{
    csi::{Piece, content},
    layout::{ProbeField, SocketField},
    records::{CsiBytes, Kind},
    tables::CsiEnd,
};

/// A buffer that needs more steps is lost. An entry of a map, such as a secret, takes two.
const STEPS: usize = 1024;
const SLOW_NS: u64 = 100_000_000;
const MSG_PEEK: u64 = 2;
const READ_READV_RECVFROM_RECVMSG: [u32; 4] =
    if cfg!(bpf_target_arch = "x86_64") { [0, 19, 45, 47] } else { [63, 65, 207, 212] };

program!("fentry", fentry_csi_read, |context| read(typed_argument(context)));
program!("kprobe", kprobe_csi_read, |context| read(ProbeContext::new(context.cast()).arg(0).unwrap_or(0)));
program!("raw_tp", tp_csi_read, |context| read(context_word(context, 0)));

/// The verifier allows little arithmetic on a typed pointer, so this copies it into a plain number.
#[inline(always)]
fn typed_argument(context: *mut c_void) -> u64 {
    crate::kernel::as_number(context_word(context, 0), &mut 0)
}

/// Finds the entry of the socket that sent a buffer.
#[inline(always)]
fn end_of(buffer: u64) -> Option<&'static mut CsiEnd> {
    // SAFETY: the map is preallocated, and the kernel lets only one thread at a time read a unix socket.
    CSI_ENDS.get_ptr_mut(get::<u64>(buffer, SocketField::BufferSender)).map(|end| unsafe { &mut *end })
}

/// The filter gets each buffer once and whole, when its first byte is taken.
#[inline(always)]
fn read(buffer: u64) -> Option<()> {
    let end = end_of(buffer)?;
    let (caller, driver) = (end.caller_socket, end.driver_socket);
    // The end that closes first forgets its peer.
    let is_paired =
        get::<u64>(caller, SocketField::Peer) == driver || get::<u64>(driver, SocketField::Peer) == caller;
    if !is_paired || get::<u64>(driver, SocketField::Address) != end.address {
        return CSI_ENDS.remove(get::<u64>(buffer, SocketField::BufferSender)).ok();
    }
    let consumed: u32 = get(buffer + offset(SocketField::BufferControl), SocketField::ControlConsumed);
    if consumed != 0 || end.filter.is_stopped() {
        return None;
    }
    // A buffer that is only peeked at will be read again. Filtering it twice would shift every later frame.
    let (registers, [read, readv, recvfrom, recvmsg]) = (sockets::registers()?, READ_READV_RECVFROM_RECVMSG);
    let flags = match int(registers, ProbeField::RegsSyscall) {
        syscall if syscall == read || syscall == readv => 0,
        syscall if syscall == recvfrom => syscall_argument(registers, 3),
        syscall if syscall == recvmsg => syscall_argument(registers, 2),
        _ => return abandon(end),
    };
    if flags & MSG_PEEK != 0 {
        return None;
    }
    let paged: u32 = get(buffer, SocketField::BufferPagedLength);
    end.available = get::<u32>(buffer, SocketField::BufferLength).saturating_sub(paged);
    (end.position, end.next_fragment) = (get(buffer, SocketField::BufferData), 0);
    for _ in 0..STEPS {
        if csi_step(buffer) == 0 {
            return None;
        }
    }
    abandon(end)
}

#[inline(always)]
fn abandon(end: &mut CsiEnd) -> Option<()> {
    end.filter.stop();
    lose_connection(end.connection);
    None
}

/// Returns 0 when the buffer is used up. The verifier checks a global function once, and not for each call.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn csi_step(buffer: u64) -> u32 {
    step(buffer).is_some().into()
}

#[inline(always)]
fn step(buffer: u64) -> Option<()> {
    let end = end_of(buffer).filter(|end| !end.filter.is_stopped())?;
    if end.filter.needs_check() {
        return check(end);
    }
    if end.available == 0 {
        return next_fragment(buffer, end);
    }
    let position = end.position;
    // SAFETY: the helper checks the source, and writes no more than the slice's length.
    let peek = |into: &mut [u8]| unsafe {
        generated::bpf_probe_read_kernel(into.as_mut_ptr().cast(), into.len() as u32, position as *const _);
    };
    let step = end.filter.step(end.available, peek);
    (end.position, end.available) = (position + u64::from(step.consumed), end.available - step.consumed);
    match step.output() {
        Some((piece, length)) if !send(end.connection, piece, position, length) => abandon(end),
        _ => Some(()),
    }
}

/// Returns `None` unless the connection is for the Node service.
#[inline(always)]
fn check(end: &mut CsiEnd) -> Option<()> {
    let (piece, bytes) = end.filter.check();
    if !send(end.connection, piece, bytes.as_ptr() as u64, bytes.len() as u32) {
        return abandon(end);
    }
    if piece.content == content::FOREIGN {
        let _ = (CSI_ENDS.remove(end.driver_socket), CSI_ENDS.remove(end.caller_socket));
        return None;
    }
    // SAFETY: the map is preallocated. The driver has not yet read this request, so it has sent no reply.
    unsafe { (*CSI_ENDS.get_ptr_mut(end.driver_socket)?).filter.admit() };
    let leader = word(task::current(), ProbeField::TaskLeader);
    let started = word(leader, ProbeField::TaskStarted);
    // SAFETY: the map is preallocated, and a value is one word.
    if unsafe { DRIVERS.get(leader) } != Some(&started) {
        let _ = DRIVERS.insert(leader, started, 0);
        follow(task::current_pid());
    }
    Some(())
}

/// Moves on to the buffer's next page fragment. Returns `None` at the end of the buffer.
#[inline(always)]
fn next_fragment(buffer: u64, end: &mut CsiEnd) -> Option<()> {
    let shared =
        get::<u64>(buffer, SocketField::BufferHead) + u64::from(get::<u32>(buffer, SocketField::BufferEnd));
    if end.next_fragment >= u32::from(get::<u8>(shared, SocketField::FragmentCount)) {
        return None;
    }
    let settings = CSI_SETTINGS.get(0)?;
    if settings.page_scale == 0 {
        return abandon(end);
    }
    let fragment = shared
        + offset(SocketField::Fragments)
        + u64::from(end.next_fragment) * offset(SocketField::FragmentSize);
    let page = get::<u64>(fragment, SocketField::FragmentPage).wrapping_mul(settings.page_scale);
    end.position =
        page.wrapping_add(settings.page_base) + u64::from(get::<u32>(fragment, SocketField::FragmentOffset));
    end.available = get(fragment, SocketField::FragmentLength);
    end.next_fragment += 1;
    Some(())
}

#[inline(always)]
fn send(connection: u64, piece: Piece, address: u64, length: u32) -> bool {
    let time = now();
    let Some((writer, record)) = Writer::start::<CsiBytes>(Kind::CsiBytes, task::current_pid(), time) else {
        return false;
    };
    (record.connection, record.piece) = (connection, piece);
    // A connection's ID holds the time of its dial. The agent must hear at once when a slow call moves on.
    let is_slow = (time << 16).wrapping_sub(connection) >> 16 >= SLOW_NS;
    writer.kernel_bytes(address, length) && if is_slow { writer.send() } else { writer.send_quietly() }
}
