//! Finds the drivers that pods wait for, and that are not registered with this node's kubelet.

use super::comparison::Comparison;
use crate::{
    model::{Text, cluster::ClusterFacts},
    util::distinct,
};
use std::time::Duration;

const NOT_REGISTERED: &str = "not found in the list of registered CSI drivers";
const NODE_AGE: Duration = Duration::from_secs(15);

/// A registrar can give its socket any name, so kubelet has to confirm that the driver is missing.
pub fn unregistered(comparison: &Comparison, facts: &ClusterFacts) -> Vec<Text> {
    let mut drivers = distinct(facts.pending().filter_map(|(place, _)| place.volume.driver.as_ref()));
    drivers.retain(|driver| {
        let own = facts.awaited.iter().filter(|wait| wait.place.volume.driver.as_ref() == Some(driver));
        // After a reboot, the Node still lists the drivers from before.
        let is_told = || {
            own.flat_map(|wait| &wait.message).any(|message| message.text.as_str().contains(NOT_REGISTERED))
        };
        let node = || comparison.cluster.lookups.node(comparison.node_name.as_str(), NODE_AGE).known();
        comparison.lacks_registrar(driver)
            && (is_told() || node().is_some_and(|node| !node.metadata.annotations.has_driver(driver)))
    });
    drivers
}
