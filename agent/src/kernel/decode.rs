//! Turns ring buffer records into observations. Secrets are removed here, before any model type holds them.

use super::{csi::Conversations, flags};
use crate::model::{bounded::Cache, *};
use bytemuck::Pod;
use mountwatch_ebpf::records::{
    self, Base, Call, CsiBytes, Dial, Enter, Exec, Exit, Head, Kind, Ownership, Tag, TeardownEnd, base,
};

const CAP_SYS_ADMIN: u64 = 1 << 21;
const FSCONFIG_SET_FLAG: u32 = 0;
const FSCONFIG_SET_FD: u32 = 5;

pub struct Decoder {
    /// These entry records have strings that could not be read yet. The key is the thread ID.
    incomplete: Cache<u32, Vec<u8>>,
    /// This is the offset of the function pointer in a task work.
    work_function: u64,
    pub(super) conversations: Conversations,
}

/// These strings follow a record.
#[derive(Clone, Copy)]
struct Strings<'a>(&'a [u8]);

impl<'a> Strings<'a> {
    fn all(self, tag: Tag) -> impl Iterator<Item = &'a [u8]> {
        let mut rest = self.0;
        let next = move || {
            let (found, after) = rest.split_first()?;
            let string = std::ffi::CStr::from_bytes_until_nul(after).ok()?.to_bytes();
            rest = &after[string.len() + 1..];
            Some((*found, string))
        };
        std::iter::from_fn(next).filter(move |(found, _)| *found == tag as u8).map(|(_, string)| string)
    }

    fn get(self, tag: Tag) -> Option<&'a [u8]> {
        self.all(tag).next()
    }

    /// Joins components that were recorded leaf first, and adds `rest`.
    fn path(self, tag: Tag, rest: &'a [u8]) -> Text {
        let components: Vec<_> = self.all(tag).collect();
        Text::path(components.into_iter().rev().chain([rest]))
    }

    /// Gives the absolute path of an argument, or `None` if there is no path or the probe could not read it.
    fn resolve(self, head: &Head, tag: Tag, relative_to: &Base) -> Option<Text> {
        let components = if tag == Tag::Source { Tag::SourceBase } else { Tag::TargetBase };
        // A null pointer stands for the descriptor itself.
        let given = self
            .get(tag)
            .or((head.unreadable & 1 << tag as u8 == 0 && relative_to.file != 0).then_some(b""))?;
        match relative_to.state {
            _ if head.truncated != 0 && relative_to.state != base::UNUSED => None,
            base::PROC_LINK => {
                Some(self.path(components, given.splitn(6, |byte| *byte == b'/').nth(5).unwrap_or_default()))
            }
            base::NAMELESS if relative_to.file != 0 => None,
            _ if given.starts_with(b"/") => Some(Text::path([given])),
            base::RELATIVE => Some(self.path(components, given)),
            _ => None,
        }
    }
}

fn split<T: Pod>(bytes: &[u8]) -> Option<(T, Strings<'_>)> {
    let (fixed, strings) = bytes.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(fixed), Strings(strings)))
}

impl Decoder {
    pub fn new(work_function: u64) -> Self {
        Self { incomplete: Cache::new(256), work_function, conversations: Conversations::default() }
    }

