//! Every mount-family call is reported, with its arguments, its outcome and its caller.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use libc::AT_FDCWD;
use mountwatch_tests::action::Argument;
use mountwatch_tests::pattern::{require, require_mention};
use mountwatch_tests::{Action, Actor, Agent, Fuse, Node, PodVolume, call, names, settings, syscall, wait};
use serde_json::json;

const SYS_OPEN_TREE_ATTR: libc::c_long = 467;

fn traced_node() -> Result<(Node, Agent, Actor)> {
    let node = Node::start()?;
    let (agent, caller) = (Agent::trace(&node)?, node.actor(&names::random("caller"))?);
    Ok((node, agent, caller))
}

/// Mounts a tmpfs as util-linux 2.39 does.
fn mount_by_new_api(caller: &Actor, source: &str, target: &Path) -> Result<()> {
    let context = caller.run(call::fsopen("tmpfs"))?;
    caller.run(call::fsconfig_set(context, "source", source))?;
    caller.run(call::fsconfig_set(context, "size", "2m"))?;
    caller.run(call::fsconfig_command(context, libc::FSCONFIG_CMD_CREATE))?;
    let mount = caller.run(syscall!(libc::SYS_fsmount, context, 0, libc::MOUNT_ATTR_NOEXEC))?;
    caller.run(call::move_mount(mount, AT_FDCWD, target)).map(drop)
}

#[test]
fn smoke_mount_umount_and_pivot_root_are_decoded() -> Result<()> {
    let (node, agent, caller) = traced_node()?;
    let (first, second) = (node.directory("first")?, node.directory("second")?);
    let source = names::random("source");

    caller.run(call::mount(
        &source,
        &first,
        "tmpfs",
        libc::MS_NOSUID | libc::MS_NODEV,
        "size=1m,mode=755",
    ))?;
    let mount = agent.expect_operation("mount", json!({"source": source, "target": first}))?;
    require(&mount, json!({"fstype": "tmpfs", "flags": ["MS_NOSUID", "MS_NODEV"], "errno": null}))?;
    require(&mount, json!({"options": ["size=1m", "mode=755"], "pod": null, "volume": null}))?;
    require(&mount, json!({"pid": caller.pid, "tid": caller.pid, "comm": caller.name, "uid": 0}))?;
    require(&mount, json!({"mount_ns": fs::metadata(caller.proc("ns/mnt"))?.ino()}))?;
    let cgroup = mount["cgroup"].as_str().context("no cgroup")?;
    require_mention(fs::read_to_string(caller.proc("cgroup"))?, format!(":{cgroup}\n"))?;
    assert!(mount["duration_ms"].as_f64() > Some(0.0), "{mount}");

    caller.run(call::bind(&first, &second))?;
    agent.expect_operation("mount", json!({"source": first, "target": second, "flags": ["MS_BIND"]}))?;
    caller.run(call::mount("", &second, "", libc::MS_REMOUNT | libc::MS_BIND | libc::MS_RDONLY, ""))?;
    agent.expect_operation("mount", json!({"target": second, "flags": ["MS_REMOUNT", "MS_RDONLY"]}))?;
    caller.fail(call::mount("none", &second, "nosuchfs", 0, ""), libc::ENODEV)?;
    agent.expect_operation("mount", json!({"fstype": "nosuchfs", "errno": "ENODEV"}))?;

    caller.run(call::open(&second, libc::O_RDONLY))?;
    caller.fail(call::umount(&second, 0), libc::EBUSY)?;
    agent.expect_operation(
        "umount2",
        json!({"target": second, "fstype": "tmpfs", "flags": [], "errno": "EBUSY"}),
    )?;
    caller.run(call::umount(&second, libc::MNT_DETACH).on_threads(1))?;
    let detach = agent.expect_operation("umount2", json!({"flags": ["MNT_DETACH"], "errno": null}))?;
    require(&detach, json!({"target": second, "pid": caller.pid}))?;
    assert_ne!(detach["tid"], caller.pid);

    let runtime = node.actor("runc")?;
    let old_root = node.mkdir(first.join("old"))?;
    // An initramfs cannot be pivoted away from, so make the root a mount of its own first.
    let root = node.directory("root")?;
    runtime.run(call::unshare(libc::CLONE_NEWNS))?;
    runtime.run(call::mount("/", &root, "", libc::MS_BIND | libc::MS_REC, ""))?;
    runtime.run(syscall!(libc::SYS_chroot, &root).then(syscall!(libc::SYS_pivot_root, &first, &old_root)))?;
    let pivot = agent.expect_operation("pivot_root", json!({"pid": runtime.pid, "errno": null}))?;
    require_mention(&pivot, old_root.display())?;
    assert_ne!(pivot["mount_ns"], mount["mount_ns"]);
    Ok(())
}

