//! Defines the records that the probes send to the agent.
//!
//! A ring record is one of the structs below, followed by any number of strings. Each string is a [`Tag`]
//! byte, the bytes, and a NUL.

/// Declares a byte-sized enum that can be read back from a record.
macro_rules! byte_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$each:meta])* $variant:ident,)* }) => {
        $(#[$doc])*
        #[repr(u8)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($(#[$each])* $variant,)* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn from_byte(byte: u8) -> Option<Self> {
                Self::ALL.get(usize::from(byte)).copied()
            }
        }
    };
}

byte_enum! {
    /// Says which struct a ring record starts with.
    Kind { Enter, Exit, TeardownEnd, Exec, ProcessExit, Ownership, FuseReply, Dial, CsiBytes, }
}

byte_enum! {
    /// The syscalls of the mount family.
    Call {
        Mount, Umount2, Fsopen, Fsconfig, Fsmount, Fspick, MoveMount, OpenTree, OpenTreeAttr, MountSetattr,
        PivotRoot,
    }
}

byte_enum! {
    /// Says what a string in a record is. Path components come leaf first.
    Tag {
        Source,
        Target,
        /// The filesystem type, or the key of an `fsconfig`.
        Name,
        /// The options of a `mount`, or the value of an `fsconfig`.
        Data,
        /// A component of the directory or file that `Source` is relative to.
        SourceBase,
        TargetBase,
        /// The type of the filesystem that is being unmounted.
        MountedType,
        MountedSubtype,
        CgroupComponent,
    }
}

/// A call has at most this many string arguments. They have the first tags, in order.
pub const STRING_ARGUMENTS: usize = 4;

/// Values of [`Base::state`].
pub mod base {
    /// The path is absolute, or there is none.
    pub const UNUSED: u32 = 0;
    /// The components lead from the caller's root to its directory or descriptor.
    pub const RELATIVE: u32 = 1;
    /// The components stand for the path's `/proc/…/fd/N` prefix.
    pub const PROC_LINK: u32 = 2;
    /// The base has no name: it is a detached mount or a bad descriptor, or its path is too deep.
    pub const NAMELESS: u32 = 3;
}

/// The most argument bytes that an [`Exec`] record carries.
pub const MAX_ARGUMENT_BYTES: usize = 4096;
/// The most stack frames that a [`Thread`] record carries.
pub const MAX_FRAMES: usize = 48;

