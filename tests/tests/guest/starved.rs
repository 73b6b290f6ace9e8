//! A daemon that its cgroup starves is reported with the limit, and one that is only near a limit is not.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use mountwatch_tests::pattern::{commands, evidence, forbid_mention, require_mention, with};
use mountwatch_tests::{Action, Disk, Fuse, Hang, Node, Opcode, Pod, Reaction, Scene, call, syscall};
use serde_json::{Value, json};

use crate::cgroups::put_in_pod;
use crate::{guest_node, guest_scene};

/// A limit, and whether it is on the pod's cgroup rather than on the container's.
struct Limit {
    file: &'static str,
    value: &'static str,
    is_on_pod: bool,
}

impl Limit {
    fn apply(&self, node: &Node, fuse: &Fuse) -> Result<(Pod, PathBuf)> {
        let (pod, container) = put_in_pod(node, &fuse.daemon)?;
        let file =
            if self.is_on_pod { container.with_file_name(self.file) } else { container.join(self.file) };
        fs::write(&file, self.value)?;
        Ok((pod, file))
    }
}

fn after(work: Action) -> Reaction {
    Reaction::After(Box::new(work))
}

/// Repeats the work until `flag` exists.
fn until(flag: &Path, work: Action) -> Action {
    Action::Retry(Duration::ZERO, Box::new(work.then(call::stat(flag))))
}

/// `work` gives what the daemon does before it answers. It must end once the limit is lifted and its flag exists.
fn starve(
    node: Node,
    name: &str,
    limit: Limit,
    words: &str,
    work: impl FnOnce(&Fuse, &Path) -> Result<Action>,
) -> Result<()> {
    let mut scene = Scene::on(node, Hang::stopped)?;
    let twin = scene.fuse_twin()?;
    let node = &scene.node;
    limit.apply(node, &twin)?;
    let (flag, mut limited) = (node.directory("flag")?.join("raised"), None);
    let hang = Hang::stage(node, "fuse-daemon-unresponsive", |fuse| {
        fuse.react(Opcode::Statfs, after(work(fuse, &flag)?))?;
        limited = Some(limit.apply(node, fuse)?);
        Ok(())
    })?;
    let (pod, file) = limited.context("no limit was set")?;

    let starved = json!({"evidence": [{"kind": "starved"}]});
    let incident = scene.diagnose(name, with(hang.diagnosis(), starved))?;
    require_mention(&incident["summary"], format!("{words} of pod {}/{}", pod.namespace, pod.name))?;
    require_mention(evidence(&incident, "starved"), limit.file)?;
    require_mention(commands(&incident)[0], limit.file)?;
    require_mention(commands(&incident)[1], file.display())?;

    fs::write(file, "max")?;
    scene.node.mkdir(flag)?;
    hang.victim.finish()?;
    scene.agent.expect_recovery(&incident).map(drop)
}

#[test]
fn a_daemon_held_back_by_memory_high_is_starved() -> Result<()> {
    let limit = Limit { file: "memory.high", value: "8M", is_on_pod: false };
    starve(guest_node()?, "memory-high", limit, "memory at the 8 MiB limit", |fuse, _| {
        Ok(call::read(fuse.daemon.run(call::open(Path::new("/dev/zero"), libc::O_RDONLY))?, 64 << 20))
    })
}

#[test]
fn a_daemon_that_thrashes_at_its_pods_memory_max_is_starved_and_not_progressing() -> Result<()> {
    const SIZE: i64 = 24 << 20;
    let limit = Limit { file: "memory.max", value: "8M", is_on_pod: true };
    // Under emulation, loading ext4 takes long enough to be an incident, so it comes before the agent.
    let node = guest_node()?;
    let cache = node.directory("cache")?;
    Disk::in_memory(&node)?.mount(&node, &cache)?;
    starve(node, "memory-max", limit, "memory at the 8 MiB limit", |fuse, flag| {
        let daemon = &fuse.daemon;
        let file = daemon.run(call::create(&cache.join("index")))?;
        daemon.run(syscall!(libc::SYS_ftruncate, file, SIZE))?;
        let start =
            daemon.run(syscall!(libc::SYS_mmap, 0, SIZE, libc::PROT_READ, libc::MAP_SHARED, file, 0))?;
        // The reads look like a transfer of data.
        let zeros = daemon.run(call::open(Path::new("/dev/zero"), libc::O_RDONLY))?;
        let touch = |offset| Action::Touch(start + offset).then(call::read(zeros, 16 << 10));
        Ok(until(flag, Action::Sequence((0..SIZE).step_by(128 << 10).map(touch).collect())))
    })
}

#[test]
fn a_daemon_throttled_by_its_cpu_quota_is_starved() -> Result<()> {
    let limit = Limit { file: "cpu.max", value: "5000 100000", is_on_pod: false };
    starve(guest_node()?, "cpu", limit, "throttled by the 50m limit", |_, flag| {
        Ok(until(flag, Action::Sequence(Vec::new())))
    })
}

#[test]
fn a_daemon_out_of_pids_is_starved() -> Result<()> {
    let limit = Limit { file: "pids.max", value: "2", is_on_pod: true };
    starve(guest_node()?, "pids", limit, "the limit of 2 tasks", |_, _| {
        Ok(Action::Retry(Duration::from_millis(200), Box::new(Action::Sleep(Duration::ZERO).on_threads(1))))
    })
}

#[test]
fn a_daemon_that_hangs_near_its_limits_is_not_starved() -> Result<()> {
    let mut scene = guest_scene()?;
    let node = &scene.node;
    let hang = Hang::stage(node, "fuse-daemon-unresponsive", |fuse| {
        let (_, container) = put_in_pod(node, &fuse.daemon)?;
        for (file, value) in [("memory.max", "8M"), ("cpu.max", "10000 100000"), ("pids.max", "2")] {
            fs::write(container.join(file), value)?;
        }
        // A neighbour in the pod uses up the quota, while the daemon sleeps.
        let neighbour = node.actor("neighbour")?;
        let sibling = container.with_file_name("neighbour");
        fs::write(node.mkdir(&sibling)?.join("cgroup.procs"), neighbour.outer_pid.to_string())?;
        fs::write(container.with_file_name("cpu.max"), "10000 100000")?;
        neighbour.start(until(&sibling.join("absent"), Action::Sequence(Vec::new())))?;
        fuse.react(Opcode::Statfs, Reaction::Hang)
    })?;

    scene.diagnose("near-limits", hang.diagnosis())?;
    forbid_mention(Value::from(scene.agent.events(json!({"event": "incident"}))?), "starved")
}
