//! Describes GFS2 and OCFS2, which share a disk with other nodes and wait for their locks.

use crate::{
    backend::api::Backend,
    catalog::{Description, Family, Frames, Storage},
};

pub const BACKEND: Backend = Backend::described(&DESCRIPTION);

const DESCRIPTION: Description = Description {
    name: "shared-disk",
    title: "shared-disk",
    fstypes: &["gfs2", "ocfs2"],
    storage: Storage::Server,
    frames: Frames {
        families: &[Family::remote(&["gfs2_"], &["gfs2"]), Family::remote(&["ocfs2_"], &["ocfs2"])],
        ..Frames::EMPTY
    },
    ..Description::EMPTY
};
