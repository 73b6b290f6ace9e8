//! Describes SMB.

use crate::{
    backend::api::Backend,
    catalog::{Description, Family, Frames, Storage},
};

pub const BACKEND: Backend = Backend::described(&DESCRIPTION);

const TYPES: &[&str] = &["cifs", "smb3"];
const RECONNECTING: &[&str] = &["cifs_wait_for_server_reconnect", "cifs_reconnect_tcon", "smb2_reconnect"];

const DESCRIPTION: Description = Description {
    name: "smb",
    title: "SMB",
    fstypes: TYPES,
    storage: Storage::Server,
    log_topics: &["cifs", "smb"],
    usual_port: Some(445),
    frames: Frames {
        families: &[Family::remote(&["cifs", "smb2_", "SMB2_", "smb3_"], TYPES)],
        by_design: &["smb3_notify", "SMB2_change_notify"],
        retrying: RECONNECTING,
        waits_for_server: RECONNECTING,
        ..Frames::EMPTY
    },
    ..Description::EMPTY
};
