//! Lists the kernel structure members that the probes read. The agent finds their offsets in BTF.

/// This offset marks a member that the running kernel lacks.
pub const MISSING: u32 = u32::MAX;

/// A member of a kernel structure, or another number that BTF gives.
pub trait Member: Copy {
    /// Returns the member's description, in the syntax of `members!`.
    fn spec(self) -> &'static str;
}

/// Declares an enum of kernel members, each with its description in BTF terms.
///
/// `a.b.c` is the offset of member `b.c` in `struct a`, `@a.b` that of a bit field in bits, `#a` the size of
/// `struct a`, and `a::B` the value of `B` in `enum a`. `f(a)` is the position of the parameter of function
/// `f` that points to `struct a`, and `=a` is 1 if there is a type `a`. Alternatives are separated by `|`,
/// and the first that exists wins. A leading `?` marks a member that some kernels lack.
#[macro_export]
macro_rules! members {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $spec:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $(#[doc = concat!("`", $spec, "`")] $variant,)* }

        impl $name {
            /// The description of each member, in the order of the variants.
            pub const SPECS: &[&str] = &[$($spec,)*];
        }

        impl $crate::layout::Member for $name {
            fn spec(self) -> &'static str {
                Self::SPECS[self as usize]
            }
        }
    };
}

members! {
    /// The probes read these members of the core kernel. Their offsets are fixed when the probes are loaded.
    ProbeField {
        TaskState = "task_struct.__state|task_struct.state",
        TaskExitState = "task_struct.exit_state",
        TaskExitCode = "task_struct.exit_code",
        TaskFlags = "task_struct.flags",
        TaskComm = "task_struct.comm",
        TaskPid = "task_struct.thread_pid",
        TaskLeader = "task_struct.group_leader",
        TaskParent = "task_struct.real_parent",
        TaskPidLinks = "task_struct.pid_links",
        TaskStarted = "task_struct.start_time",
        TaskSignal = "task_struct.signal",
        TaskMm = "task_struct.mm",
        TaskFs = "task_struct.fs",
        TaskFiles = "task_struct.files",
        TaskNamespaces = "task_struct.nsproxy",
        TaskCgroups = "task_struct.cgroups",
        TaskCredentials = "task_struct.cred",
        CredentialsEffective = "cred.cap_effective",
        CredentialsNamespace = "cred.user_ns",
        MountNamespaceOwner = "mnt_namespace.user_ns",
        UserNamespaceDepth = "user_namespace.level",
        AreaFile = "vm_area_struct.vm_file",
        InodeMode = "inode.i_mode",
        TaskWorks = "task_struct.task_works",
        TaskStack = "task_struct.stack",
        TaskStackPointer = "task_struct.thread.sp|task_struct.thread.cpu_context.sp",
        TaskSleeps = "task_struct.nvcsw",
        TaskLastRan = "task_struct.se.exec_start",
        TaskFairQueue = "?task_struct.se.cfs_rq",
        FairQueueRunQueue = "?cfs_rq.rq",
        RunQueueClock = "?rq.clock",
        RunQueueTaskClock = "?rq.clock_task",
        SignalLive = "signal_struct.live",
        SignalExitCode = "signal_struct.group_exit_code",
        SignalOomMm = "signal_struct.oom_mm",
        MmArgStart = "mm_struct.arg_start",
        MmArgEnd = "mm_struct.arg_end",
        PidLevel = "pid.level",
        PidNumbers = "pid.numbers",
        PidTasks = "pid.tasks",
        PidNumberSize = "#upid",
        PidNumberNamespace = "upid.ns",
        PidNamespaceTree = "pid_namespace.idr.idr_rt.xa_head",
        TreeNodeShift = "xa_node.shift",
        TreeNodeSlots = "xa_node.slots",
        NamespacesMount = "nsproxy.mnt_ns",
        NamespacesNet = "nsproxy.net_ns",
        MountNamespaceInode = "mnt_namespace.ns.inum",
        NetNamespaceInode = "net.ns.inum",
        CgroupsUnified = "css_set.dfl_cgrp",
        CgroupsControllers = "css_set.subsys",
        MemoryController = "?cgroup_subsys_id::memory_cgrp_id",
        FreezerController = "?cgroup_subsys_id::freezer_cgrp_id",
        ControllerCgroup = "cgroup_subsys_state.cgroup",
        CgroupRoot = "cgroup.root",
        CgroupLevel = "cgroup.level",
        CgroupNode = "cgroup.kn",
        NodeParent = "kernfs_node.__parent|kernfs_node.parent",
        NodeName = "kernfs_node.name",
        FsRoot = "fs_struct.root",
        FsCwd = "fs_struct.pwd",
        FilesTable = "files_struct.fdt",
        TableSize = "fdtable.max_fds",
        TableFiles = "fdtable.fd",
        FilePath = "file.f_path",
        FileInode = "file.f_inode",
        FilePrivate = "file.private_data",
        InodeDevice = "inode.i_rdev",
        InodeNumber = "inode.i_ino",
        PathMount = "path.mnt",
        PathDentry = "path.dentry",
        DentryParent = "dentry.d_parent",
        DentryName = "dentry.d_name.name",
        DentrySuper = "dentry.d_sb",
        MountPublic = "mount.mnt",
        MountRoot = "mount.mnt.mnt_root",
        MountSuper = "mount.mnt.mnt_sb",
        MountParent = "mount.mnt_parent",
        MountPoint = "mount.mnt_mountpoint",
        MountWork = "mount.mnt_rcu",
        WorkNext = "callback_head.next",
        WorkFunction = "callback_head.func",
        SuperDevice = "super_block.s_dev",
        SuperType = "super_block.s_type",
        SuperSubtype = "super_block.s_subtype",
        TypeName = "file_system_type.name",
        RegsSyscall = "pt_regs.orig_ax|pt_regs.syscallno",
        RegsFirstArgument = "pt_regs.di|pt_regs.orig_x0",
    }
}

members! {
    /// Only the probes on sockets read these members. A kernel that lacks one loses only those probes.
    SocketField {
        BufferSender = "sk_buff.sk",
        BufferLength = "sk_buff.len",
        BufferPagedLength = "sk_buff.data_len",
        BufferData = "sk_buff.data",
        BufferHead = "sk_buff.head",
        BufferEnd = "sk_buff.end",
        BufferControl = "sk_buff.cb",
        ControlConsumed = "unix_skb_parms.consumed",
        FragmentCount = "skb_shared_info.nr_frags",
        Fragments = "skb_shared_info.frags",
        FragmentSize = "#skb_frag|#bio_vec",
        FragmentPage = "skb_frag.netmem|bio_vec.bv_page",
        FragmentLength = "skb_frag.len|bio_vec.bv_len",
        FragmentOffset = "skb_frag.offset|bio_vec.bv_offset",
        Sock = "socket.sk",
        Family = "sock.__sk_common.skc_family",
        State = "sock.__sk_common.skc_state",
        PeerPid = "sock.sk_peer_pid",
        Peer = "unix_sock.peer",
        Address = "unix_sock.addr",
        Error = "sock.sk_err",
        RemoteAddress = "sock.__sk_common.skc_daddr",
        RemoteAddress6 = "sock.__sk_common.skc_v6_daddr|sock.__sk_common.skc_daddr",
        RemotePort = "sock.__sk_common.skc_dport",
    }
}

/// The offsets of [`ProbeField`], indexed by its variants.
pub type ProbeOffsets = [u32; ProbeField::SPECS.len()];

/// The first release used these names for the same types.
#[doc(hidden)]
pub use {ProbeField as Core, ProbeOffsets as CoreOffsets};
