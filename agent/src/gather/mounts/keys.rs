//! Gives a volume's directory a name that is the same in every mount namespace.

use crate::model::{Text, kubelet::VolumePath};

/// Returns the path below kubelet's root. That part is the same in every namespace, wherever the root is.
pub fn key(path: &Text) -> Option<Text> {
    let root = VolumePath::parse(path)?.root;
    Some(Text::path([&path.as_bytes()[root.as_bytes().len()..]]))
}

/// Returns the key of a CSI volume's staging or publishing directory.
pub fn csi_key(path: &Text) -> Option<Text> {
    VolumePath::parse(path).filter(VolumePath::is_csi_directory).and_then(|volume| key(&volume.mount_point))
}
