//! Describes helpers: the programs that mount, unmount, check and format for another process.

use super::{Caller, Ending, Moment, Text, kubelet::VolumePath, redact};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HelperKind {
    Mount,
    Unmount,
    Check,
    /// Formats, resizes or otherwise prepares a device.
    Prepare,
    /// Only inspects a device, and answers through its exit code.
    Probe,
}

/// A name that ends in `.` is a prefix.
const NAMES: &[(&str, HelperKind)] = &[
    ("mount", HelperKind::Mount),
    ("mount.", HelperKind::Mount),
    ("mount-s3", HelperKind::Mount),
    ("fusermount", HelperKind::Mount),
    ("fusermount3", HelperKind::Mount),
    ("umount", HelperKind::Unmount),
    ("umount.", HelperKind::Unmount),
    ("fsck", HelperKind::Check),
    ("fsck.", HelperKind::Check),
    ("e2fsck", HelperKind::Check),
    ("xfs_repair", HelperKind::Check),
    ("mkfs", HelperKind::Prepare),
    ("mkfs.", HelperKind::Prepare),
    ("mke2fs", HelperKind::Prepare),
    ("resize2fs", HelperKind::Prepare),
    ("xfs_growfs", HelperKind::Prepare),
    ("blkid", HelperKind::Probe),
    ("dumpe2fs", HelperKind::Probe),
];

/// Two tries are the same job if they have the same kind and the same path.
pub type Job = (HelperKind, Text);

impl HelperKind {
    pub fn names() -> impl Iterator<Item = &'static str> {
        NAMES.iter().map(|(name, _)| *name)
    }

    pub fn of(comm: &Text) -> Option<Self> {
        let matches = |name: &str| {
            comm == name || (name.ends_with('.') && comm.as_bytes().starts_with(name.as_bytes()))
        };
        NAMES.iter().find(|(name, _)| matches(name)).map(|(_, kind)| *kind)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Helper {
    pub kind: HelperKind,
    pub process: Caller,
    pub started: Moment,
    /// Secrets in the arguments are redacted.
    pub args: Vec<Text>,
    /// The absolute paths among the arguments, last first, followed by the paths of the parent helpers.
    pub paths: Vec<Text>,
    /// The helper that started this helper.
    pub parent: Option<Arc<Helper>>,
}

impl Helper {
    const MAX_PATHS: usize = 8;

    /// Returns `None` if the program is not a helper. NULs separate `raw_args`, as in `/proc/PID/cmdline`.
    pub fn new(process: Caller, started: Moment, raw_args: &[u8]) -> Option<Self> {
        let mut kind = HelperKind::of(&process.comm)?;
        let args = redact::arguments(raw_args);
        let unmounts = |arg: &Text| {
            matches!(arg.as_bytes(), b"--unmount" | [b'-', b'u', ..] | [b'-', b'q' | b'z', b'u', ..])
        };
        if process.comm.as_bytes().starts_with(b"fusermount") && args.iter().any(unmounts) {
            kind = HelperKind::Unmount;
        }
        let is_path = |arg: &&Text| arg.as_bytes().starts_with(b"/") && !arg.as_bytes().starts_with(b"//");
        let paths = args.iter().skip(1).rev().filter(is_path).take(Self::MAX_PATHS);
        let paths = paths.map(|path| Text::path([path.as_bytes()])).collect();
        Some(Self { kind, process, started, args, paths, parent: None })
    }

    pub fn started_by(mut self, parent: Arc<Self>) -> Self {
        self.paths.extend(parent.paths.iter().cloned());
        self.paths.truncate(Self::MAX_PATHS);
        Self { parent: Some(parent), ..self }
    }

    /// Lists this helper, then its parent helpers.
    pub fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |helper| helper.parent.as_deref())
    }

    /// Returns the job of the outermost helper of the same kind, because `fsck` fails when its `e2fsck` does.
    pub fn job(&self) -> Option<Job> {
        let outermost = self.lineage().take_while(|helper| helper.kind == self.kind).last()?;
        Some((self.kind, outermost.paths.first()?.clone()))
    }

    pub fn volume_path(&self) -> Option<VolumePath> {
        self.paths.iter().find_map(VolumePath::parse)
    }

    pub fn command_line(&self) -> String {
        self.args.iter().map(Text::to_string).collect::<Vec<_>>().join(" ")
    }

    pub fn failed(&self, ending: Ending) -> bool {
        match (ending, self.kind) {
            (Ending::Exited(_), HelperKind::Probe) => false,
            // 1 and 2 mean that errors were found and corrected.
            (Ending::Exited(code), HelperKind::Check) => code >= 4,
            (Ending::Exited(code), _) => code != 0,
            _ => true,
        }
    }
}
