//! Measures what the CSI probe costs other sockets, and what routine calls cost the agent.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mountwatch_tests::grpc::Transport;
use mountwatch_tests::{Action, Actor, Agent, Driver, Launch, Node, call};
use serde_json::json;

use crate::cost::share_a_core;
use crate::idle::cpu_time;
use crate::report::{Table, spread};
use crate::tracer::TIMEOUT;

const ROUNDS: usize = 21;
const BATCHES: usize = 100;
const EXCHANGES: u32 = 500;
const MESSAGE: [u8; 64] = [b'x'; 64];
const TRANSPORTS: [(&str, Transport); 2] =
    [("TCP on loopback", Transport::LoopbackTcp), ("Unix socket pair", Transport::SocketPair)];

const VOLUMES: u32 = 250;
/// Kubelet asks for each volume's stats once in this time.
const STATS_PERIOD: Duration = Duration::from_secs(60);
/// Each window is a whole multiple of the period of each of the agent's regular jobs.
const WINDOW: Duration = Duration::from_secs(20);
const WINDOWS: usize = 3;

pub fn measure() -> Result<String> {
    Ok(format!("{}\n{}", other_sockets()?, stats_calls()?))
}

fn agent_with(node: &Node, csi: &str) -> Result<Agent> {
    let agent = Launch::new(node, &["run", "--listen=127.0.0.1:0", "--csi", csi]).timeout(TIMEOUT).start()?;
    let ready = agent.expect(json!({"event": "ready"}))?;
    ensure!((ready["probes"]["csi"] == "off") == (csi == "off"), "`--csi {csi}` gave {ready}");
    Ok(agent)
}

fn other_sockets() -> Result<Table> {
    let node = Node::with_lifetime(Duration::from_secs(600))?;
    let caller = node.actor("caller")?;
    share_a_core(&[&caller])?;
    let mut rounds = Vec::new();
    for number in 0..ROUNDS {
        // The second run with `off` shows the noise. The order rotates, so that drift favours no run.
        let mut round = [[0.0; TRANSPORTS.len()]; 3];
        for (run, csi) in ["off", "auto", "off"].into_iter().enumerate().cycle().skip(number).take(3) {
            let agent = agent_with(&node, csi)?;
            round[run] = fastest_exchanges(&caller)?;
            agent.terminate()?;
        }
        rounds.push(round);
    }
    let mut table = Table::new(&[
        "A write and a read",
        "`--csi off`, ns",
        "`--csi auto`, ratio",
        "`--csi off` again, ratio",
    ]);
    for (index, (name, _)) in TRANSPORTS.iter().enumerate() {
        let ratio = |run: usize| spread(rounds.iter().map(|round| round[run][index] / round[0][index]), 3);
        table.row(name, &[spread(rounds.iter().map(|round| round[0][index]), 0), ratio(1), ratio(2)]);
    }
    Ok(table)
}

/// Returns the nanoseconds for each transport. Other work only adds time, so the fastest batch counts.
fn fastest_exchanges(caller: &Actor) -> Result<[f64; TRANSPORTS.len()]> {
    let mut fastest = [f64::INFINITY; TRANSPORTS.len()];
    for _ in 0..BATCHES {
        for (least, (_, transport)) in fastest.iter_mut().zip(TRANSPORTS) {
            let batch = caller.run(Action::Exchange(transport, MESSAGE.into(), EXCHANGES))?;
            *least = least.min(batch as f64 / f64::from(EXCHANGES));
        }
    }
    Ok(fastest)
}

fn stats_calls() -> Result<Table> {
    let node = Node::with_lifetime(Duration::from_secs(600))?;
    let (kubelet, driver) = (node.actor("kubelet")?, Driver::start(&node)?);
    let mut attempts = Vec::new();
    for _ in 0..VOLUMES {
        let site = driver.site(&node)?;
        node.init().run(call::mount_tmpfs(&site.path))?;
        attempts.push(driver.attempt(&driver.stats(&site)));
    }
    // Both agents run at once, so they share the same windows.
    let agents = [agent_with(&node, "off")?, agent_with(&node, "auto")?];
    attempts.iter().try_for_each(|attempt| kubelet.run(attempt.clone()).map(drop))?;
    sleep(WINDOW / 2);

    let (mut idle, mut busy, mut attempts) = (Vec::new(), Vec::new(), attempts.iter().cycle());
    for _ in 0..WINDOWS {
        idle.push(shares_of_a_core(&agents, || Ok(()))?);
        busy.push(shares_of_a_core(&agents, || {
            attempts.next().map_or(Ok(()), |attempt| kubelet.run(attempt.clone()).map(drop))
        })?);
    }
    agents[1].expect_none(json!({"event": "lost"}))?;
    agents[1].expect_none(json!({"event": "incident"}))?;

    let mut table =
        Table::new(&["CPU of `run`, % of a core", "`--csi off`", "`--csi auto`", "Difference", "Ratio"]);
    for (name, shares) in [("Idle", idle), ("Stats calls for 250 volumes", busy)] {
        let column = |figure: fn(&[f64; 2]) -> f64| spread(shares.iter().map(figure), 3);
        let (off, on) = (column(|[off, _]| *off), column(|[_, on]| *on));
        table.row(name, &[off, on, column(|[off, on]| on - off), column(|[off, on]| on / off)]);
    }
    Ok(table)
}

/// Measures one window, in which `work` is done at the pace of the stats calls.
fn shares_of_a_core(agents: &[Agent; 2], mut work: impl FnMut() -> Result<()>) -> Result<[f64; 2]> {
    let times = || anyhow::Ok([cpu_time(&agents[0])?, cpu_time(&agents[1])?]);
    let (start, before) = (Instant::now(), times()?);
    for due in (1..).map(|count| STATS_PERIOD * count / VOLUMES).take_while(|due| *due < WINDOW) {
        sleep(due.saturating_sub(start.elapsed()));
        work()?;
    }
    sleep(WINDOW.saturating_sub(start.elapsed()));
    let (after, elapsed) = (times()?, start.elapsed());
    Ok([0, 1].map(|agent| (after[agent] - before[agent]).div_duration_f64(elapsed) * 100.0))
}
