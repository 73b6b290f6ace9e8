//! Tells whether a path that is missing now was missing at an earlier time.

use super::{MountTable, files::open_outside_volumes};
use crate::{model::Text, util::on_worker};
use std::{fs::File, io, sync::Arc, time::SystemTime};

/// Returns when the nearest existing directory above a missing path last changed. The path has been missing
/// at least since then.
pub fn missing_since(pid: u32, path: &Text, mounts: &Arc<MountTable>) -> Option<SystemTime> {
    let (mut above, mounts) = (path.clone(), Arc::clone(mounts));
    let read = move || loop {
        above = Text::path([above.as_bytes(), b".."]);
        match open_outside_volumes(pid, &above, &mounts) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && above != *"/" => {}
            opened => return File::from(opened?).metadata()?.modified(),
        }
    };
    on_worker("presence", path.as_bytes(), read).ok()
}
