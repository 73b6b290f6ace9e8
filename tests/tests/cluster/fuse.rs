//! A FUSE daemon in a pod of its own hangs, and takes its CSI driver with it.

use anyhow::{Result, ensure};
use mountwatch_tests::kubernetes::NODE;
use mountwatch_tests::pattern::{forbid_mention, require, require_mention, with};
use mountwatch_tests::{Fuse, Pod, names, wait};
use serde_json::json;

use crate::drivers::{self, DAEMONS, MOUNT_POD};
use crate::guest::{self, Stopped};
use crate::plugin::subject;
use crate::tenant::{Claim, Tenant, pod_spec};

struct Daemon {
    pod: Pod,
    /// The name of its mount point.
    name: String,
}

impl Daemon {
    fn start(operator: &Tenant) -> Result<Daemon> {
        let name = names::random("fs");
        let container = json!({
            "name": "daemon",
            "command": ["/bin/sh", "-c", format!("mkdir /out/{name} && exec /bin/bindfs -f /store /out/{name}")],
            "securityContext": {"privileged": true},
            "volumeMounts": [
                {"name": "out", "mountPath": "/out", "mountPropagation": "Bidirectional"},
                {"name": "store", "mountPath": "/store"},
            ],
        });
        let out = json!({"path": format!("{DAEMONS}/{name}"), "type": "DirectoryOrCreate"});
        let volumes = json!([{"name": "out", "hostPath": out}, {"name": "store", "emptyDir": {}}]);
        let pod = operator.start_pod("daemon", pod_spec(container, volumes))?;
        wait::slowly("the daemon has mounted", || Ok(guest::mounts_with(&name)?.pop()))?;
        Ok(Daemon { pod, name })
    }

    fn claim(&self, tenant: &Tenant) -> Result<Claim> {
        let attributes = json!({"source": format!("{DAEMONS}/{0}/{0}", self.name)});
        tenant.claim(|volume| json!({"csi": {"driver": MOUNT_POD, "volumeHandle": volume, "volumeAttributes": attributes}}))
    }

    fn stop(&self) -> Result<Stopped> {
        Stopped::find(&format!("pgrep --full '^/bin/bindfs .*{}'", self.name))
    }
}

fn start_reader(tenant: &Tenant, prefix: &str, claim: &Claim) -> Result<Pod> {
    let mut spec = claim.user();
    spec["containers"][0]["command"] =
        json!(["/bin/sh", "-c", "while sleep 3; do stat -f /data >/dev/null; done"]);
    tenant.start_pod(prefix, spec)
}

#[test]
fn a_hung_daemon_blocks_its_driver_and_so_a_pod_with_another_volume() -> Result<()> {
    let tenant = Tenant::new("lab")?;
    let (cluster, operator) = (tenant.cluster, tenant.neighbour("mounts")?);
    let (daemon, healthy) = (Daemon::start(&operator)?, Daemon::start(&operator)?);
    let (claim, further_claim) = (daemon.claim(&tenant)?, healthy.claim(&tenant)?);
    let twin = start_reader(&tenant, "twin", &healthy.claim(&tenant)?)?;
    let reader = start_reader(&tenant, "reader", &claim)?;

    let stopped = daemon.stop()?;
    // Kubelet asks the driver for the volume's statistics.
    guest::wait_blocked_in("csi-driver", Fuse::WAIT)?;
    let further = tenant.add_pod("further", further_claim.user())?;

    require_mention(cluster.expect_warning(&reader, "FuseDaemonStopped")?, "Culprit: ")?;
    let hang = cluster.diagnose(
        &subject(&reader),
        json!({
            "cause": "fuse-daemon-stopped",
            "severity": "critical",
            "culprit": {"pid": stopped.pid, "comm": "bindfs", "pod": daemon.pod.json(), "container": "daemon"},
            "blocked": ["driver"],
            "victims": [
                {"pod": reader.json(), "container": "app"},
                {"pod": {"namespace": drivers::NAMESPACE}, "container": "driver", "syscall": "statfs"},
            ],
            "volumes": [with(claim.json(), json!({"driver": MOUNT_POD}))],
        }),
    )?;
    require_mention(cluster.why_text(&[&subject(&reader)], 1)?, &daemon.pod.name)?;
    let report = json!({"source": "agent", "incidents": [{"id": hang["id"]}]});
    require(
        &cluster.why(&[&subject(&reader), "--live"], 1)?,
        json!({"live": [{"node": NODE, "report": report}]}),
    )?;

    cluster.expect_warning(&further, "DriverUnresponsive")?;
    let wait = cluster.diagnose(
        &subject(&further),
        json!({
            "cause": "driver-unresponsive",
            "pods": [further.json()],
            "volumes": [further_claim.json()],
            "culprit": {"driver": MOUNT_POD},
            "related": [hang["id"]],
            "evidence": [{"kind": "blocked-by"}],
        }),
    )?;
    tenant.require_waiting(&further)?;
    ensure!(drivers::calls(&further_claim)?.is_empty(), "the driver has begun on the further pod's volume");
    let both = json!([{"cause": hang["cause"], "culprit": hang["culprit"]}, {"cause": wait["cause"], "pods": wait["pods"]}]);
    require(&cluster.diagnose_bundle(&subject(&reader))?, json!({"incidents": both}))?;
    cluster.save_snapshot(&wait, "blocked-driver")?;

    drop(stopped);
    tenant.ready_pod(&further.name)?;
    [&hang, &wait].into_iter().try_for_each(|incident| cluster.expect_recovery(incident))?;
    for pod in [&reader, &further] {
        let events = json!(cluster.events_about(&pod.uid)?);
        [&daemon.pod.name, &daemon.pod.namespace, &daemon.pod.uid]
            .iter()
            .try_for_each(|secret| forbid_mention(&events, secret))?;
    }
    cluster.require_unblamed(&twin)?;
    cluster.require_unblamed(&healthy.pod)
}
