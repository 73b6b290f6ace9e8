//! Records the entry, exit and teardown of mount-family calls, by tracepoint or by fentry and fexit.

use crate::{
    kernel::{context_word, int, now, offset, program, syscall_entry, word},
    maps::{lose, settings},
    paths::{self, CURRENT_DIRECTORY, NO_BASE},
    task,
    writer::Writer,
};
use aya_ebpf::{helpers::generated, macros::map, maps::HashMap};
use mountwatch_ebpf::{
    layout::ProbeField,
    records::{Call, Enter, Exit, Kind, Tag, TeardownEnd},
    tables::{CallInFlight, Loss, MAX_CALLS},
};

const EPERM: i64 = 1;
const EACCES: i64 = 13;
const MS_BIND: u64 = 0x1000;
const MS_MOVE: u64 = 0x2000;
const FSCONFIG_SET_STRING: u32 = 1;
const FSCONFIG_SET_PATH: u32 = 3;
const FSCONFIG_SET_FD: u32 = 5;
/// One unmount queues a teardown for each copy that it propagates to.
const TEARDOWN_WORKS: usize = 256;

#[map]
pub static CALLS: HashMap<u32, CallInFlight> = HashMap::with_max_entries(MAX_CALLS, 0);

macro_rules! calls {
    ($($call:ident($count:literal): $tracepoint:ident $fentry:ident $fexit:ident,)*) => {$(
        syscall_entry!($tracepoint, $fentry, $count, |args| enter(Call::$call, args));
        // An fexit program is tied to one function when it is loaded, so each call needs its own.
        program!("fexit", $fexit, |context| exit(Some(Call::$call), context_word(context, 1) as i64));
    )*};
}

calls! {
    Mount(5): tp_mount fentry_mount fexit_mount,
    Umount2(2): tp_umount fentry_umount fexit_umount,
    Fsopen(2): tp_fsopen fentry_fsopen fexit_fsopen,
    Fsconfig(5): tp_fsconfig fentry_fsconfig fexit_fsconfig,
    Fsmount(3): tp_fsmount fentry_fsmount fexit_fsmount,
    Fspick(3): tp_fspick fentry_fspick fexit_fspick,
    MoveMount(5): tp_move_mount fentry_move_mount fexit_move_mount,
    OpenTree(3): tp_open_tree fentry_open_tree fexit_open_tree,
    OpenTreeAttr(5): tp_open_tree_attr fentry_open_tree_attr fexit_open_tree_attr,
    MountSetattr(5): tp_mount_setattr fentry_mount_setattr fexit_mount_setattr,
    PivotRoot(2): tp_pivot_root fentry_pivot_root fexit_pivot_root,
}

program!("tracepoint", tp_exit, |context| exit(None, context_word(context, 2) as i64));
program!("fexit", fexit_teardown, |_context| teardown_end());

#[inline(always)]
fn enter(call: Call, args: [u64; 5]) -> Option<()> {
    let tid = task::current_tid();
    if tid == 0 {
        return None;
    }
    // The kernel skips fexit for calls that are in flight while another tracer attaches to the same function.
    //
    // SAFETY: only this thread writes its own entry.
    if unsafe { CALLS.get(tid) }.is_some_and(|earlier| earlier.work == 0) {
        lose(Loss::Operations);
    }
    let started_ns = now();
    let (writer, record) = Writer::start::<Enter>(Kind::Enter, tid, started_ns)?;
    record.head.call = call as u8;
    record.args = args;
    record.attributes = [0; 3];
    record.bases = [NO_BASE; 2];
    record.context = 0;
    writer.caller(&mut record.caller);
    let strings = arguments(call, args, writer, record);
    let unreadable = u32::from(writer.unreadable());
    let (call, sleeps) = (call as u32, word(task::current(), ProbeField::TaskSleeps));
    let entry = CallInFlight { started_ns, strings, work: 0, work_function: 0, sleeps, call, unreadable };
    if CALLS.insert(tid, entry, 0).is_err() || !writer.send() {
        let _ = CALLS.remove(tid);
        lose(Loss::Operations);
    }
    Some(())
}

