//! The Lease vouches for an agent only while that agent looks.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mountwatch_tests::kubernetes::paths::agents_lease;
use mountwatch_tests::{syscall, wait};

use crate::site::Site;

const STALLED_AFTER: Duration = Duration::from_secs(35);
const LONGEST_HEARTBEAT: Duration = Duration::from_secs(165);

#[test]
#[ignore = "waits for a heartbeat that does not come"]
fn an_agent_that_has_stalled_stops_renewing_it() -> Result<()> {
    let site = Site::start("stalled")?;
    let (node, agent) = (&site.node, site.start_agent()?);
    let renewed =
        || Ok(site.control_plane.api.find(&agents_lease())?.map(|lease| lease["spec"]["renewTime"].clone()));
    wait::slowly("the agent has a Lease", renewed)?;

    let is_investigator =
        |tid: &u32| node.read(format!("/proc/{tid}/comm")).is_ok_and(|name| name.trim() == "investigate");
    let threads = node.ids_in(&format!("/proc/{}/task", agent.pid))?;
    let (thread, debugger) =
        (threads.into_iter().find(is_investigator).context("no investigator")?, node.actor("gdb")?);
    let trace = |request| debugger.run(syscall!(libc::SYS_ptrace, request, thread, 0, 0));
    trace(libc::PTRACE_SEIZE)?;
    trace(libc::PTRACE_INTERRUPT)?;
    node.wait_for_proc(thread, "status", "tracing stop")?;
    sleep(STALLED_AFTER);
    let last = renewed()?;
    sleep(LONGEST_HEARTBEAT);
    ensure!(renewed()? == last, "the Lease was renewed");

    trace(libc::PTRACE_DETACH)?;
    wait::slowly("it is renewed again", || Ok((renewed()? != last).then_some(())))
}
