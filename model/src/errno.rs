//! Names error numbers.

use serde::{Deserialize, Serialize};
use std::fmt;

/// An error number. The numbers are the same on x86-64 and arm64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Errno(pub i32);

impl fmt::Display for Errno {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        #[cfg(target_os = "linux")]
        if let Some(name) = syscalls::Errno::new(self.0).name() {
            return out.write_str(name);
        }
        write!(out, "E{}", self.0)
    }
}
