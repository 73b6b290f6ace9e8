//! A CSI driver is slow to take a volume down, and makes no call meanwhile.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mountwatch_tests::pattern::{require_mention, with};
use mountwatch_tests::{Pod, wait};
use serde_json::json;

use crate::cluster::CLUSTER_TIMEOUT_SECONDS;
use crate::drivers::{self, DISK, Obstacle, UNPUBLISH, UNSTAGE};
use crate::guest;
use crate::own_driver::OwnDriver;
use crate::plugin::subject;
use crate::tenant::{Claim, Tenant};

/// Deletes a StatefulSet's pod, and gives the successor that arrives while its volume is being unstaged.
fn restart_during_unstaging(tenant: &Tenant, pod: &Pod, claim: &Claim) -> Result<(Pod, Obstacle)> {
    let (api, obstacle) = (&tenant.cluster.api, Obstacle::hold(claim, UNSTAGE)?);
    api.delete(&pod.api_path())?;
    drivers::wait_in_flight(claim, UNSTAGE)?;
    let successor = wait::slowly("kubelet has seen the successor", || {
        let seen = api.find(&pod.api_path())?.filter(|found| found["status"]["startTime"].is_string());
        Ok(seen.as_ref().map(Pod::from_object).filter(|found| found.uid != pod.uid))
    })?;
    drivers::wait_in_flight(claim, UNSTAGE)?;
    Ok((successor, obstacle))
}

#[test]
fn a_pod_that_arrives_during_an_unstaging_that_hangs_joins_the_drivers_incident() -> Result<()> {
    let tenant = Tenant::new("bank")?;
    let (cluster, claim) = (tenant.cluster, tenant.claim(drivers::disk)?);
    let first = tenant.start_workload("StatefulSet", "db", claim.user())?;

    let (second, obstacle) = restart_during_unstaging(&tenant, &first, &claim)?;
    let arrived = Instant::now();
    cluster.expect_warning(&second, "DriverUnresponsive")?;
    // By then a separate `unmount-mount-race` would be due.
    sleep(Duration::from_secs(CLUSTER_TIMEOUT_SECONDS * 3 / 2).saturating_sub(arrived.elapsed()));
    let incident = cluster.diagnose(
        &subject(&second),
        json!({
            "cause": "driver-unresponsive",
            "pods": [with(second.json(), json!({"workload": {"kind": "StatefulSet", "name": "db"}}))],
            "volumes": [with(claim.json(), json!({"driver": DISK}))],
            "evidence": [{"kind": "overlap"}],
        }),
    )?;
    tenant.require_waiting(&second)?;
    drivers::wait_in_flight(&claim, UNSTAGE)?;
    cluster.save_snapshot(&incident, "slow-unstage")?;

    drop(obstacle);
    tenant.ready_pod("db")?;
    cluster.expect_recovery(&incident)?;
    cluster.require_sole_incident(&incident, &[&second])
}

/// The driver meets the obstacle when the pod is deleted. `reason` is that of the agent's Event.
fn keep_a_pod_terminating(
    obstruct: fn(&Claim, &str) -> Result<Obstacle>,
    [cause, reason, name]: [&str; 3],
) -> Result<()> {
    let tenant = Tenant::new("mail")?;
    let cluster = tenant.cluster;
    let driver = OwnDriver::install(&tenant)?;
    let (claim, twins_claim) = (driver.claim(json!({}))?, driver.claim(json!({}))?);
    let (pod, twin) =
        (tenant.start_pod("queue", claim.user())?, tenant.start_pod("twin", twins_claim.user())?);

    let obstacle = obstruct(&claim, UNPUBLISH)?;
    // The twin goes first, because on a slow node its call could be overdue beside the one that is held.
    cluster.api.delete(&twin.api_path())?;
    tenant.wait_until_gone(&twin)?;
    cluster.api.delete(&pod.api_path())?;

    require_mention(cluster.expect_warning(&pod, reason)?, format!("{cause}: "))?;
    let incident = cluster
        .diagnose(&subject(&pod), json!({"cause": cause, "pods": [pod.json()], "volumes": [claim.json()]}))?;
    require_mention(drivers::calls(&claim)?, UNPUBLISH)?;
    tenant.require_stuck_terminating(&pod)?;
    ensure!(!guest::mounts_with(&pod.uid)?.is_empty(), "the volume is not mounted");
    cluster.save_snapshot(&incident, name)?;

    drop(obstacle);
    // Kubelet does not repeat a call that has succeeded.
    if cause == "unmount-not-attempted" {
        guest::run(&format!(
            "cd /var/lib/kubelet/pods/{}/volumes && umount */*/mount && rm -r */*",
            pod.uid
        ))?;
    }
    tenant.wait_until_gone(&pod)?;
    cluster.expect_recovery(&incident)?;
    cluster.require_unblamed(&twin)
}

#[test]
fn a_driver_that_claims_an_unmount_and_makes_none_keeps_its_pod_terminating() -> Result<()> {
    keep_a_pod_terminating(Obstacle::skip, ["unmount-not-attempted", "UnmountNotAttempted", "idle-driver"])
}

#[test]
fn a_driver_that_does_not_answer_an_unpublish_keeps_its_pod_terminating() -> Result<()> {
    keep_a_pod_terminating(Obstacle::hold, ["driver-unresponsive", "DriverUnresponsive", "unpublish"])
}
