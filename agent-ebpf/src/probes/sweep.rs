//! Defines the iterators over the node's threads, open files, listening sockets and file mappings.

use crate::{
    kernel::{self, as_number, context_word, int, offset, program, read, word},
    maps::settings,
    sockets, task,
};
use aya_ebpf::{helpers::generated, macros::map, maps::PerCpuArray};
use core::ffi::c_void;
use mountwatch_ebpf::{
    layout::{MISSING, ProbeField, SocketField},
    records::{Descriptor, Listener, MAX_FRAMES, Mapping, Thread},
};

const INTERRUPTIBLE: u32 = 1;
const UNINTERRUPTIBLE: u32 = 2;
const FILE_TYPE: u16 = 0o170_000;
const SOCKET: u16 = 0o140_000;
const LISTENING: u8 = 10;

#[repr(C)]
struct Output {
    thread: Thread,
    frames: [u64; MAX_FRAMES],
}

/// The record is too large for the BPF stack. The agent runs only one thread iterator at a time.
#[map]
static THREAD: PerCpuArray<Output> = PerCpuArray::with_max_entries(1, 0);

program!("iter/task", sleeping_threads, |context| thread(context, false));
program!("iter/task", all_threads, |context| thread(context, true));
program!("iter/task_file", descriptors, |context| descriptor(context));
program!("iter/task_file", listeners, |context| listener(context));
program!("iter/task_vma", mappings, |context| mapping(context));

#[inline(always)]
fn thread(context: *mut c_void, everyone: bool) -> Option<()> {
    let typed_task = context_word(context, 1);
    if typed_task == 0 {
        return None;
    }
    // SAFETY: the value belongs to this CPU, and no other program uses it at the same time.
    let output = unsafe { &mut *THREAD.get_ptr_mut(0)? };
    let record = &mut output.thread;
    let task = as_number(typed_task, &mut record.task);
    record.state = int(task, ProbeField::TaskState);
    if !everyone && record.state & (INTERRUPTIBLE | UNINTERRUPTIBLE) == 0 {
        return None;
    }
    let settings = settings()?;
    record.stack = word(task, ProbeField::TaskStack);
    let registers = record.stack + u64::from(settings.registers);
    record.syscall =
        if settings.registers == 0 { -1 } else { int(registers, ProbeField::RegsSyscall) as i32 };
    let number = record.syscall as usize;
    let idle = record.state & INTERRUPTIBLE != 0
        && settings.idle_syscalls.get(number / 64).is_some_and(|bits| bits >> (number % 64) & 1 != 0);
    if (idle && !everyone) || int(task, ProbeField::TaskFlags) & task::KERNEL_THREAD != 0 {
        return None;
    }
    record.state |= int(task, ProbeField::TaskExitState);
    record.first_argument = word(registers, ProbeField::RegsFirstArgument);
    describe(task, record);
    // SAFETY: the size is the buffer's, and the task is the iterator's.
    let bytes = unsafe {
        let size = size_of_val(&output.frames) as u32;
        generated::bpf_get_task_stack(typed_task as *mut _, output.frames.as_mut_ptr().cast(), size, 0)
    };
    let bytes = core::hint::black_box(bytes.max(0) as usize).min(size_of_val(&output.frames));
    output.thread.frames = (bytes / 8) as u32;
    write(context, output, size_of::<Thread>() + bytes);
    Some(())
}

#[inline(always)]
fn describe(task: u64, record: &mut Thread) {
    let leader = word(task, ProbeField::TaskLeader);
    record.tid = task::tid(task);
    record.pid = task::tid(leader);
    record.parent = task::pid(word(task, ProbeField::TaskParent));
    record.comm = kernel::comm(leader);
    record.started_ns = word(leader, ProbeField::TaskStarted);
    record.stack_pointer = word(task, ProbeField::TaskStackPointer);
    record.sleeps = word(task, ProbeField::TaskSleeps);
    record.cgroup = task::cgroup(task);
    record.mount_ns = task::mount_namespace(task);
    record.net_ns = task::net_namespace(task);
    record.asleep_ns = asleep_ns(task);
}

