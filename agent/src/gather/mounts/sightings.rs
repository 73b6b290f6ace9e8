//! Tells a mount that the node lacks from one that came or went between the reads of two tables.
//!
//! No two tables can be read at one instant. So a mount counts only if its namespace had it both before and after a
//! read of the node's table that lacked it.

use super::onsets::Onset;
use crate::model::{Moment, Text};
use std::{collections::HashMap, ops::Range};

/// One namespace's mounts that the node seems to lack, by volume directory.
#[derive(Default)]
pub struct Sightings(HashMap<Text, Sighting>);

struct Sighting {
    onset: Onset,
    /// The read of the namespace's table that first showed it. `None` once it is confirmed.
    pending: Option<Range<Moment>>,
}

/// What is known of a mount that the namespace's latest table has and the node's lacks.
pub struct Evidence {
    /// Holds if this is its first sighting.
    pub onset: Onset,
    pub namespace_read: Range<Moment>,
    /// When the read of the node's table began. It ended before any later read of the namespace's began.
    pub node_read: Moment,
    /// When its directory was last unmounted, in any namespace.
    pub unmounted: Option<Moment>,
}

impl Sightings {
    /// For each sighting that is not confirmed: the time after which the node's table must be read.
    pub fn pending(&self) -> impl Iterator<Item = Moment> {
        self.0.values().filter_map(|sighting| Some(sighting.pending.as_ref()?.end))
    }

    /// Carries a sighting over from `earlier`, and gives its onset if it is confirmed.
    pub fn renew(&mut self, earlier: &mut Self, key: &Text, evidence: Evidence) -> Option<Onset> {
        let Evidence { onset, namespace_read, node_read, unmounted } = evidence;
        // After an unmount, it is another mount on the same directory.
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

    /// Each look is the start of a read of the namespace, that of the node, and the last unmount.
    fn is_confirmed(looks: &[(u64, u64, Option<u64>)]) -> bool {
        let (mut sightings, mut onset) = (Sightings::default(), None);
        for (namespace, node, unmounted) in looks.iter().copied() {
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
