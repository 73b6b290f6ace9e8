//! `report` in a real browser: on a healthy node, during a fault with hostile names, afterwards, and from a bundle.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use mountwatch_tests::kubernetes::isolate_network;
use mountwatch_tests::pattern::{elements, forbid_mention, require_mention};
use mountwatch_tests::{
    Action, Actor, Agent, Fuse, Launch, Node, Pod, PodVolume, Volume, call, names, settings,
};
use serde_json::json;

use crate::report_browser::Browser;
use crate::report_layout as looks;

const DAEMON: &str = "<img src=x>";
const DRIVER: &str = "<script>\u{202e}a";
const DRIVER_AS_SHOWN: &str = r"<script>\xe2\x80\xaea";
const POD: &str = "\"><img src=x onerror=alert(1)>";

/// A FUSE volume, and a driver that will bind it into a pod with `mount`.
struct Stage {
    fuse: Fuse,
    driver: Actor,
    pod: Pod,
    volume: Volume,
    target: PathBuf,
    twin: Pod,
}

#[test]
fn a_browser_shows_an_incident_while_it_lasts_and_afterwards() -> Result<()> {
    isolate_network()?;
    let node = Node::with_lifetime(settings::patience() * 16)?;
    let browser = Browser::start(&node)?;
    let agent = Agent::run(&node)?;
    let stage = Stage::healthy(&node)?;
    let write = |words: &[&str], name: &str| {
        let file = node.directory("out")?.join(name);
        let launch = Launch::new(&node, words).state_dir(&agent.state_dir);
        let finished = launch.argument("--file").argument(&file).finish()?;
        ensure!(finished.code == 0, "{words:?} failed: {finished:#?}");
        Ok(file)
    };

    looks::open(&browser, &write(&["report"], "healthy.html")?)?;
    require_mention(browser.text("h2")?, "Nothing is stuck now")?;
    require_mention(browser.text(".node")?, node.read("/proc/sys/kernel/osrelease")?.trim())?;
    require_mention(browser.text(".node")?, "The running agent")?;
    ensure!(browser.text("article")?.is_empty(), "a healthy node has an incident");

    let helper = stage.hang()?;
    let victims = json!([{"comm": "mount"}, {"comm": DRIVER, "syscall": "statfs"}]);
    let incident = agent.expect_incident(json!({"cause": "fuse-daemon-stopped", "victims": victims}))?;
    let (live, bundle) = (write(&["report"], "live.html")?, write(&["bundle"], "bundle.tar.gz")?);
    stage.fuse.daemon.resume()?;
    agent.expect_recovery(&incident)?;
    agent.expect(json!({"event": "operation", "target": stage.target, "errno": null}))?;
    node.wait_for_proc(helper, "status", "zombie")?;
    agent.terminate()?;
    let past = write(&["report"], "past.html")?;
    let bundled = write(&["report", "--from", &bundle.to_string_lossy()], "bundled.html")?;

    for page in [live, bundled] {
        looks::open(&browser, &page)?;
        stage.require_shown(&browser, helper)?;
        stage.require_open(&browser).with_context(|| page.display().to_string())?;
    }
    looks::open(&browser, &past)?;
    stage.require_shown(&browser, helper)?;
    require_over(&browser)?;
    looks::require_policy(&browser)
}

impl Stage {
    fn healthy(node: &Node) -> Result<Stage> {
        let (volume, pod) =
            (Volume::random(), Pod::named(node, &names::random("team"), POD, &names::uuid())?);
        // It shares the volume, but the bind is not for it.
        Pod::create(node)?.mount_point(node, &volume)?;
        let fuse = Fuse::mount_by(node, node.actor(DAEMON)?, &volume.staging_point(node)?)?;
        let (target, twin) = (pod.mount_point(node, &volume)?, PodVolume::in_memory(node)?.pod);
        Ok(Stage { fuse, driver: node.actor(DRIVER)?, pod, volume, target, twin })
    }