    /// Returns `None` if the record is malformed.
    pub fn decode(&mut self, bytes: &[u8], emit: &mut impl FnMut(Observation)) -> Option<()> {
        let (head, _) = split::<Head>(bytes)?;
        let (tid, time) = (head.tid, Moment(head.time_ns));
        match Kind::from_byte(head.kind)? {
            Kind::Enter => {
                if head.unreadable != 0 {
                    self.incomplete.insert(tid, bytes.to_vec());
                }
                emit(call_started(bytes)?);
            }
            Kind::Exit => {
                let (exit, strings) = split::<Exit>(bytes)?;
                let entry = self.incomplete.remove(&tid);
                if let Some(entry) = entry.filter(|entry| {
                    split::<Head>(entry).is_some_and(|(head, _)| head.time_ns == exit.started_ns)
                }) {
                    emit(call_started(&[&entry, strings.0].concat())?);
                }
                emit(Observation::CallReturned(self.call_returned(&exit, strings)));
            }
            Kind::TeardownEnd => {
                let (end, _) = split::<TeardownEnd>(bytes)?;
                emit(Observation::TeardownEnded { tid, started: Moment(end.started_ns), time });
            }
            Kind::FuseReply => {
                let (record, _) = split::<records::FuseReply>(bytes)?;
                let reply = fuse::Reply {
                    connection: Device(record.device),
                    opcode: fuse::Opcode(record.opcode),
                    sent: Moment(record.sent_ns),
                    ended: time,
                    errno: (record.errno != 0).then_some(Errno(record.errno as i32)),
                };
                emit(Observation::FuseReplied { pid: record.pid, tid, reply });
            }
            Kind::Exec => {
                let (exec, Strings(tail)) = split::<Exec>(bytes)?;
                let (strings, args) =
                    tail.split_at_checked(tail.len().checked_sub(exec.argument_bytes as usize)?)?;
                let process = caller(&exec.caller, Strings(strings));
                if process.comm == *"kubelet" && process.pod_uid().is_none() {
                    emit(Observation::KubeletStarted { pid: process.pid });
                } else if exec.driver != 0 {
                    let helper = Box::new(Helper::of_driver(process, time, args));
                    let (driver, branch) = (exec.driver as u32, Moment(exec.branch_ns));
                    emit(Observation::DriverChildStarted { helper, driver, branch });
                } else if let Some(helper) = Helper::new(process, time, args) {
                    emit(Observation::HelperStarted(Box::new(helper)));
                }
            }
            Kind::Dial => {
                let (dial, strings) = split::<Dial>(bytes)?;
                let (caller, socket) =
                    (caller(&dial.caller, strings), Text::path([strings.get(Tag::Target)?]));
                // A driver's sidecars dial its socket too. Kubelet is in no pod.
                if caller.pod_uid().is_some() {
                    return Some(());
                }
                if dial.errno != 0 {
                    emit(Observation::DialFailed { caller, socket, time, errno: Errno(dial.errno as i32) });
                } else if self.conversations.begin(dial.connection, (&dial).into()) {
                    let step = csi::Step::Dialled { caller, socket, listener: dial.listener };
                    emit(Observation::Csi { connection: dial.connection, time, step });
                }
            }
            Kind::CsiBytes => {
                let (CsiBytes { connection, piece, .. }, Strings(bytes)) = split(bytes)?;
                let emit = |step| emit(Observation::Csi { connection, time, step });
                self.conversations.add(connection, tid, &piece, bytes, emit);
            }
            Kind::ProcessExit => {
                let (exit, strings) = split::<records::ProcessExit>(bytes)?;
                let ending = Ending::new(exit.status, exit.oom_killed != 0);
                emit(Observation::ProcessEnded(Death {
                    process: caller(&exit.caller, strings),
                    time,
                    ending,
                }));
            }
            Kind::Ownership => {
                let (sample, strings) = split::<Ownership>(bytes)?;
                // The file's own name is dropped here.
                let path = strings.resolve(&head, Tag::Target, &sample.base);
                let path =
                    path.and_then(|path| kubelet::VolumePath::parse(&path)).map(|volume| volume.mount_point);
                emit(Observation::OwnershipChanged {
                    caller: caller(&sample.caller, strings),
                    time,
                    path,
                    calls: sample.calls,
                });
            }
        }
        Some(())
    }

    fn call_returned(&self, exit: &Exit, strings: Strings) -> Return {
        Return {
            tid: exit.head.tid,
            started: Moment(exit.started_ns),
            time: Moment(exit.head.time_ns),
            errno: (exit.result < 0).then(|| Errno((exit.result as i32).wrapping_neg())),
            credentials: matches!((exit.result as i32).wrapping_neg(), libc::EPERM | libc::EACCES).then(
                || Credentials {
                    may_administer: exit.capabilities & CAP_SYS_ADMIN != 0,
                    user_namespace_depth: exit.user_namespace_depths[0],
                    mount_namespace_depth: exit.user_namespace_depths[1],
                },
            ),
            has_slept: exit.sleeps != 0,
            file: Some(exit.file).filter(|file| *file != 0),
            teardown: (exit.work != 0).then(|| Teardown {
                device: Device(exit.device as u32),
                fstype: strings
                    .get(Tag::MountedType)
                    .map(|name| with_subtype(name, strings.get(Tag::MountedSubtype))),
                ticket: TeardownTicket {
                    work: exit.work.wrapping_add(self.work_function),
                    function: exit.work_function,
                },
            }),
        }
    }
}

/// Joins a type and its subtype as mountinfo does, such as `fuse.sshfs`.
pub fn with_subtype(name: &[u8], subtype: Option<&[u8]>) -> Text {
    subtype
        .filter(|subtype| !subtype.is_empty())
        .map_or(name.into(), |subtype| [name, b".", subtype].concat().into())
}

fn caller(raw: &records::Caller, strings: Strings) -> Caller {
    Caller {
        pid: raw.pid,
        parent: raw.parent,
        uid: raw.uid,
        comm: Text::until_nul(&raw.comm),
        cgroup: strings.path(Tag::CgroupComponent, b""),
        mount_ns: raw.mount_ns,
    }
}

