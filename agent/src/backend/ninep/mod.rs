//! Describes 9p, through which a virtual machine can reach its host's files.

use crate::{
    backend::api::Backend,
    catalog::{Description, Family, Frames, Storage},
};

pub const BACKEND: Backend = Backend::described(&DESCRIPTION);

const TYPES: &[&str] = &["9p"];

const DESCRIPTION: Description = Description {
    name: "9p",
    title: "9p",
    fstypes: TYPES,
    storage: Storage::Server,
    frames: Frames { families: &[Family::remote(&["v9fs_", "p9_"], TYPES)], ..Frames::EMPTY },
    ..Description::EMPTY
};
