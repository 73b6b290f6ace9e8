//! Tells a mount that the node really lacks from a mount that came or went between two table reads.
//!
//! Two tables cannot be read at the same instant. So a mount counts only if its namespace had it both before
//! and after a read of the node's table that lacked it.

use super::onsets::Onset;
use crate::model::{Moment, Text};
use std::{collections::HashMap, ops::Range};

/// One namespace's mounts that the node seems to lack, by volume directory.
#[derive(Default)]
pub struct Sightings(HashMap<Text, Sighting>);

struct Sighting {
    onset: Onset,
    /// The period of the read that first showed the mount, or `None` once the mount is confirmed.
    pending: Option<Range<Moment>>,
}

/// The facts about a mount that is in the namespace's latest table but not in the node's.
pub struct Evidence {
    /// This onset applies if the mount is seen for the first time.
    pub onset: Onset,
    pub namespace_read: Range<Moment>,
    /// The start of the read of the node's table. That read ended before any later read of the namespace
    /// began.
    pub node_read: Moment,
    /// The time when the mount's directory was last unmounted, in any namespace.
    pub unmounted: Option<Moment>,
}

impl Sightings {
    /// Returns, for each unconfirmed sighting, the time after which the node's table must be read.
    pub fn pending(&self) -> impl Iterator<Item = Moment> {
        self.0.values().filter_map(|sighting| Some(sighting.pending.as_ref()?.end))
    }

    /// Carries a sighting over from `earlier`, and gives its onset if it is confirmed.
    pub fn renew(&mut self, earlier: &mut Self, key: &Text, evidence: Evidence) -> Option<Onset> {
        let Evidence { onset, namespace_read, node_read, unmounted } = evidence;
        // After an unmount, a mount on the same directory is a new mount.
        let is_same =
            |known: &Sighting| known.pending.as_ref().is_none_or(|read| unmounted < Some(read.start));
        let known = earlier.0.remove(key).filter(is_same);
        let mut sighting = known.unwrap_or(Sighting { onset, pending: Some(namespace_read.clone()) });
        sighting.pending.take_if(|first| first.end < node_read && node_read < namespace_read.start);
        let confirmed = sighting.pending.is_none().then_some(sighting.onset);
        self.0.insert(key.clone(), sighting);
        confirmed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each scan is three times: the read of the namespace, the read of the node, and the last unmount.
    fn is_confirmed(scans: &[(u64, u64, Option<u64>)]) -> bool {
        let (mut sightings, mut onset) = (Sightings::default(), None);
        for (namespace, node, unmounted) in scans.iter().copied() {
            let evidence = Evidence {
                onset: (Moment(namespace), false),
                namespace_read: Moment(namespace)..Moment(namespace + 5),
                node_read: Moment(node),
                unmounted: unmounted.map(Moment),
            };
            let mut earlier = std::mem::take(&mut sightings);
            onset = sightings.renew(&mut earlier, &"volume".into(), evidence);
        }
        onset.is_some()
    }

    #[test]
    fn a_mount_counts_only_if_it_was_there_on_both_sides_of_the_nodes_read() {
        assert!(is_confirmed(&[(10, 0, None), (30, 20, None)]));
        assert!(!is_confirmed(&[(30, 20, None)]), "it may have come since");
        assert!(!is_confirmed(&[(10, 0, None), (30, 12, None)]), "it may have come during the first read");
        assert!(!is_confirmed(&[(10, 0, None), (10, 20, None)]), "it may have gone since");
    }

    #[test]
    fn an_unmount_voids_a_sighting_until_it_is_confirmed() {
        assert!(is_confirmed(&[(10, 0, Some(5)), (30, 20, Some(5))]));
        assert!(!is_confirmed(&[(10, 0, None), (30, 20, Some(18))]));
        assert!(is_confirmed(&[(10, 0, None), (30, 20, None), (50, 20, Some(40))]), "a layer is left");
    }
}