/// Records what the arguments point to, and returns the addresses of the strings by [`Tag`].
#[inline(always)]
fn arguments(call: Call, args: [u64; 5], writer: &mut Writer, record: &mut Enter) -> [u64; 4] {
    let cwd = |path| Some((CURRENT_DIRECTORY, path));
    let at = |index: usize| Some((args[index], args[index + 1]));
    let (source, target, name, data) = match call {
        // A bind or a move ignores the type and the data, so callers may pass anything.
        Call::Mount if args[3] & (MS_BIND | MS_MOVE) != 0 => (cwd(args[0]), cwd(args[1]), 0, 0),
        Call::Mount => (cwd(args[0]), cwd(args[1]), args[2], args[4]),
        Call::Umount2 => (None, cwd(args[0]), 0, 0),
        Call::Fsopen => (None, None, args[0], 0),
        Call::Fsconfig => match args[1] as u32 {
            FSCONFIG_SET_STRING => (None, None, args[2], args[3]),
            FSCONFIG_SET_PATH..FSCONFIG_SET_FD => (Some((args[4], args[3])), None, args[2], 0),
            FSCONFIG_SET_FD => (Some((args[4], 0)), None, args[2], 0),
            _ => (None, None, args[2], 0),
        },
        Call::Fsmount => (None, None, 0, 0),
        Call::Fspick | Call::MountSetattr => (None, at(0), 0, 0),
        Call::MoveMount => (at(0), at(2), 0, 0),
        Call::OpenTree | Call::OpenTreeAttr => (at(0), None, 0, 0),
        Call::PivotRoot => (cwd(args[0]), cwd(args[1]), 0, 0),
    };
    if matches!(call, Call::Fsconfig | Call::Fsmount) {
        record.context = task::file(task::current(), args[0] as u32);
    }
    if matches!(call, Call::MountSetattr | Call::OpenTreeAttr) {
        let into = (&raw mut record.attributes).cast();
        // SAFETY: the destination is 24 bytes long, and the helper checks the source.
        unsafe { generated::bpf_probe_read_user(into, 24, args[3] as *const _) };
    }
    if let Some((directory, path)) = target {
        paths::record(writer, Tag::Target, directory, path, &mut record.bases[1]);
    }
    if let Some((directory, path)) = source {
        paths::record(writer, Tag::Source, directory, path, &mut record.bases[0]);
    }
    writer.user_string(Tag::Name, name);
    writer.user_string(Tag::Data, data);
    [source.map_or(0, |source| source.1), target.map_or(0, |target| target.1), name, data]
}

/// `known` is set if the calling program serves only one syscall.
#[inline(always)]
fn exit(known: Option<Call>, result: i64) -> Option<()> {
    let tid = task::current_tid();
    // SAFETY: only this thread writes its own entry.
    let entry = unsafe { &mut *CALLS.get_ptr_mut(tid)? };
    let call = known.map_or(entry.call, |call| call as u32);
    let (writer, record) = Writer::start::<Exit>(Kind::Exit, tid, now())?;
    record.started_ns = entry.started_ns;
    record.result = result;
    record.sleeps = word(task::current(), ProbeField::TaskSleeps).wrapping_sub(entry.sleeps);
    (record.file, record.work, record.work_function, record.superblock, record.device) = (0, 0, 0, 0, 0);
    (record.capabilities, record.user_namespace_depths) = (0, [0; 2]);
    if matches!(-result, EPERM | EACCES) {
        (record.capabilities, record.user_namespace_depths) = task::credentials(task::current());
    }
    if entry.unreadable != 0 {
        // The kernel has faulted the pages in by now.
        writer.user_string(Tag::Source, entry.strings[0]);
        writer.user_string(Tag::Target, entry.strings[1]);
        writer.user_string(Tag::Name, entry.strings[2]);
        writer.user_string(Tag::Data, entry.strings[3]);
    }
    if call == Call::Umount2 as u32 {
        pending_teardown(writer, record);
    } else if call != Call::Mount as u32 && result >= 0 {
        record.file = task::file(task::current(), result as u32);
    }
    (entry.work, entry.work_function) = (record.work, record.work_function);
    let sent = writer.send();
    if !sent {
        lose(Loss::Operations);
    }
    if !sent || entry.work == 0 || settings()?.teardown_probe == 0 {
        let _ = CALLS.remove(tid);
    }
    Some(())
}

/// Finds the task work in which an unmount drops its last reference, after the syscall has returned.
#[inline(always)]
fn pending_teardown(writer: &mut Writer, record: &mut Exit) {
    let mut work = word(task::current(), ProbeField::TaskWorks);
    let mount = work.wrapping_sub(offset(ProbeField::MountWork));
    let superblock = word(mount, ProbeField::MountSuper);
    // Other work is embedded in other structures, where these pointers do not agree.
    if superblock == 0 || word(word(mount, ProbeField::MountRoot), ProbeField::DentrySuper) != superblock {
        return;
    }
    record.superblock = superblock;
    record.device = u64::from(int(superblock, ProbeField::SuperDevice));
    writer
        .kernel_string(Tag::MountedType, word(word(superblock, ProbeField::SuperType), ProbeField::TypeName));
    writer.kernel_string(Tag::MountedSubtype, word(superblock, ProbeField::SuperSubtype));
    let function = word(work, ProbeField::WorkFunction);
    for _ in 0..TEARDOWN_WORKS {
        let next = word(work, ProbeField::WorkNext);
        if next == 0 || word(next, ProbeField::WorkFunction) != function {
            break;
        }
        work = next;
    }
    (record.work, record.work_function) = (work, function);
}

#[inline(always)]
fn teardown_end() -> Option<()> {
    let tid = task::current_tid();
    // SAFETY: only this thread writes its own entry.
    let entry = unsafe { CALLS.get(tid)? };
    // `cleanup_mnt` ends by reusing the work to free the mount.
    if entry.work == 0 || word(entry.work, ProbeField::WorkFunction) == entry.work_function {
        return None;
    }
    let (writer, record) = Writer::start::<TeardownEnd>(Kind::TeardownEnd, tid, now())?;
    record.started_ns = entry.started_ns;
    // This record may be dropped safely, because the agent also polls the task work.
    let _ = writer.send();
    CALLS.remove(tid).ok()
}
