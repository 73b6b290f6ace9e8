//! Builds a record of variable length in per-CPU memory and sends it through the ring.

use crate::{
    kernel::{self, word},
    maps::{self, Wake},
    task,
};
use aya_ebpf::{
    helpers::{bpf_get_current_pid_tgid, bpf_get_current_uid_gid, generated},
    macros::map,
    maps::PerCpuArray,
};
use mountwatch_ebpf::{
    csi::MAX_PIECE_BYTES,
    layout::ProbeField,
    records::{Caller, Head, Kind, MAX_ARGUMENT_BYTES, Tag},
};

pub const PATH_MAX: u32 = 4096;
pub const NAME_MAX: u32 = 256;
/// A string may start anywhere below this, and there is room for the longest one after it.
const LAST_START: usize = 0x3fff;
const CAPACITY: usize = LAST_START + 1 + PATH_MAX as usize + 64;
const CGROUP_DEPTH: usize = 12;

#[repr(C)]
pub struct Writer {
    /// Another task can preempt a probe and use the same buffer. The owner reveals that, and the record is
    /// dropped.
    owner: u64,
    /// The length is kept in memory, where the verifier forgets its value and so checks each loop step only
    /// once.
    length: u64,
    bytes: [u8; CAPACITY],
}

#[map]
static SCRATCH: PerCpuArray<Writer> = PerCpuArray::with_max_entries(1, 0);

impl Writer {
    /// Starts a record of type `T`, which must begin with a [`Head`]. The caller sets all other fields.
    #[inline(always)]
    pub fn start<T>(kind: Kind, tid: u32, time_ns: u64) -> Option<(&'static mut Self, &'static mut T)> {
        let writer = SCRATCH.get_ptr_mut(0)?;
        // SAFETY: the value is this CPU's, aligned to eight, and larger than any record. The record's
        // fields and the strings after them are disjoint, and the head is written through raw pointers.
        unsafe {
            (&raw mut (*writer).owner).write_volatile(bpf_get_current_pid_tgid());
            (*writer).set_length(size_of::<T>());
            let head = Head { kind: kind as u8, call: 0, unreadable: 0, truncated: 0, tid, time_ns };
            (*writer).head().write_volatile(head);
            Some((&mut *writer, &mut *(&raw mut (*writer).bytes).cast()))
        }
    }

    #[inline(always)]
    fn head(&mut self) -> *mut Head {
        self.bytes.as_mut_ptr().cast()
    }

    #[inline(always)]
    pub fn length(&self) -> usize {
        // SAFETY: the pointer is to a field of `self`.
        unsafe { (&raw const self.length).read_volatile() as usize }
    }

    #[inline(always)]
    fn set_length(&mut self, length: usize) {
        // SAFETY: the pointer is to a field of `self`.
        unsafe { (&raw mut self.length).write_volatile(length as u64) }
    }

    /// Returns the bits of [`Head::unreadable`] that are set so far.
    #[inline(always)]
    pub fn unreadable(&mut self) -> u8 {
        // SAFETY: `start` wrote the head.
        unsafe { (&raw const (*self.head()).unreadable).read_volatile() }
    }

    /// Points to the record's bytes from `position` on. At least 64 bytes can be read there.
    #[inline(always)]
    pub fn at(&self, position: usize) -> *const u8 {
        self.bytes.as_ptr().wrapping_add(position & LAST_START)
    }

    /// Returns the place for the next string, if there is room for one.
    #[inline(always)]
    fn room(&mut self) -> Option<*mut u8> {
        let length = self.length();
        if length > LAST_START {
            // SAFETY: `start` wrote the head.
            unsafe { (&raw mut (*self.head()).truncated).write_volatile(1) };
            return None;
        }
        Some(self.bytes.as_mut_ptr().wrapping_add(length))
    }

    /// Appends a string from kernel memory, if the address is good.
    #[inline(always)]
    pub fn kernel_string(&mut self, tag: Tag, address: u64) {
        let Some(start) = self.room() else { return };
        // SAFETY: `room` leaves more than `NAME_MAX` bytes, and the helper checks the source.
        let read = unsafe {
            start.write(tag as u8);
            generated::bpf_probe_read_kernel_str(start.add(1).cast(), NAME_MAX, address as *const _)
        };
        // A branch on the result would double the verifier's work at each step of a path walk.
        let failed = read >> 63;
        self.set_length(self.length() + ((read + 1) & !failed) as usize);
    }