#[test]
fn smoke_each_call_of_the_new_api_is_decoded() -> Result<()> {
    let (node, agent, caller) = traced_node()?;
    let (target, copy, source) =
        (node.directory("target")?, node.directory("copy")?, names::random("source"));

    mount_by_new_api(&caller, &source, &target)?;
    agent.expect_operation("fsopen", json!({"fstype": "tmpfs", "errno": null, "pid": caller.pid}))?;
    agent.expect_operation("fsconfig", json!({"flags": ["FSCONFIG_SET_STRING"], "options": ["size=2m"]}))?;
    agent.expect_operation("fsconfig", json!({"flags": ["FSCONFIG_CMD_CREATE"]}))?;
    agent.expect_operation("fsmount", json!({"flags": ["MOUNT_ATTR_NOEXEC"]}))?;
    agent.expect_operation("move_mount", json!({"source": source, "target": target, "fstype": "tmpfs"}))?;

    let context = caller.run(syscall!(libc::SYS_fspick, AT_FDCWD, &target, 0))?;
    agent.expect_operation("fspick", json!({"target": target, "errno": null}))?;
    caller.fail(call::fsconfig_set(context, "nr_inodes", "plenty"), libc::EINVAL)?;
    agent.expect_operation("fsconfig", json!({"errno": "EINVAL"}))?;

    let tree = caller.run(call::clone_tree(&target))?;
    let cloned = agent.expect_operation("open_tree", json!({"flags": ["OPEN_TREE_CLONE"]}))?;
    require_mention(&cloned, target.display())?;
    caller.run(call::move_mount(tree, AT_FDCWD, &copy))?;
    agent.expect_operation(
        "move_mount",
        json!({"source": target, "target": copy, "sequence": ["open_tree"]}),
    )?;

    let read_only = || call::structure(&[libc::MOUNT_ATTR_RDONLY, 0, 0, 0]);
    caller.run(syscall!(libc::SYS_mount_setattr, AT_FDCWD, &copy, 0, read_only(), 32))?;
    agent.expect_operation("mount_setattr", json!({"target": copy, "flags": ["MOUNT_ATTR_RDONLY"]}))?;

    caller.start(syscall!(SYS_OPEN_TREE_ATTR, AT_FDCWD, &target, libc::OPEN_TREE_CLONE, read_only(), 32))?;
    let reported = json!({"syscall": "open_tree_attr", "flags": ["OPEN_TREE_CLONE", "MOUNT_ATTR_RDONLY"]});
    match caller.outcome()? {
        Err(libc::ENOSYS) => agent.expect_none(reported),
        _ => agent.expect(reported).map(drop),
    }
}

#[test]
fn run_prints_a_sequence_as_one_mount_and_leaves_out_the_unremarkable() -> Result<()> {
    let node = Node::start()?;
    let (agent, caller, site) = (Agent::run(&node)?, node.actor("csi-driver")?, PodVolume::create(&node)?);
    let (elsewhere, source) = (node.directory("elsewhere")?, names::random("source"));

    caller.run(call::mount_tmpfs(&elsewhere).then(call::umount(&elsewhere, 0)))?;
    caller.fail(call::umount(&elsewhere, 0), libc::EINVAL)?;
    mount_by_new_api(&caller, &source, &site.path)?;

    agent.expect_operation("umount2", json!({"target": elsewhere, "errno": "EINVAL"}))?;
    let mount = agent.expect_operation("move_mount", json!({"target": site.path, "pod": site.pod.json()}))?;
    require(&mount, json!({"source": source, "fstype": "tmpfs", "options": ["size=2m"]}))?;
    require(&mount, json!({"sequence": ["fsopen", "fsconfig", "fsmount"]}))?;
    agent.terminate()?;
    assert_eq!(agent.events(json!({"event": "operation"}))?.len(), 2, "{}", agent.transcript());
    Ok(())
}

#[test]
fn indirect_paths_are_resolved_after_their_caller_has_gone() -> Result<()> {
    let (node, agent, holder) = traced_node()?;
    let source = node.directory("source")?;
    let mut expected = Vec::new();
    let mut call_and_exit = |syscall, make: &dyn Fn(&Actor, &Path) -> Result<Action>| -> Result<()> {
        let (caller, target) = (node.actor("caller")?, node.directory("target")?);
        caller.start(make(&caller, &target)?.then(call::exit(0)))?;
        expected.push((syscall, json!({"pid": caller.pid, "target": target, "errno": null})));
        caller.succeed().map(drop)
    };
    let through = |process: &str, actor: &Actor, path: &Path| -> Result<PathBuf> {
        Ok(format!("/proc/{process}/fd/{}", actor.run(call::open(path, libc::O_PATH))?).into())
    };
    let name = |path: &Path| PathBuf::from(path.file_name().unwrap_or_default());
    // While the agent is stopped it can learn nothing from /proc about the callers.
    agent.stop()?;

    call_and_exit("mount", &|_, target| Ok(call::chdir(target).then(call::mount_tmpfs(Path::new(".")))))?;
    call_and_exit("mount", &|_, target| {
        Ok(call::chdir(&source).then(call::bind(Path::new("."), &Path::new("..").join(name(target)))))
    })?;
    for process in ["self", "thread-self"] {
        call_and_exit("mount", &|caller, target| Ok(call::mount_tmpfs(&through(process, caller, target)?)))?;
    }
    call_and_exit("mount", &|_, target| {
        let pid = holder.pid.to_string();
        Ok(call::bind(&through(&pid, &holder, &source)?, &through(&pid, &holder, target)?))
    })?;
    call_and_exit("move_mount", &|caller, target| {
        let parent = caller.run(call::open(&target.join(".."), libc::O_PATH))?;
        Ok(call::move_mount(caller.run(call::clone_tree(&source))?, parent, &name(target)))
    })?;
    call_and_exit("umount2", &|caller, target| {
        caller.run(call::mount_tmpfs(target).then(call::chdir(&target.join(".."))))?;
        Ok(call::umount(&name(target), 0))
    })?;
    agent.resume()?;

    for (syscall, fields) in expected {
        agent.expect_operation(syscall, fields)?;
    }
    let binds = agent.events(json!({"syscall": "mount", "flags": ["MS_BIND"], "source": source}))?;
    assert_eq!(binds.len(), 2, "{}", agent.transcript());
    Ok(())
}

