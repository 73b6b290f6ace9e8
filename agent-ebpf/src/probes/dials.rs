//! Reports tries to connect to what may be a CSI driver's socket, and marks the connections for the filter.

use crate::{
    kernel::{context_word, now, program, syscall_argument, word},
    maps::{follow, lose},
    sockets::{self, AF_UNIX, CSI_ENDS, CSI_SETTINGS, get},
    task,
    writer::Writer,
};
use aya_ebpf::{
    helpers::{bpf_get_current_uid_gid, bpf_probe_read_user, generated},
    macros::map,
    maps::Array,
};
use mountwatch_ebpf::{
    layout::{ProbeField, SocketField},
    records::{Dial, Kind, Tag},
    tables::{CsiEnd, Loss},
};

const MAX_PATH_BYTES: usize = 108;

/// This entry is all zeros. New entries are copies of it, because one is too large for the stack.
#[map]
static BLANK_END: Array<CsiEnd> = Array::with_max_entries(1, 0);

program!("tracepoint", tp_connected, |context| connected(context_word(context, 2) as i32));
program!("fexit", fexit_connected, |context| connected(context_word(context, 1) as i32));

#[inline(always)]
fn connected(result: i32) -> Option<()> {
    let registers = sockets::registers()?;
    let address = syscall_argument(registers, 1);
    // SAFETY: the helper checks the address.
    if unsafe { bpf_probe_read_user(address as *const u16) } != Ok(AF_UNIX) {
        return None;
    }
    let file = task::file(task::current(), word(registers, ProbeField::RegsFirstArgument) as u32);
    let caller = if result == 0 { sockets::of_file(file) } else { 0 };
    let driver: u64 = get(caller, SocketField::Peer);
    // These entries are left from closed sockets that had the same addresses.
    let _ = (CSI_ENDS.remove(caller), CSI_ENDS.remove(driver));
    let pid = task::current_pid();
    if bpf_get_current_uid_gid() as u32 != 0 || pid == 0 {
        return None;
    }
    let mut path = [0_u8; MAX_PATH_BYTES + 4];
    let length = core::hint::black_box(syscall_argument(registers, 2) as u32 as u64).wrapping_sub(2);
    // SAFETY: the buffer is longer than the read, and the helper checks the source.
    unsafe {
        let length = length.min(MAX_PATH_BYTES as u64) as u32;
        generated::bpf_probe_read_user(path.as_mut_ptr().cast(), length, (address + 2) as *const _)
    };
    if path[0] != b'/' || !(u64::from(pid) == CSI_SETTINGS.get(0)?.kubelet || looks_like_csi(&path)) {
        return None;
    }

    let (tid, time) = (task::current_tid(), now());
    let connection = if result == 0 { time << 16 | u64::from(tid as u16) } else { 0 };
    let (writer, record) = Writer::start::<Dial>(Kind::Dial, tid, time)?;
    (record.errno, record.connection) = (result.unsigned_abs(), connection);
    (record.caller_socket, record.driver_socket) = (caller, driver);
    record.inode = word(word(file, ProbeField::FileInode), ProbeField::InodeNumber);
    let listener = task::number(get(caller, SocketField::PeerPid));
    record.listener = listener;
    writer.caller(&mut record.caller);
    writer.kernel_string(Tag::Target, path.as_ptr() as u64);
    if !writer.send_quietly() {
        lose(Loss::CsiCalls);
    } else if result == 0 {
        // A driver that dies before it reads a call must be seen to die too.
        if listener != 0 {
            follow(listener);
        }
        // If an entry is missing, the agent counts the call as lost.
        mark(caller, connection, [caller, driver])?;
        mark(driver, connection, [caller, driver])?;
    }
    Some(())
}

/// Looks for `csi` in the path. The filter decides later whether the connection really is to a driver.
#[inline(always)]
fn looks_like_csi(path: &[u8; MAX_PATH_BYTES + 4]) -> bool {
    let (mut window, mut is_found) = (0_u32, 0_u64);
    for byte in core::hint::black_box(path) {
        window = (window << 8 | u32::from(*byte)) & 0xff_ffff;
        // A branch here would multiply the verifier's work.
        is_found |= u64::from(window ^ u32::from_be_bytes(*b"\0csi")).wrapping_sub(1) >> 63;
        is_found = core::hint::black_box(is_found);
    }
    is_found != 0
}

#[inline(always)]
fn mark(sender: u64, connection: u64, [caller, driver]: [u64; 2]) -> Option<()> {
    CSI_ENDS.insert(sender, BLANK_END.get(0)?, 0).ok()?;
    // SAFETY: the map is preallocated, and the socket has carried nothing yet, so no other probe uses the entry.
    let end = unsafe { &mut *CSI_ENDS.get_ptr_mut(sender)? };
    (end.connection, end.caller_socket, end.driver_socket) = (connection, caller, driver);
    end.address = get(driver, SocketField::Address);
    end.filter.start(sender == driver);
    Some(())
}