plain! {
    /// Every ring record starts with this header.
    pub struct Head {
        pub kind: u8,
        pub call: u8,
        /// Bit `n` is set if the string tagged `n` could not be read from the caller's memory.
        pub unreadable: u8,
        /// Nonzero if strings were left out for lack of room.
        pub truncated: u8,
        pub tid: u32,
        pub time_ns: u64,
    }

    /// The process behind a record. Its cgroup follows as strings.
    pub struct Caller {
        pub pid: u32,
        pub parent: u32,
        pub uid: u32,
        pub mount_ns: u32,
        pub comm: [u8; 16],
    }

    /// Describes the directory or file that a path argument is relative to.
    pub struct Base {
        /// The address of the open file, which stays the same across `dup`, `fork` and descriptor passing.
        pub file: u64,
        pub state: u32,
        pub device: u32,
    }

    /// A mount-family call begins.
    pub struct Enter {
        pub head: Head,
        pub caller: Caller,
        pub args: [u64; 5],
        /// `attr_set`, `attr_clr` and `propagation` of a `struct mount_attr`.
        pub attributes: [u64; 3],
        /// The bases of the source and of the target.
        pub bases: [Base; 2],
        /// The open file of a filesystem context argument.
        pub context: u64,
    }

    /// The call returns. Strings that were unreadable at entry follow.
    pub struct Exit {
        pub head: Head,
        pub started_ns: u64,
        pub result: i64,
        /// The open file of a returned descriptor.
        pub file: u64,
        /// The task work that will tear the mount down, or 0. The work is done once its function changes.
        pub work: u64,
        pub work_function: u64,
        /// The superblock that is being unmounted, or 0.
        pub superblock: u64,
        pub device: u64,
        /// These fields are set only if the call was not permitted. They hold the effective capabilities, and
        /// the depths of the caller's user namespace and of the owner of its mount namespace.
        pub capabilities: u64,
        pub user_namespace_depths: [u32; 2],
        /// The number of times that the thread slept during the call.
        pub sleeps: u64,
    }

    /// The teardown that an [`Exit`] announced is over.
    pub struct TeardownEnd {
        pub head: Head,
        pub started_ns: u64,
    }

    /// A program starts that may be a mount helper, or that descends from a CSI driver. Its cgroup follows,
    /// then its raw arguments.
    pub struct Exec {
        pub head: Head,
        pub caller: Caller,
        pub argument_bytes: u64,
        /// The driver's PID or 0, and the start time of that child of the driver from which this one descends.
        pub driver: u64,
        pub branch_ns: u64,
    }

    /// A root process has tried to connect to what may be a driver's socket. The path follows as the target.
    pub struct Dial {
        pub head: Head,
        pub caller: Caller,
        pub errno: u32,
        /// The process that listens. This field and the next ones are 0 if the try failed.
        pub listener: u32,
        pub connection: u64,
        /// The addresses of the `struct sock` at each end, and the inode number of the caller's socket.
        pub caller_socket: u64,
        pub driver_socket: u64,
        pub inode: u64,
    }

    /// Bytes that the CSI filter has passed follow as they are. The head has the reader's PID.
    pub struct CsiBytes {
        pub head: Head,
        pub connection: u64,
        pub piece: crate::csi::Piece,
    }

    /// The listener iterator writes this record for each listening socket.
    pub struct Listener {
        /// The address of the `struct sock`.
        pub socket: u64,
        pub pid: u32,
        pub family: u32,
        /// The address of the process's `struct cgroup`.
        pub cgroup: u64,
    }

    /// The last thread of a followed process exits.
    pub struct ProcessExit {
        pub head: Head,
        pub caller: Caller,
        /// The exit status, as `wait(2)` reports it.
        pub status: u32,
        pub oom_killed: u32,
    }

    /// A sample from a process that keeps changing owners or labels. The path follows as the target.
    pub struct Ownership {
        pub head: Head,
        pub caller: Caller,
        pub base: Base,
        /// Calls since the last sample.
        pub calls: u64,
    }

    /// A FUSE request that kept a mount-family call or a helper waiting has ended. The head names the waiter.
    pub struct FuseReply {
        pub head: Head,
        pub sent_ns: u64,
        pub pid: u32,
        pub device: u32,
        pub opcode: u32,
        pub errno: u32,
    }

    /// The task iterator writes this record for each thread, followed by `frames` return addresses.
    pub struct Thread {
        pub task: u64,
        pub stack: u64,
        pub stack_pointer: u64,
        pub first_argument: u64,
        /// Voluntary context switches.
        pub sleeps: u64,
        /// A lower bound on how long the thread has slept, or 0 if the kernel does not record that.
        pub asleep_ns: u64,
        pub started_ns: u64,
        /// The address of the thread's `struct cgroup`.
        pub cgroup: u64,
        pub pid: u32,
        pub tid: u32,
        pub parent: u32,
        pub state: u32,
        pub syscall: i32,
        pub mount_ns: u32,
        pub net_ns: u32,
        pub frames: u32,
        pub comm: [u8; 16],
    }

    /// The file iterator writes this record for each open file.
    pub struct Descriptor {
        pub file: u64,
        pub private: u64,
        /// The address of the file's `struct vfsmount`.
        pub mount: u64,
        pub pid: u32,
        pub fd: u32,
        pub mode: u32,
        /// The device number, if this is a device file.
        pub device: u32,
        /// Nonzero if the file is in no directory, like a socket or an io_uring.
        pub is_unlinked: u64,
    }

    /// The memory area iterator writes this record for each mapping of a file.
    pub struct Mapping {
        pub mount: u64,
        pub pid: u64,
    }
}