#[test]
fn awkward_strings_are_read_and_stay_text() -> Result<()> {
    let (node, agent, caller) = traced_node()?;
    let (target, source) = (node.directory("target")?, names::random("source"));
    let untouched = |text: &dyn AsRef<OsStr>| Argument::UntouchedText(text.into());

    let [from, to, fstype] = [untouched(&source), untouched(&target), untouched(&"tmpfs")];
    caller.run(syscall!(libc::SYS_mount, from, to, fstype, 0, untouched(&"size=1m")))?;
    let fields = json!({"source": source, "target": target, "fstype": "tmpfs", "options": ["size=1m"]});
    agent.expect_operation("mount", fields)?;

    let odd = node.mkdir(target.join(OsStr::from_bytes(b"a\xff\n\x1b[31m \"z")))?;
    caller.run(call::mount_tmpfs(&odd))?;
    let escaped = format!("{}/a\\xff\n\x1b[31m \"z", target.display());
    agent.expect_operation("mount", json!({"target": escaped}))?;

    let deep = node.mkdir(target.join(vec!["d".repeat(200); 15].join("/")))?;
    caller.run(call::mount_tmpfs(&deep))?;
    agent.expect_operation("mount", json!({"target": deep}))?;

    caller.fail(syscall!(libc::SYS_umount2, 1, 0), libc::EFAULT)?;
    agent.expect_operation("umount2", json!({"target": null, "errno": "EFAULT"})).map(drop)
}

#[test]
fn a_stuck_mount_is_an_incident_until_it_ends() -> Result<()> {
    let node = Node::start()?;
    let (agent, driver, site) = (Agent::run(&node)?, node.actor("csi-driver")?, PodVolume::create(&node)?);
    let fuse = Fuse::mount(&node, &site.volume.staging_point(&node)?)?;
    fuse.daemon.stop()?;
    driver.hang(call::bind(&fuse.path.join("dir"), &site.path), Fuse::WAIT)?;

    let victim = json!({"pid": driver.pid, "tid": driver.pid, "syscall": "mount", "stack": [Fuse::WAIT]});
    let incident = agent.expect_incident(json!({"victims": [victim], "pods": [site.pod.json()]}))?;
    require(&incident, json!({"victim_count": 1, "volumes": [{"name": site.volume.name}]}))?;
    let opened = agent.expect_incident(json!({"id": incident["id"], "state": "open"}))?;
    assert!(opened["age_ms"].as_f64() >= Some(settings::timeout_ms()));
    agent.expect_none(json!({"event": "operation", "pid": driver.pid}))?;

    fuse.daemon.resume()?;
    driver.finish()?;
    agent.expect_recovery(&incident)?;
    let mount = agent.expect_operation("mount", json!({"pid": driver.pid, "errno": null}))?;
    assert!(mount["duration_ms"].as_f64() >= Some(settings::timeout_ms()));
    require(&mount, json!({"pod": site.pod.json(), "volume": site.volume.json()}))
}

#[test]
fn calls_seen_and_calls_lost_add_up() -> Result<()> {
    // Several times what the agent's buffer holds.
    const CALLS: u64 = 20_000;
    let (node, agent, caller) = traced_node()?;
    let missing = node.directory("storm")?.join(vec!["m".repeat(100); 4].join("/"));

    agent.stop()?;
    assert_eq!(caller.run(call::umount(&missing, 0).times(CALLS))?, 0);
    agent.resume()?;

    let count = || -> Result<(u64, u64)> {
        let losses = agent.events(json!({"event": "lost", "what": "operations"}))?;
        let seen = agent.events(json!({"event": "operation", "pid": caller.pid, "errno": "ENOENT"}))?;
        Ok((seen.len() as u64, losses.iter().filter_map(|loss| loss["count"].as_u64()).sum()))
    };
    agent.expect(json!({"event": "lost", "what": "operations"}))?;
    let settled =
        wait::until("every call is accounted for", || count().map(|(seen, lost)| seen + lost >= CALLS));
    agent.terminate()?;
    let (seen, lost) = count()?;
    assert!(seen > 0 && lost > 0 && seen + lost == CALLS, "{seen} seen and {lost} lost of {CALLS}");
    settled
}
