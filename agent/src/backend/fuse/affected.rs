//! Finds the connections that one fault affects.

use crate::{
    backend::api::Case,
    model::{Device, Root, snapshot::FuseConnection},
};

/// Lists the connections that share the case's fault: those of the daemon at its root, or those of its server.
pub fn connections<'a>(case: &Case<'a>) -> impl Iterator<Item = (Device, &'a FuseConnection)> {
    let root =
        case.filesystem().and_then(|(device, filesystem)| Some((device, filesystem.fuse.as_ref()?.owner())));
    let all =
        case.all_filesystems().filter_map(|(device, filesystem)| Some((device, filesystem.fuse.as_ref()?)));
    all.filter(move |(device, connection)| match (&case.root, root) {
        (Root::Server(endpoint), _) => connection.server.as_ref() == Some(endpoint),
        (_, Some((first, owner))) => *device == first || (owner.is_some() && owner == connection.owner()),
        _ => false,
    })
}
