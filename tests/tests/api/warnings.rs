//! A Warning on a pod is called off when its fault is over, however that comes about.

use anyhow::{Result, ensure};
use mountwatch_tests::kubernetes::paths::AGENTS_EVENTS;
use mountwatch_tests::pattern::with;
use mountwatch_tests::{Fuse, Opcode, Reaction, call, settings};
use serde_json::{Value, json};

use crate::site::{Site, Tenant};

fn event(tenant: &Tenant, incident: &Value, reason: &str) -> Value {
    let metadata = json!({"annotations": {"mountwatch/incident": incident["id"]}});
    json!({"metadata": metadata, "reason": reason, "regarding": tenant.site.pod.json()})
}

#[test]
fn a_fault_that_ends_between_two_agents_is_called_off_and_one_that_lasts_is_not() -> Result<()> {
    let site = Site::start("restart")?;
    let (api, first) = (&site.control_plane.api, site.start_agent()?);
    let stage = || {
        let tenant = site.add_tenant(|_| ())?;
        let hang = site.hang(&tenant)?;
        let incident = first.expect_incident(with(hang.diagnosis(), tenant.names()))?;
        api.expect(AGENTS_EVENTS, event(&tenant, &incident, "FuseDaemonStopped"))?;
        anyhow::Ok((hang, event(&tenant, &incident, "VolumeRecovered")))
    };
    let ((ending, has_ended), (lasting, lasts_no_more)) = (stage()?, stage()?);

    first.terminate()?;
    ending.release()?;
    ensure!(api.list(AGENTS_EVENTS, &has_ended)?.is_empty(), "the first agent has called it off");
    let _second = site.launch().state_dir(&first.state_dir).start()?;
    api.expect(AGENTS_EVENTS, has_ended)?;
    ensure!(api.list(AGENTS_EVENTS, &lasts_no_more)?.is_empty(), "a fault that lasts is called off");

    lasting.release()?;
    api.expect(AGENTS_EVENTS, lasts_no_more).map(drop)
}

#[test]
fn a_fault_that_turns_into_slow_work_is_called_off() -> Result<()> {
    let site = Site::start("slow-work")?;
    let (api, tenant, agent) = (&site.control_plane.api, site.add_tenant(|_| ())?, site.start_agent()?);
    let (fuse, app) = (site.put_on_fuse(&tenant)?, site.node.actor("app")?);
    let file = app.run(call::open(&fuse.file(), libc::O_WRONLY))?;
    fuse.react(Opcode::Fsync, Reaction::Upload(settings::patience() * 8))?;
    app.hang(call::write(file, 4096).then(call::fsync(file)), Fuse::WAIT)?;

    fuse.daemon.stop()?;
    let incident = agent.expect_incident(with(tenant.names(), json!({"cause": "fuse-daemon-stopped"})))?;
    api.expect(AGENTS_EVENTS, event(&tenant, &incident, "FuseDaemonStopped"))?;
    agent.skip_seen();

    fuse.daemon.resume()?;
    agent.expect_incident(json!({"id": incident["id"], "severity": "info"}))?;
    api.expect(AGENTS_EVENTS, event(&tenant, &incident, "VolumeRecovered"))?;
    agent.expect_none(json!({"id": incident["id"], "state": "closed"}))
}
