//! Stages a stuck CSI volume on a throwaway node, and relays what the real agent prints about it.

use std::env;
use std::ffi::OsStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mountwatch_tests::grpc::Handling;
use mountwatch_tests::{
    Action, Actor, Agent, Driver, Fuse, Launch, Node, Pod, PodVolume, Volume, call, names, settings,
};

const TIMEOUT: Duration = Duration::from_secs(2);
const BLOCKED_THREADS: usize = 12;
const ZOMBIES: u64 = 6;

fn main() -> Result<()> {
    // The node's PID 1 undoes everything when this process ends, whether by an error or by Ctrl-C.
    let mut node = Node::start()?;
    // Short paths keep the output readable.
    node.kubelet_root = node.mkdir("/run/kubelet")?;
    let driver = Driver::serve(&node, node.actor("juicefs-csi")?, "csi.juicefs.com")?;
    say("Starting `mountwatch run --show-traces --timeout 2s` in private PID and mount namespaces.");
    let mut relay = Relay::start(&node)?;

    say("A FUSE daemon serves a volume, and kubelet has its CSI driver bind it into pod shop/web-0.");
    let scene = Scene::healthy(&node, driver)?;
    relay.until("web-0")?;

    say(&format!(
        "The daemon gets SIGSTOP, and kubelet calls the driver for two more pods. The driver then hangs in\n   \
         mount(2) for web-1, in a child `mount -o bind` for web-2, and in {BLOCKED_THREADS} threads that ask for web-0's\n   \
         volume stats. It stops reaping its children."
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
    kubelet: Actor,
    driver: Driver,
    first: PodVolume,
}

impl Scene {
    fn healthy(node: &Node, driver: Driver) -> Result<Scene> {
        let volume = Volume { name: "pvc-media".into(), driver: driver.name.clone(), handle: "media".into() };
        let fuse = Fuse::mount_by(node, node.actor("juicefs")?, &volume.old_staging_point(node)?)?;
        let (kubelet, first) = (node.actor("kubelet")?, new_pod(node, "web-0", &volume)?);
        let scene = Scene { volume, fuse, kubelet, driver, first };
        let bind = call::bind(&scene.fuse.path.join("dir"), &scene.first.path);
        scene.kubelet.run(scene.publish(&scene.first, bind)?)?;
        Ok(scene)
    }

    fn hang(&self, node: &Node) -> Result<()> {
        let source = self.fuse.path.join("dir");
        let (second, third) = (new_pod(node, "web-1", &self.volume)?, new_pod(node, "web-2", &self.volume)?);
        let mount =
            [OsStr::new("mount"), "-o".as_ref(), "bind".as_ref(), source.as_ref(), third.path.as_ref()];

        self.fuse.daemon.stop()?;
        self.driver.run(Action::spawn(&["true"]).times(ZOMBIES))?;
        self.driver.run(call::statfs(&self.first.path).on_threads(BLOCKED_THREADS))?;
        self.kubelet.run(self.publish(&second, call::bind(&source, &second.path))?.on_threads(1))?;
        self.driver.wait_threads_blocked_in(BLOCKED_THREADS + 1, Fuse::WAIT)?;
        self.kubelet.run(self.publish(&third, Action::run(&mount))?.on_threads(1)).map(drop)
    }

    /// Tells the driver how to mount the volume for this pod, and returns kubelet's call for it.
    fn publish(&self, site: &PodVolume, mount: Action) -> Result<Action> {
        self.driver.handle(&site.pod.uid, Handling::perform(mount))?;
        Ok(self.driver.attempt(&self.driver.publish(site)))
    }
}

fn new_pod(node: &Node, name: &str, volume: &Volume) -> Result<PodVolume> {
    let pod = Pod::named(node, "shop", name, &names::uuid())?;
    Ok(PodVolume { path: pod.mount_point(node, volume)?, pod, volume: volume.clone() })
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
