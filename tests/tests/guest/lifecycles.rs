//! Healthy volumes are staged, published, used by real runc containers and torn down, and raise no incident.

use std::path::{Path, PathBuf};
use std::{fs, thread};

use anyhow::{Result, anyhow, ensure};
use mountwatch_tests::{Actor, Agent, Disk, Fuse, Node, PodVolume, Volume, call, names, settings};
use serde_json::{Value, json};

/// Two, so that each container starts with copies of volumes that are about to be unmounted.
const PODS_AT_ONCE: usize = 2;

/// A CSI driver with one disk, which it gives to one pod after another.
struct Driver<'a> {
    node: &'a Node,
    process: Actor,
    disk: Disk,
    bundle: PathBuf,
}

impl<'a> Driver<'a> {
    fn start(node: &'a Node) -> Result<Driver<'a>> {
        let bundle = node.directory("bundle")?;
        let rootfs = node.mkdir(bundle.join("rootfs"))?;
        node.run(&["cp", "/bin/busybox", &rootfs.to_string_lossy()])?;
        let process = node.container(&names::random("csi"), libc::MS_SHARED)?;
        Ok(Driver { node, process, disk: Disk::in_memory(node)?, bundle })
    }

    /// One pod's life. Every fourth has a FUSE volume in place of the disk.
    fn serve_pod(&self, number: usize) -> Result<()> {
        let (node, volume) = (self.node, Volume::random());
        let (site, staging) = (PodVolume::of(node, &volume)?, volume.staging_point(node)?);
        let token = site.pod.directory(node, "volumes/kubernetes.io~projected/token")?;
        let fuse = number.is_multiple_of(4).then(|| Fuse::mount(node, &staging)).transpose()?;
        if fuse.is_none() {
            self.process.run(self.disk.mounting(&staging))?;
            fs::write(node.outside(staging.join("file")), &site.pod.uid)?;
        }
        self.process.run(call::bind(&staging, &site.path))?;
        node.init().run(call::mount_tmpfs(&token))?;

        let seen = self.run_container(&site, &token)?;
        // Not read from the volume: the other driver's next child would inherit the descriptor, and keep it busy.
        let stored =
            fuse.as_ref().map_or(Ok(site.pod.uid.clone()), |fuse| node.read(fuse.backing.join("file")))?;
        ensure!(seen == stored, "the container was not given its volume: {seen}");

        node.init().run(call::umount(&token, 0))?;
        self.process.run(call::umount(&site.path, 0).then(call::umount(&staging, 0)))?;
        fuse.map(|fuse| fuse.daemon.kill()).transpose()?;
        Ok(fs::remove_dir_all(node.outside(site.pod.directory(node, "")?))?)
    }

    /// Gives what the container reads from its volume.
    fn run_container(&self, site: &PodVolume, token: &Path) -> Result<String> {
        let id = names::hex(64);
        fs::write(
            self.node.outside(self.bundle.join("config.json")),
            specification(site, token, &id).to_string(),
        )?;
        self.node.run(&["runc", "run", "--bundle", &self.bundle.to_string_lossy(), &id])
    }
}

/// The mounts and masked paths are those that a container runtime asks of runc, in brief.
fn specification(site: &PodVolume, token: &Path, id: &str) -> Value {
    json!({
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs", "readonly": true},
        "process": {"cwd": "/data", "args": ["/busybox", "cat", "file"], "user": {"uid": 0, "gid": 0}},
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["nosuid", "mode=755"]},
            {"destination": "/dev/pts", "type": "devpts", "source": "devpts", "options": ["newinstance"]},
            {"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["ro"]},
            {"destination": "/data", "type": "bind", "source": site.path, "options": ["rbind", "rprivate"]},
            {"destination": "/token", "type": "bind", "source": token, "options": ["rbind", "rprivate", "ro"]},
        ],
        "linux": {
            "cgroupsPath": format!("/kubepods/besteffort/pod{}/{id}", site.pod.uid),
            "namespaces": [{"type": "mount"}, {"type": "pid"}],
            "maskedPaths": ["/proc/kcore", "/proc/absent", "/sys/firmware"],
            "readonlyPaths": ["/proc/sys", "/proc/absent"],
        },
    })
}

fn live_through(lifecycles: usize) -> Result<()> {
    settings::guest()?;
    let node = Node::with_lifetime(settings::patience() * lifecycles as u32 / 5)?;
    node.share_kubelet_root()?;
    // Formatting a disk, or a first mount that loads a module, can outlast the timeout on a busy machine, which the
    // agent would rightly say. So one pod of each kind comes before it.
    let drivers = (0..PODS_AT_ONCE).map(|_| Driver::start(&node)).collect::<Result<Vec<_>>>()?;
    (0..2).try_for_each(|number| drivers[0].serve_pod(number))?;
    let agent = Agent::run(&node)?;

    thread::scope(|scope| {
        let serve =
            |driver: &Driver| (0..lifecycles / PODS_AT_ONCE).try_for_each(|number| driver.serve_pod(number));
        let threads: Vec<_> = drivers.iter().map(|driver| scope.spawn(move || serve(driver))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| anyhow!("a driver panicked"))?)
    })?;

    agent.expect_quiet()?;
    agent.expect_none(json!({"event": "incident"}))?;
    // Silence counts only if the agent was watching.
    agent.expect_none(json!({"event": "lost"}))?;
    let torn_down = json!({"event": "operation", "syscall": "umount2", "errno": null, "pod": {}, "volume": {"plugin": "csi"}});
    let unpublished = agent.events(torn_down)?.len();
    ensure!(unpublished == lifecycles, "{unpublished} volumes were seen to go\n{}", agent.transcript());
    agent.why(&node).answer(0).map(drop)
}

#[test]
fn a_hundred_pods_come_and_go() -> Result<()> {
    live_through(100)
}

#[test]
#[ignore = "takes long under emulation: `cargo xtask long` runs it"]
fn a_thousand_pods_come_and_go() -> Result<()> {
    live_through(1_000)
}