fn call_started(bytes: &[u8]) -> Option<Observation> {
    let (entry, strings) = split::<Enter>(bytes)?;
    let call = Call::from_byte(entry.head.call)?;
    let mut operation = Operation::new(
        syscall(call),
        entry.head.tid,
        caller(&entry.caller, strings),
        Moment(entry.head.time_ns),
    );
    let [source_base, target_base] = &entry.bases;
    operation.flags = flags::of_call(call, entry.args, entry.attributes);
    operation.target = strings.resolve(&entry.head, Tag::Target, target_base);
    let source_path = || strings.resolve(&entry.head, Tag::Source, source_base);
    let (name, data) = (strings.get(Tag::Name), strings.get(Tag::Data));
    let fstype = || name.filter(|name| !name.is_empty()).map(redact::source);
    // A descriptor continues a sequence of calls only if the call acts on the descriptor itself.
    let itself = |tag, base: &Base| {
        Some(base.file).filter(|file| *file != 0 && strings.get(tag).is_none_or(<[u8]>::is_empty))
    };
    let mut continues = None;
    match call {
        Call::Mount if operation.has_flag("MS_BIND") || operation.has_flag("MS_MOVE") => {
            // A remount ignores its source.
            operation.source = source_path().filter(|_| operation.attaches());
        }
        Call::Mount => {
            let given = strings.get(Tag::Source).filter(|source| !source.is_empty());
            // Only a device is a path. `tmpfs` is a label, and `host:/export` is on a server.
            let is_path = source_base.state == base::PROC_LINK
                || given.is_some_and(|s| s.starts_with(b"./") || s.starts_with(b"../"));
            operation.source = if is_path { source_path() } else { given.map(redact::source) };
            operation.fstype = fstype();
            operation.options = data.map(redact::options).unwrap_or_default();
        }
        Call::Fsopen => operation.fstype = fstype(),
        Call::Fsconfig | Call::Fsmount => {
            continues = Some(entry.context).filter(|file| *file != 0);
            let command = entry.args[1] as u32;
            let path = source_path();
            let value =
                data.or(path.as_ref().map(Text::as_bytes)).or((command != FSCONFIG_SET_FLAG).then_some(b"?"));
            match name.filter(|_| call == Call::Fsconfig && command <= FSCONFIG_SET_FD) {
                Some(b"source") => {
                    operation.source = value.map(redact::source);
                    operation.options = vec![redact::option(b"source", value)];
                }
                Some(key) => operation.options = vec![redact::option(key, value)],
                None => {}
            }
        }
        Call::MoveMount | Call::OpenTree | Call::OpenTreeAttr | Call::PivotRoot => {
            operation.source = source_path();
            continues = itself(Tag::Source, source_base);
        }
        Call::MountSetattr => continues = itself(Tag::Target, target_base),
        Call::Umount2 | Call::Fspick => {}
    }
    Some(Observation::CallStarted { operation: Box::new(operation), continues })
}

fn syscall(call: Call) -> Syscall {
    match call {
        Call::Mount => Syscall::Mount,
        Call::Umount2 => Syscall::Umount2,
        Call::Fsopen => Syscall::Fsopen,
        Call::Fsconfig => Syscall::Fsconfig,
        Call::Fsmount => Syscall::Fsmount,
        Call::Fspick => Syscall::Fspick,
        Call::MoveMount => Syscall::MoveMount,
        Call::OpenTree => Syscall::OpenTree,
        Call::OpenTreeAttr => Syscall::OpenTreeAttr,
        Call::MountSetattr => Syscall::MountSetattr,
        Call::PivotRoot => Syscall::PivotRoot,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use bytemuck::Zeroable;
    use proptest::prelude::*;

    fn target_of(state: u32, strings: &[(Tag, &str)]) -> Option<String> {
        let mut entry = Enter::zeroed();
        entry.head.call = Call::Umount2 as u8;
        entry.bases[1].state = state;
        let mut bytes = bytemuck::bytes_of(&entry).to_vec();
        for (tag, string) in strings {
            bytes.extend([&[*tag as u8], string.as_bytes(), &[0]].concat());
        }
        let Observation::CallStarted { operation, .. } = call_started(&bytes)? else { return None };
        operation.target.map(|target| target.to_string())
    }

    #[test]
    fn paths_are_joined_to_their_base() {
        let with_base = |state, given| {
            target_of(state, &[(Tag::Target, given), (Tag::TargetBase, "b"), (Tag::TargetBase, "a")])
        };
        assert_eq!(with_base(base::RELATIVE, "../c/.").as_deref(), Some("/a/c"));
        assert_eq!(with_base(base::RELATIVE, "/late/page").as_deref(), Some("/late/page"));
        assert_eq!(with_base(base::PROC_LINK, "/proc/self/fd/7").as_deref(), Some("/a/b"));
        assert_eq!(with_base(base::PROC_LINK, "/proc/12/fd/7/c/d").as_deref(), Some("/a/b/c/d"));
        assert_eq!(with_base(base::NAMELESS, "c"), None);
    }

    proptest! {
        #[test]
        fn no_record_panics(kind in 0_u8..7, call in 0_u8..12, mut bytes in prop::collection::vec(0_u8..6, 2..400)) {
            (bytes[0], bytes[1]) = (kind, call);
            let mut count = 0;
            let decoded = Decoder::new(8).decode(&bytes, &mut |_| count += 1);
            prop_assert!(decoded.is_some() || count == 0);
        }
    }
}
