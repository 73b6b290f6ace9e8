//! The keys, values and sizes of the maps that probes and agent share.

use crate::records::STRING_ARGUMENTS;

pub const MAX_CALLS: u32 = 12_288;
pub const MAX_REQUESTS: u32 = 16_384;
pub const MAX_CONNECTIONS: u32 = 4_096;
pub const MAX_HISTOGRAMS: u32 = 8_192;
pub const MAX_FOLLOWED: u32 = 8_192;
pub const MAX_WAITERS: u32 = 1_024;

/// The most bytes that one read of kernel memory returns.
pub const PEEK_BYTES: usize = 4096;

/// Bucket `n` counts latencies below `4^(n + 1)` microseconds. The last has no upper bound.
pub const LATENCY_BUCKETS: usize = 14;

pub const FUSE_INIT: u32 = 26;

/// Indices of the loss counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    Operations,
    FuseRequests,
    FuseLatencies,
    ProcessEvents,
}

impl Loss {
    pub const ALL: [Self; 4] =
        [Self::Operations, Self::FuseRequests, Self::FuseLatencies, Self::ProcessEvents];
}

/// Commands of the `peek` program.
pub mod peek {
    pub const BYTES: u64 = 0;
    pub const STRING: u64 = 1;
    pub const SYMBOL: u64 = 2;
    pub const CURRENT_TASK: u64 = 3;
}

plain! {
    /// What the agent learns about itself after the probes are loaded and before they are attached.
    pub struct Settings {
        /// The PID namespace whose processes are reported, and its depth.
        pub pid_namespace: u64,
        pub pid_level: u32,
        /// Where a thread's user registers are in its kernel stack, or 0 if unknown.
        pub registers: u32,
        /// Nonzero if a probe reports the end of teardowns.
        pub teardown_probe: u64,
        /// A bit for each syscall in which an interruptible sleep is never a filesystem wait.
        pub idle_syscalls: [u64; 8],
    }

    /// Offsets in the FUSE code, which may be a module that is loaded after the agent starts.
    pub struct FuseLayout {
        /// From a request to its mount or channel, from there to the connection, then its number.
        pub request_owner: u32,
        pub owner_connection: u32,
        pub connection_device: u32,
        pub request_opcode: u32,
        pub request_node: u32,
        pub request_error: u32,
        pub request_length: u32,
        pub reply_length: u32,
        /// Which argument of the kprobed functions is the request.
        pub send_argument: u32,
        pub end_argument: u32,
    }

    /// A mount-family call in flight, by thread.
    pub struct CallInFlight {
        pub started_ns: u64,
        /// The string arguments, to read again at exit if their pages were not mapped in.
        pub strings: [u64; STRING_ARGUMENTS],
        /// The last teardown work that the call queued, once it has returned.
        pub work: u64,
        pub work_function: u64,
        /// The thread's voluntary context switches when the call began.
        pub sleeps: u64,
        pub call: u32,
        pub unreadable: u32,
    }

    /// A FUSE request, by the address of its `struct fuse_req`. The kernel uses the same few again and again, and
    /// adding and removing an entry each take locks. So one that has ended stays, until the agent removes it.
    pub struct Request {
        pub started_ns: u64,
        /// 0 once it has ended.
        pub owner: u64,
        /// The `struct task_struct` that sent it.
        pub sender: u64,
        pub device: u32,
        pub opcode: u32,
    }

    /// What the replies on a FUSE connection have shown, by device number.
    pub struct Connection {
        /// When it was first seen. Device numbers are reused.
        pub born_ns: u64,
        pub answered: u64,
        /// The size of those requests and their replies.
        pub bytes: u64,
        /// When the first and the youngest of those requests were sent.
        pub first_sent_ns: u64,
        pub youngest_sent_ns: u64,
        /// The process that answered last: its ID in the first PID namespace, then in the node's.
        pub server_global: u32,
        pub server: u32,
        /// Since when every request about the root has failed as if the filesystem were gone, or 0.
        pub failing_since_ns: u64,
        pub failures: u32,
        pub failure_errno: u32,
    }

    pub struct HistogramKey {
        pub device: u32,
        pub opcode: u32,
    }

    pub struct Histogram {
        /// That of the [`Connection`] which the counts belong to.
        pub born_ns: u64,
        pub sum_ns: u64,
        pub buckets: [u64; LATENCY_BUCKETS],
        /// When the latest request ended, and its errno.
        pub latest_ns: u64,
        pub latest_errno: u64,
    }

    /// How the syscall of a waiting thread ended, by thread. It is all zeros until then.
    pub struct WaitEnd {
        pub time_ns: u64,
        pub syscall: i64,
        pub result: i64,
    }
}
