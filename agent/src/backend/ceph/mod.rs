//! Describes CephFS.

use crate::{
    backend::api::Backend,
    catalog::{Description, Family, Frames, Storage},
};

pub const BACKEND: Backend = Backend::described(&DESCRIPTION);

const TYPES: &[&str] = &["ceph"];

const DESCRIPTION: Description = Description {
    name: "ceph",
    title: "Ceph",
    fstypes: TYPES,
    storage: Storage::Server,
    log_topics: &["ceph", "libceph", "rbd"],
    frames: Frames {
        families: &[Family::remote(&["ceph_"], TYPES)],
        retrying: &["ceph_mdsc_", "ceph_open_session"],
        waits_for_server: &["ceph_open_session"],
        ..Frames::EMPTY
    },
    ..Description::EMPTY
};
