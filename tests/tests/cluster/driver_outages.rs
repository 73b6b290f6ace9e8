//! A CSI driver is stopped, keeps crashing, or was never installed.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mountwatch_tests::kubernetes::paths::ATTACHMENTS;
use mountwatch_tests::pattern::{commands, evidence, require, require_mention, with};
use mountwatch_tests::{Pod, wait};
use serde_json::{Value, json};

use crate::cluster::CLUSTER_TIMEOUT_SECONDS;
use crate::drivers::{self, Obstacle, REGISTRY, UNPUBLISH};
use crate::guest::{self, Stopped};
use crate::own_driver::{self, OwnDriver};
use crate::plugin::subject;
use crate::tenant::{Claim, Tenant};

const CLUSTER_TIMEOUT: Duration = Duration::from_secs(CLUSTER_TIMEOUT_SECONDS);

/// A driver that has served one pod, and has a volume ready for another.
struct Scene<'a> {
    tenant: &'a Tenant,
    driver: OwnDriver<'a>,
    old: Pod,
    old_claim: Claim,
    new_claim: Claim,
}

impl<'a> Scene<'a> {
    fn stage(tenant: &'a Tenant) -> Result<Scene<'a>> {
        let driver = OwnDriver::install(tenant)?;
        let (old_claim, new_claim) = (driver.claim(json!({}))?, driver.claim(json!({}))?);
        let old = tenant.start_pod("old", old_claim.user())?;
        tenant.cluster.require_unblamed(&old)?;
        Ok(Scene { tenant, driver, old, old_claim, new_claim })
    }

    /// Adds a pod, and requires its diagnosis before the cluster timeout could have given it.
    fn add_waiting_pod(&self, cause: &str, reason: &str) -> Result<(Pod, Value)> {
        let cluster = self.tenant.cluster;
        let (pod, diagnosis) = cluster.in_turn(|| {
            let (pod, added) = (self.tenant.add_pod("new", self.new_claim.user())?, Instant::now());
            let diagnosis = json!({"cause": cause, "severity": "critical", "pods": [pod.json()]});
            cluster.expect_record(diagnosis.clone())?;
            ensure!(added.elapsed() < CLUSTER_TIMEOUT, "{cause} took {:?}", added.elapsed());
            Ok((pod, diagnosis))
        })?;
        require_mention(cluster.expect_warning(&pod, reason)?, &self.driver.name)?;
        let details = json!({"culprit": self.driver.json(), "volumes": [self.new_claim.json()]});
        let incident = cluster.diagnose(&subject(&pod), with(diagnosis, details))?;
        self.tenant.require_waiting(&pod)?;
        ensure!(drivers::calls(&self.new_claim)?.is_empty(), "the driver has begun on the new volume");
        Ok((pod, incident))
    }

    /// Deletes the running pod, and requires that it joins the incident. Gives the incident as it is then.
    fn delete_old_pod(&self, new: &Pod, incident: &Value, reason: &str) -> Result<Value> {
        let (cluster, old) = (self.tenant.cluster, &self.old);
        cluster.api.delete(&old.api_path())?;
        let deleted = Instant::now();
        cluster.expect_warning(old, reason)?;
        // By then a separate incident for the pod would be due.
        std::thread::sleep((CLUSTER_TIMEOUT + CLUSTER_TIMEOUT / 2).saturating_sub(deleted.elapsed()));
        let joined =
            json!({"id": incident["id"], "cause": incident["cause"], "pods": [old.json(), new.json()]});
        let joined = cluster.diagnose(&subject(old), joined)?;
        self.tenant.require_stuck_terminating(old)?;
        ensure!(!guest::mounts_with(&old.uid)?.is_empty(), "the volume is not mounted");
        ensure!(!drivers::calls(&self.old_claim)?.contains(UNPUBLISH), "the driver has begun to unpublish");
        Ok(joined)
    }

    fn expect_recovery(self, new: &Pod, incident: &Value, twin: &Pod) -> Result<()> {
        let cluster = self.tenant.cluster;
        wait::past_backoff("the volume is mounted", || Ok(guest::mounts_with(&new.uid)?.pop()))?;
        self.tenant.ready_pod(&new.name)?;
        self.tenant.wait_until_gone(&self.old)?;
        cluster.expect_recovery(incident)?;
        cluster.require_sole_incident(incident, &[new, &self.old])?;
        cluster.require_unblamed(twin)?;
        self.driver.uninstall(&[new, twin])
    }
}

/// Starts a pod whose driver is healthy.
fn start_twin(tenant: &Tenant) -> Result<Pod> {
    tenant.start_pod("twin", tenant.claim(drivers::disk)?.user())
}

#[test]
fn a_stopped_driver_is_one_incident_for_a_new_pod_and_a_deleted_one() -> Result<()> {
    let tenant = Tenant::new("photos")?;
    let (scene, twin) = (Scene::stage(&tenant)?, start_twin(&tenant)?);

    let stopped = Stopped::find(&scene.driver.finder())?;
    let (new, incident) = scene.add_waiting_pod("driver-unresponsive", "DriverUnresponsive")?;
    require(&incident, json!({"culprit": {"pid": stopped.pid, "comm": "csi-driver"}}))?;
    let resume = format!("kill -CONT {}", stopped.pid);
    ensure!(commands(&incident).contains(&resume.as_str()), "no step is `{resume}`: {incident:#}");

    let incident = scene.delete_old_pod(&new, &incident, "DriverUnresponsive")?;
    tenant.cluster.save_snapshot(&incident, "stopped-driver")?;

    drop(stopped);
    scene.expect_recovery(&new, &incident, &twin)
}

#[test]
fn a_crashing_driver_is_one_incident_for_a_new_pod_and_a_deleted_one() -> Result<()> {
    let tenant = Tenant::new("video")?;
    let (cluster, scene, twin) = (tenant.cluster, Scene::stage(&tenant)?, start_twin(&tenant)?);

    let (driver, exit_code) = (&scene.driver, fastrand::u8(70..100));
    let crash = Obstacle::crash_at_start(&driver.name, exit_code)?;
    guest::run(&format!("kill -KILL $({})", driver.finder()))?;
    let crashed = json!({"name": "driver", "lastState": {"terminated": {"exitCode": exit_code}}});
    let statuses = json!([crashed, {"name": "registrar", "ready": true, "restartCount": 0}]);
    let pods = format!("/api/v1/namespaces/{}/pods", driver.pod.namespace);
    cluster.api.expect(
        &pods,
        json!({"metadata": {"uid": driver.pod.uid}, "status": {"containerStatuses": statuses}}),
    )?;
    let (new, incident) = scene.add_waiting_pod("driver-gone", "DriverGone")?;

    let incident = scene.delete_old_pod(&new, &incident, "DriverGone")?;
    for words in ["restart".to_owned(), format!(" {exit_code}")] {
        require_mention(evidence(&incident, "driver-container"), words)?;
    }
    cluster.save_snapshot(&incident, "crash-loop")?;

    drop(crash);
    driver.replace_pod()?;
    scene.expect_recovery(&new, &incident, &twin)
}

#[test]
fn a_driver_that_is_not_installed_is_critical_although_the_attach_is_not_overdue() -> Result<()> {
    let tenant = Tenant::new("music")?;
    let (cluster, name, twin) = (tenant.cluster, own_driver::random_name(), start_twin(&tenant)?);
    let claim = tenant.claim(|volume| drivers::source(&name, volume, json!({})))?;

    let (pod, added) = (tenant.add_pod("web", claim.user())?, Instant::now());
    let diagnosis = json!({
        "cause": "driver-gone",
        "severity": "critical",
        "culprit": {"driver": name},
        "pods": [pod.json()],
        "volumes": [claim.json()],
    });
    cluster.expect_record(diagnosis.clone())?;
    ensure!(added.elapsed() < 2 * CLUSTER_TIMEOUT, "it took {:?}", added.elapsed());
    require_mention(cluster.expect_warning(&pod, "DriverGone")?, &name)?;
    let incident = cluster.diagnose(&subject(&pod), diagnosis)?;
    cluster.api.expect(ATTACHMENTS, json!({"spec": {"attacher": name}, "status": {"attached": false}}))?;
    ensure!(!guest::run(&format!("ls {REGISTRY}"))?.contains(&name), "the driver has a socket");
    tenant.require_waiting(&pod)?;
    cluster.save_snapshot(&incident, "not-installed")?;

    let driver = OwnDriver::install_as(&tenant, name, true)?;
    wait::slowly("the volume is mounted", || Ok(guest::mounts_with(&pod.uid)?.pop()))?;
    cluster.expect_recovery(&incident)?;
    cluster.require_unblamed(&twin)?;
    driver.uninstall(&[&pod, &twin])
}
