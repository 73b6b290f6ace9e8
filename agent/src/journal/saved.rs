//! Saves the open incidents for the next agent. Like PIDs, their identities are valid for one boot.

use super::frame;
use crate::model::SavedIncident;
use serde::{Deserialize, Serialize};
use std::{
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, BufReader, Read, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
};

const NAME: &str = "open.v1.json-seq";
const MAX_BYTES: u64 = 32 << 20;

#[derive(Serialize, Deserialize)]
struct Entry<T> {
    boot: String,
    incident: T,
}

fn boot() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

/// The file is not synced. If a power failure loses it, the Warnings simply expire.
pub fn save(directory: &Path, open: &[SavedIncident]) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let (boot, partial) = (boot()?, directory.join(format!("{NAME}.partial")));
    let frames: Vec<_> =
        open.iter().flat_map(|incident| frame::encode(&Entry { boot: boot.clone(), incident })).collect();
    let mut options = OpenOptions::new();
    options.write(true).create(true).truncate(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    options.open(&partial)?.write_all(&frames)?;
    fs::rename(partial, directory.join(NAME))
}

pub fn load(directory: &Path) -> io::Result<Vec<SavedIncident>> {
    let (boot, mut open) = (boot()?, Vec::new());
    let file = BufReader::new(File::open(directory.join(NAME))?.take(MAX_BYTES));
    frame::read_all(file, |mut entry: Entry<SavedIncident>| {
        entry.incident.is_of_earlier_boot |= entry.boot != boot;
        open.push(entry.incident);
    })?;
    Ok(open)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_an_earlier_boot_left_stays_marked_when_it_is_handed_on() {
        let stored =
            load(Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/v1/journal"))).unwrap();
        assert!(matches!(&stored[..], [only] if only.id == "a4c56bef21126c82" && only.is_of_earlier_boot));
        let directory = tempfile::tempdir().unwrap();
        save(directory.path(), &stored).unwrap();
        assert_eq!(load(directory.path()).unwrap(), stored);
    }
}
