//! Describes the automounter. It holds no storage, but a thread can wait for it to mount some.

use crate::{
    backend::api::Backend,
    catalog::{Description, Family, Frames},
};

pub const BACKEND: Backend = Backend::described(&DESCRIPTION);

const DESCRIPTION: Description = Description {
    name: "autofs",
    title: "autofs",
    frames: Frames { families: &[Family::remote(&["autofs_wait"], &["autofs"])], ..Frames::EMPTY },
    ..Description::EMPTY
};
