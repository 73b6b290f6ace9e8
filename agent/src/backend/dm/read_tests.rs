//! Tests the reader on sysfs trees that were saved from guests with the devices of `stage.sh`.

use super::read::mapping;
use crate::{fixtures::guests, util::Unavailable};

#[test]
fn a_mapping_has_a_name_and_may_be_suspended() {
    for guest in guests() {
        let (sysfs, _tree) = guest.sysfs();
        assert_eq!(mapping(&sysfs, guest.fact("dm-suspended")), Ok(("lower".into(), true)));
        assert_eq!(mapping(&sysfs, guest.fact("dm-active")), Ok(("upper".into(), false)));
        assert_eq!(mapping(&sysfs, guest.fact("disk")), Err(Unavailable::Missing));
    }
}
