//! Classifies and describes the errno with which stuck work has ended.

use crate::model::Errno;

/// These errnos stay inside the kernel, and mean that a signal has ended the wait.
const RESTART_ERRNOS: std::ops::RangeInclusive<i32> = 512..=516;

fn is_interruption(errno: Errno) -> bool {
    errno.0 == libc::EINTR || RESTART_ERRNOS.contains(&errno.0)
}

/// A permission error may mean expired credentials, or be the right answer. So any later success outweighs it.
pub fn is_breakage(errno: Errno) -> bool {
    !is_interruption(errno) && ![libc::EPERM, libc::EACCES].contains(&errno.0)
}

pub fn ending(work: impl std::fmt::Display, errno: Errno) -> String {
    if is_interruption(errno) {
        format!("{work} was interrupted or killed")
    } else {
        format!("{work} ended with {errno}")
    }
}
