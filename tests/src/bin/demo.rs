//! Stages a stuck CSI volume on a throwaway node, and relays what the real agent prints about it.

use std::env;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mountwatch_tests::{Action, Actor, Agent, Fuse, Launch, Node, Pod, Volume, call, names, settings};

const TIMEOUT: Duration = Duration::from_secs(2);
const BLOCKED_THREADS: usize = 12;
const ZOMBIES: u64 = 6;

fn main() -> Result<()> {
    // The node's PID 1 undoes everything when this process ends, whether by an error or by Ctrl-C.
    let mut node = Node::start()?;
    // Short paths keep the output readable.
    node.kubelet_root = node.mkdir("/run/kubelet")?;
    say("Starting `mountwatch run --show-traces --timeout 2s` in private PID and mount namespaces.");
    let mut relay = Relay::start(&node)?;

    say("A FUSE daemon serves a volume, and its CSI driver binds it into pod shop/web-0.");
    let scene = Scene::healthy(&node)?;
    relay.until("web-0")?;

    say(&format!(
        "The daemon gets SIGSTOP. The driver then hangs in mount(2) for web-1, in a child `mount -o bind`\n   \
         for web-2, and in {BLOCKED_THREADS} threads that ask for web-0's volume stats. It stops reaping its children."
    ));
    scene.hang(&node)?;
    relay.until("fuse-daemon-stopped")?;
    // Waiters that make no mount call are found by a sweep, up to two seconds after the others.
    relay.during(Duration::from_secs(2));

    say("The daemon gets SIGCONT.");
    scene.fuse.daemon.resume()?;
    relay.until("recovered")?;

    say("The agent gets SIGTERM, and flushes its traces.");
    relay.finish()
}

/// The demo's own lines are marked; every other line is the agent's.
fn say(step: &str) {
    println!("\n## {step}");
}

struct Scene {
    volume: Volume,
    fuse: Fuse,
    driver: Actor,
    first_pod: PathBuf,
}

impl Scene {
    fn healthy(node: &Node) -> Result<Scene> {
        let volume =
            Volume { name: "pvc-media".into(), driver: "csi.juicefs.com".into(), handle: "media".into() };
        let fuse = Fuse::mount_by(node, node.actor("juicefs")?, &volume.old_staging_point(node)?)?;
        let driver = node.actor("juicefs-csi")?;
        let first_pod = new_pod(node, "web-0", &volume)?;
        driver.run(call::bind(&fuse.path.join("dir"), &first_pod))?;
        Ok(Scene { volume, fuse, driver, first_pod })
    }

    fn hang(&self, node: &Node) -> Result<()> {
        let source = self.fuse.path.join("dir");
        let (second_pod, third_pod) =
            (new_pod(node, "web-1", &self.volume)?, new_pod(node, "web-2", &self.volume)?);
        let mount =
            [OsStr::new("mount"), "-o".as_ref(), "bind".as_ref(), source.as_ref(), third_pod.as_ref()];

        self.fuse.daemon.stop()?;
        self.driver.run(call::statfs(&self.first_pod).on_threads(BLOCKED_THREADS))?;
        self.driver.run(call::bind(&source, &second_pod).on_threads(1))?;
        self.driver.wait_threads_blocked_in(BLOCKED_THREADS + 1, Fuse::WAIT)?;
        self.driver.run(Action::spawn(&["true"]).times(ZOMBIES))?;
        self.driver.run(Action::spawn(&mount)).map(drop)
    }
}

/// Returns the new pod's mount point for the volume.
fn new_pod(node: &Node, name: &str, volume: &Volume) -> Result<PathBuf> {
    Pod::named(node, "shop", name, &names::uuid())?.mount_point(node, volume)
}

/// Copies the agent's output to the terminal as it comes.
struct Relay {
    agent: Agent,
    lines_shown: usize,
}

impl Relay {
    fn start(node: &Node) -> Result<Relay> {
        let mut launch = Launch::new(node, &["run", "--show-traces"]).text().timeout(TIMEOUT);
        for (name, value) in env::vars_os() {
            if let (Some(name), Some(value)) = (name.to_str(), value.to_str())
                && name.starts_with("OTEL_")
            {
                launch = launch.env(name, value);
            }
        }
        let mut relay = Relay { agent: launch.start()?, lines_shown: 0 };
        // The first line comes once the probes are attached.
        relay.until("")?;
        Ok(relay)
    }

    fn until(&mut self, text: &str) -> Result<()> {
        let deadline = Instant::now() + settings::patience();
        loop {
            let line = self.next(deadline).with_context(|| {
                format!(
                    "the agent did not print what the demo expects. Its log:\n{}",
                    self.agent.stderr.text()
                )
            })?;
            if line.contains(text) {
                // The rest of the record follows at once.
                self.during(Duration::from_millis(200));
                return Ok(());
            }
        }
    }

    fn during(&mut self, period: Duration) {
        let deadline = Instant::now() + period;
        while self.next(deadline).is_some() {}
    }

    fn finish(mut self) -> Result<()> {
        let finished = self.agent.terminate()?;
        self.during(Duration::ZERO);
        // Show the agent's warnings, such as a failed export.
        for line in finished.stderr.lines().filter(|line| line.contains("warn:") || line.contains("error:")) {
            eprintln!("{line}");
        }
        Ok(())
    }

    fn next(&mut self, deadline: Instant) -> Option<String> {
        let (_, line) = self.agent.stdout.wait_for(self.lines_shown, deadline)?;
        self.lines_shown += 1;
        println!("{line}");
        Some(line)
    }
}