    /// Gives the PID of the helper.
    fn hang(&self) -> Result<i64> {
        self.fuse.daemon.stop()?;
        self.driver.run(call::statfs(&self.fuse.path).on_threads(3))?;
        self.driver.wait_threads_blocked_in(3, Fuse::WAIT)?;
        let [source, target] = [self.fuse.path.join("dir"), self.target.clone()].map(PathBuf::into_os_string);
        self.driver.run(Action::spawn(&["mount".into(), "--bind".into(), source, target]))
    }

    /// What is there whether or not the fault is over.
    fn require_shown(&self, browser: &Browser, helper: i64) -> Result<()> {
        let (daemon, pod) = (&self.fuse.daemon, &self.pod);
        let culprit = format!("{DAEMON} (pid {})", daemon.pid);
        let expected = [
            (".verdict h2", "CRITICAL fuse-daemon-stopped".to_owned()),
            (".culprit", culprit.clone()),
            (".victims", format!("{}/{POD}", pod.namespace)),
            (".link", format!("FUSE connection {}", self.fuse.connection)),
            (".link.cause", format!("{culprit} is stopped by a signal")),
            (".waterfall .label", format!("mount helper pid {helper}, for {}/{POD}", pod.namespace)),
            (".waterfall li", self.target.display().to_string()),
            (".pods li", format!("{POD} UID {}", pod.uid)),
            (".volumes", self.volume.handle.clone()),
            (".evidence", "unread".to_owned()),
            (".remedies", format!("kill -CONT {}", daemon.pid)),
            (
                ".stacks figcaption",
                format!("{DRIVER_AS_SHOWN} (pid {}), 3 threads in statfs", self.driver.pid),
            ),
            (".frames", Fuse::WAIT.to_owned()),
        ];
        for (selector, text) in expected {
            require_mention(browser.text(selector)?, text).context(selector)?;
        }
        forbid_mention(browser.text(".victims")?, DAEMON)?;
        forbid_mention(browser.text("article")?, &self.twin.name)
    }

    fn require_open(&self, browser: &Browser) -> Result<()> {
        require_mention(browser.text(".verdict")?, "Still open")?;
        require_mention(browser.text(".step")?, format!("kill -CONT {}", self.fuse.daemon.pid))?;
        require_mention(browser.text(".waterfall .stuck")?, "no answer to STATFS")?;
        require_mention(browser.text(".stacks")?, "do_signal_stop")?;
        // What is still stuck reaches as far as the incident does.
        let (own, stuck) = (bars(browser, ".own")?, bars(browser, ".stuck")?);
        let is_level = |(left, right): &(f64, f64)| right - left > 5.0 && (right - own[0].1).abs() < 60.0;
        ensure!(own.len() == 1 && stuck.len() >= 3 && stuck.iter().all(is_level), "{own:?} {stuck:?}");
        Ok(())
    }
}

fn require_over(browser: &Browser) -> Result<()> {
    require_mention(browser.text(".verdict")?, "and recovered at")?;
    require_mention(browser.text(".remedies")?, "Do not run these now")?;
    require_mention(browser.text(".waterfall .request")?, "FUSE LOOKUP")?;
    ensure!(browser.text(".step, .stuck")?.is_empty(), "a past incident looks open");
    let (own, requests) = (bars(browser, ".own")?, bars(browser, ".request")?);
    let overlaps = |(left, right): &(f64, f64)| right.min(own[0].1) - left.max(own[0].0) > 5.0;
    ensure!(own.len() == 1 && requests.iter().any(overlaps), "{own:?} {requests:?}");
    Ok(())
}

/// The left and right edges of the waterfall's bars in these rows, in pixels.
fn bars(browser: &Browser, rows: &str) -> Result<Vec<(f64, f64)>> {
    let boxes =
        browser.evaluate(&format!("all('{rows} .bar').map(bar => bar.getBoundingClientRect().toJSON())"))?;
    Ok(elements(&boxes).iter().filter_map(|each| each["left"].as_f64().zip(each["right"].as_f64())).collect())
}