    /// Appends a string from the caller's memory, or notes that it is unreadable. Returns true if it was
    /// read.
    #[inline(always)]
    pub fn user_string(&mut self, tag: Tag, address: u64) -> bool {
        if address == 0 {
            return false;
        }
        let Some(start) = self.room() else { return false };
        // SAFETY: `room` leaves more than `PATH_MAX` bytes, and the helper checks the source.
        let read = unsafe {
            start.write(tag as u8);
            generated::bpf_probe_read_user_str(start.add(1).cast(), PATH_MAX, address as *const _)
        };
        if read > 0 {
            self.set_length(self.length() + 1 + read as usize);
        } else {
            let bits = self.unreadable() | 1 << tag as u8;
            // SAFETY: `start` wrote the head.
            unsafe { (&raw mut (*self.head()).unreadable).write_volatile(bits) };
        }
        read > 0
    }

    /// Appends raw bytes from the caller's memory, and returns how many.
    #[inline(always)]
    pub fn user_bytes(&mut self, address: u64, wanted: u64) -> u64 {
        let Some(start) = self.room() else { return 0 };
        let count = core::hint::black_box(wanted).min(MAX_ARGUMENT_BYTES as u64);
        // SAFETY: `room` leaves more than `MAX_ARGUMENT_BYTES`, and the helper checks the source.
        if unsafe { generated::bpf_probe_read_user(start.cast(), count as u32, address as *const _) } < 0 {
            return 0;
        }
        self.set_length(self.length() + count as usize);
        count
    }

    /// Appends raw bytes from kernel memory. Returns false if they could not be read.
    #[inline(always)]
    pub fn kernel_bytes(&mut self, address: u64, count: u32) -> bool {
        let Some(start) = self.room() else { return false };
        let count = core::hint::black_box(u64::from(count)).min(MAX_PIECE_BYTES.into());
        self.set_length(self.length() + count as usize);
        // SAFETY: `room` leaves more than `MAX_PIECE_BYTES`, and the helper checks the source.
        unsafe { generated::bpf_probe_read_kernel(start.cast(), count as u32, address as *const _) >= 0 }
    }

    /// Describes the current process, and appends its cgroup.
    #[inline(always)]
    pub fn caller(&mut self, caller: &mut Caller) {
        let current = task::current();
        caller.pid = task::current_pid();
        caller.parent = task::pid(word(current, ProbeField::TaskParent));
        caller.uid = bpf_get_current_uid_gid() as u32;
        caller.mount_ns = task::mount_namespace(current);
        caller.comm = kernel::comm(word(current, ProbeField::TaskLeader));
        let mut node = word(task::cgroup(current), ProbeField::CgroupNode);
        for _ in 0..CGROUP_DEPTH {
            let parent = word(node, ProbeField::NodeParent);
            if parent == 0 {
                break;
            }
            self.kernel_string(Tag::CgroupComponent, word(node, ProbeField::NodeName));
            node = parent;
        }
    }

    /// Sends the record. Returns false if the record was dropped, and the caller must then count the loss.
    #[inline(always)]
    #[must_use]
    pub fn send(&mut self) -> bool {
        self.output(Wake::Now)
    }

    /// Works like `send`, and leaves the agent asleep.
    #[inline(always)]
    #[must_use]
    pub fn send_quietly(&mut self) -> bool {
        self.output(Wake::Later)
    }

    #[inline(always)]
    fn output(&mut self, wake: Wake) -> bool {
        // SAFETY: the pointer is to a field of `self`.
        let owner = unsafe { (&raw const self.owner).read_volatile() };
        // An unfinished probe that shared the buffer with this one must drop its record too.
        self.owner = 0;
        let length = self.length();
        owner == bpf_get_current_pid_tgid()
            && self.bytes.get(..length).is_some_and(|record| maps::output(record, wake))
    }
}
