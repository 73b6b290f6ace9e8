//! Writes the file that a command makes.

use super::print;
use crate::model::Text;
use anyhow::{Context, Result, ensure};
use std::{
    fs::{self, OpenOptions},
    io::{self, IsTerminal, Write},
    os::unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    path::{Path, PathBuf},
};

/// Returns `mountwatch-NODE-20260102T030405Z.END`. The node's name is filtered, as it may come from a bundle.
pub fn default_name(node: &Text, time: &str, end: &str) -> PathBuf {
    let plain = |text: &str, also| {
        text.chars()
            .filter(|each| each.is_ascii_alphanumeric() || Some(*each) == also)
            .take(64)
            .collect::<String>()
    };
    format!(
        "mountwatch-{}-{}Z.{end}",
        plain(node.as_str(), Some('-')),
        plain(time.get(..19).unwrap_or_default(), None)
    )
    .into()
}

/// Writes the file atomically, readable only by its owner. `-` is standard output.
pub fn save(path: &Path, bytes: &[u8]) -> Result<()> {
    if path == "-" {
        ensure!(
            str::from_utf8(bytes).is_ok() || !io::stdout().is_terminal(),
            "standard output is a terminal: redirect it"
        );
        return io::stdout()
            .write_all(bytes)
            .and_then(|()| io::stdout().flush())
            .context("cannot write the result");
    }
    let name = Text::from(path.as_os_str().as_bytes());
    // A device, a pipe or a link such as `/dev/stdout` must not be replaced.
    if fs::symlink_metadata(path).is_ok_and(|found| !found.is_file()) {
        let file = OpenOptions::new().write(true).truncate(true).open(path);
        return file
            .and_then(|mut file| file.write_all(bytes))
            .with_context(|| format!("cannot write {name}"));
    }
    let partial = path.with_added_extension(format!("{:08x}.partial", fastrand::u32(..)));
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&partial);
    let written = file.and_then(|mut file| file.write_all(bytes)).and_then(|()| fs::rename(&partial, path));
    written
        .inspect_err(|_| drop(fs::remove_file(&partial)))
        .with_context(|| format!("cannot write {name}"))?;
    print(&name.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_is_written_through_and_stays() {
        let directory = tempfile::tempdir().unwrap();
        let [link, file] = ["stdout", "file"].map(|name| directory.path().join(name));
        fs::write(&file, "old and longer").unwrap();
        std::os::unix::fs::symlink(&file, &link).unwrap();
        save(&link, b"new").unwrap();
        assert!(link.is_symlink() && fs::read(file).unwrap() == b"new");
    }
}
