//! Checks that the descriptions agree with each other.

use crate::backend::catalog;
use std::collections::HashSet;

#[test]
fn no_two_back_ends_share_a_name_or_a_filesystem_type() {
    let (mut names, mut fstypes) = (HashSet::new(), HashSet::new());
    for each in catalog().all() {
        assert!(!each.name.is_empty() && !each.title.is_empty() && names.insert(each.name), "{}", each.name);
        assert!(each.fstypes.iter().all(|fstype| fstypes.insert(fstype)), "{}", each.name);
    }
}

#[test]
fn a_type_is_local_only_if_a_description_or_the_built_in_list_says_so() {
    let is_local = |fstype: &str| catalog().is_local(&fstype.into());
    assert!(["ext4", "zfs", "tmpfs", "overlay"].into_iter().all(is_local));
    assert!(!["nfs4", "fuse.ext4", "gfs2", "autofs", "gpfs", ""].into_iter().any(is_local));
}
