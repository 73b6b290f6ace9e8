//! Sees the node through one of its processes, so that the agent's own container need not mount it.

use super::{Fresh, MountTable, Unavailable, on_worker};
use rustix::{
    fs::{Mode, OFlags, ResolveFlags, open, openat2},
    io::Errno,
};
use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::Path,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicU32, Ordering},
    },
};

pub struct Node {
    /// Set by `--node-pid`.
    fixed: Option<u32>,
    /// 0 if there is none.
    kubelet: AtomicU32,
    mounts: Mutex<Fresh<Result<Arc<MountTable>, Unavailable>>>,
}

impl Node {
    pub fn new(fixed: Option<u32>) -> Self {
        Self { fixed, kubelet: AtomicU32::new(0), mounts: Mutex::default() }
    }

    pub fn set_kubelet(&self, pid: u32) {
        // `kubelet --version` must not displace the one that runs.
        if self.running_kubelet().is_none() {
            self.kubelet.store(pid, Ordering::Relaxed);
        }
    }

    fn running_kubelet(&self) -> Option<u32> {
        let pid = Some(self.kubelet.load(Ordering::Relaxed)).filter(|pid| *pid != 0)?;
        // `status` never blocks, and a zombie has no namespace.
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        (status.starts_with(b"Name:\tkubelet\n") && !status.windows(8).any(|part| part == b"State:\tZ"))
            .then_some(pid)
    }

    /// The process whose mount namespace is the node's.
    pub fn pid(&self) -> u32 {
        self.fixed.or_else(|| self.running_kubelet()).unwrap_or(1)
    }

    pub fn mounts(&self) -> Result<Arc<MountTable>, Unavailable> {
        self.mounts
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .get(|| self.mounts_of(self.pid()).map(Arc::new))
    }

    /// Frees the table if it has gone unused.
    pub fn tidy(&self) {
        if let Ok(mut mounts) = self.mounts.try_lock() {
            mounts.expire();
        }
    }

    /// Closing the file can be left with a dead namespace's teardown, so that too happens on the worker.
    pub fn mounts_of(&self, pid: u32) -> Result<MountTable, Unavailable> {
        on_worker("mountinfo", &pid.to_ne_bytes(), move || MountTable::read(mountinfo(&pid.to_string())?))
    }

    /// Reads the process's memory, which can hang.
    pub fn command_line(&self, pid: u32) -> Result<Vec<u8>, Unavailable> {
        on_worker("cmdline", &pid.to_ne_bytes(), move || {
            let mut bytes = Vec::new();
            File::open(format!("/proc/{pid}/cmdline"))?.take(4096).read_to_end(&mut bytes)?;
            Ok(bytes)
        })
    }

    pub fn has_process(&self, pid: u32) -> bool {
        Path::new(&format!("/proc/{pid}")).exists()
    }

    /// Whether the node's files can be read.
    pub fn check(&self) -> Result<(), Unavailable> {
        let pid = self.pid();
        on_worker("root", b"", move || open_directory(pid, Path::new("/")).map(drop))
    }
}

fn mountinfo(process: &str) -> io::Result<impl BufRead + use<>> {
    Ok(BufReader::with_capacity(64 << 10, File::open(format!("/proc/{process}/mountinfo"))?))
}

/// Opens a directory of the node, following its symbolic links inside the node's root. Can block.
pub(super) fn open_directory(node_pid: u32, path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let root = open(format!("/proc/{node_pid}/root"), flags, Mode::empty()).or_else(|error| {
        // Some init processes cannot be inspected. Mount IDs are unique, so the same first mount means the same view.
        let first_mount = |process: &str| mountinfo(process).ok()?.split(b'\n').next()?.ok();
        let is_own_view =
            first_mount("self").is_some_and(|own| Some(own) == first_mount(&node_pid.to_string()));
        if is_own_view { open("/", flags, Mode::empty()) } else { Err(error) }
    })?;
    open_confined(
        &root,
        path.as_os_str().as_bytes(),
        flags,
        ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS,
    )
}

/// Opens something below `directory`. The kernel refuses to step into any mount, and so into any volume.
pub(super) fn open_beneath(directory: &OwnedFd, path: &[u8]) -> io::Result<File> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_XDEV | ResolveFlags::NO_SYMLINKS;
    open_confined(directory, path, OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC, resolve)
        .map(File::from)
}

/// A confined lookup gives up whenever any mount changes meanwhile, and must then be tried again.
fn open_confined(
    directory: &OwnedFd,
    path: &[u8],
    flags: OFlags,
    resolve: ResolveFlags,
) -> io::Result<OwnedFd> {
    let mut tries =
        std::iter::repeat_with(|| openat2(directory, path, flags, Mode::empty(), resolve)).take(16);
    Ok(tries.find(|result| !matches!(result, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))?)
}
