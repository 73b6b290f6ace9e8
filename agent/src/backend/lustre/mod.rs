//! Describes Lustre.

use crate::{
    backend::api::Backend,
    catalog::{Description, Family, Frames, Storage},
};

pub const BACKEND: Backend = Backend::described(&DESCRIPTION);

const TYPES: &[&str] = &["lustre"];

const DESCRIPTION: Description = Description {
    name: "lustre",
    title: "Lustre",
    fstypes: TYPES,
    storage: Storage::Server,
    log_topics: &["lustre"],
    frames: Frames {
        families: &[Family::remote(&["ll_", "ptlrpc_", "osc_", "mdc_", "lustre_"], TYPES)],
        // These belong to the block layer and to drivers.
        lookalikes: &[
            "ll_rw_block",
            "ll_back_merge_fn",
            "ll_front_merge_fn",
            "ll_merge_requests_fn",
            "ll_adapter_reset",
            "ll_open$",
            "ll_close$",
            "ll_setup$",
            "ll_set_bdaddr",
            "osc_deviation",
        ],
        retrying: &["ptlrpc_set_wait", "ll_put_super", "ll_kill_super"],
        waits_for_server: &["ll_put_super"],
        ..Frames::EMPTY
    },
    ..Description::EMPTY
};