#[inline(always)]
fn asleep_ns(task: u64) -> u64 {
    let last_ran = word(task, ProbeField::TaskLastRan);
    // The kernel clears this time when the task migrates to another CPU.
    if last_ran == 0 || offset(ProbeField::TaskFairQueue) == u64::from(MISSING) {
        return 0;
    }
    let run_queue = |task| word(word(task, ProbeField::TaskFairQueue), ProbeField::FairQueueRunQueue);
    let (theirs, ours) = (run_queue(task), run_queue(task::current()));
    // `last_ran` is on the task clock of the task's run queue. That clock drifts from all others, and stops
    // while its CPU is idle.
    let stood_still =
        word(ours, ProbeField::RunQueueClock).saturating_sub(word(theirs, ProbeField::RunQueueClock));
    if theirs == 0 {
        0
    } else {
        word(theirs, ProbeField::RunQueueTaskClock).saturating_sub(last_ran) + stood_still
    }
}

#[inline(always)]
fn descriptor(context: *mut c_void) -> Option<()> {
    let (typed_task, typed_file) = (context_word(context, 1), context_word(context, 3));
    if typed_task == 0 || typed_file == 0 {
        return None;
    }
    let mut slot = 0;
    let file = as_number(typed_file, &mut slot);
    // SAFETY: the verifier checks every access to the context.
    let fd = unsafe { context.cast::<u32>().add(4).read_volatile() };
    let pid = task::pid(as_number(typed_task, &mut slot));
    let (inode, path) = (word(file, ProbeField::FileInode), file + offset(ProbeField::FilePath));
    let dentry = word(path, ProbeField::PathDentry);
    let mode = u32::from(read::<u16>(inode + offset(ProbeField::InodeMode)));
    let is_root = dentry
        == word(
            word(path, ProbeField::PathMount).wrapping_sub(offset(ProbeField::MountPublic)),
            ProbeField::MountRoot,
        );
    let record = Descriptor {
        file,
        private: word(file, ProbeField::FilePrivate),
        mount: word(path, ProbeField::PathMount),
        pid,
        fd,
        mode,
        device: int(inode, ProbeField::InodeDevice),
        is_unlinked: u64::from(word(dentry, ProbeField::DentryParent) == dentry && !is_root),
    };
    write(context, &record, size_of::<Descriptor>());
    Some(())
}

#[inline(always)]
fn listener(context: *mut c_void) -> Option<()> {
    let (typed_task, typed_file) = (context_word(context, 1), context_word(context, 3));
    if typed_task == 0 || typed_file == 0 {
        return None;
    }
    let mut slot = 0;
    let file = as_number(typed_file, &mut slot);
    if read::<u16>(word(file, ProbeField::FileInode) + offset(ProbeField::InodeMode)) & FILE_TYPE != SOCKET {
        return None;
    }
    let socket = sockets::of_file(file);
    if sockets::get::<u8>(socket, SocketField::State) == LISTENING {
        let family = sockets::get::<u16>(socket, SocketField::Family).into();
        let task = as_number(typed_task, &mut slot);
        write(
            context,
            &Listener { socket, pid: task::pid(task), family, cgroup: task::cgroup(task) },
            size_of::<Listener>(),
        );
    }
    Some(())
}

#[inline(always)]
fn mapping(context: *mut c_void) -> Option<()> {
    let (typed_task, typed_area) = (context_word(context, 1), context_word(context, 2));
    if typed_task == 0 || typed_area == 0 {
        return None;
    }
    let mut slot = 0;
    let file =
        Some(word(as_number(typed_area, &mut slot), ProbeField::AreaFile)).filter(|file| *file != 0)?;
    let pid = task::pid(as_number(typed_task, &mut slot)).into();
    write(
        context,
        &Mapping { mount: word(file + offset(ProbeField::FilePath), ProbeField::PathMount), pid },
        size_of::<Mapping>(),
    );
    Some(())
}

#[inline(always)]
fn write<T>(context: *mut c_void, record: &T, bytes: usize) {
    // SAFETY: the context starts with a `bpf_iter_meta`, which starts with the output file; the verifier
    // checks both, and that `bytes` stays inside the record.
    unsafe {
        let file = (context_word(context, 0) as *const u64).read_volatile();
        generated::bpf_seq_write(file as *mut _, core::ptr::from_ref(record).cast(), bytes as u32);
    }
}
