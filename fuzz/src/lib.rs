//! Defines properties that must hold for any bytes from a pod, a file or an untrusted bundle. A target panics
//! if its property fails.

mod csi;
mod documents;
#[cfg(test)]
mod properties;
mod records;
mod words;

use mountwatch::model::is_unprintable;

pub struct Target {
    pub name: &'static str,
    pub check: fn(&[u8]),
    /// Returns valid inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 10] = [
    Target { name: "records", check: records::check, seeds: records::seeds },
    Target { name: "csi", check: csi::check, seeds: csi::seeds },
    Target { name: "mountinfo", check: words::mountinfo, seeds: words::mountinfo_seeds },
    Target { name: "cgroups", check: words::cgroup, seeds: words::cgroup_seeds },
    Target { name: "paths", check: words::path, seeds: words::path_seeds },
    Target { name: "redaction", check: words::redaction, seeds: words::redaction_seeds },
    Target { name: "config", check: words::config, seeds: words::config_seeds },
    Target { name: "journal", check: documents::journal, seeds: documents::journal_seeds },
    Target { name: "bundle", check: documents::bundle, seeds: documents::bundle_seeds },
    Target { name: "documents", check: documents::edited, seeds: documents::edit_seeds },
];

/// Asserts that nothing in `line` can start a new line or move the cursor.
#[track_caller]
fn assert_plain(line: &str) {
    assert!(!line.contains(is_unprintable), "{line:?}");
}
