//! Provides a throwaway Kubernetes node: PID and mount namespaces whose end undoes everything staged in them.
//!
//! The node's PID 1 cleans up when its stdin closes or its time is up, so the clean-up also happens when the
//! test panics or is killed. The node has its own `/proc`, `/run` and `/var/log`, and shares the network.

use std::ffi::OsStr;
use std::fmt::Display;
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Context, Result, anyhow};
use rustix::process::{WaitId, WaitIdOptions, waitid};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::{Action, Actor, Process, call, names, settings, wait};

pub struct Node {
    /// Like every path here, this path is as the node sees it. See [`Node::outside`].
    pub kubelet_root: PathBuf,
    scratch: PathBuf,
    init: Actor,
    children: Mutex<Vec<Arc<OwnedFd>>>,
}

impl Node {
    pub fn start() -> Result<Node> {
        Node::with_lifetime(settings::patience() * 8)
    }

    pub fn with_lifetime(lifetime: Duration) -> Result<Node> {
        let mut command = Node::command(settings::actor()?);
        // SAFETY: the hook makes one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| unshare(UnshareFlags::NEWNS)) };
        let init = spawn_after(|| unshare(UnshareFlags::NEWPID), command).context("staging needs root")?;
        let home = Path::new("/run").join(names::random("node"));
        let node = Node {
            kubelet_root: home.join("kubelet"),
            scratch: home.join("scratch"),
            init: Actor::new("init", init),
            children: Mutex::default(),
        };
        node.init.run(Action::GuardNode(lifetime))?;
        node.init.run(call::make_private())?;
        node.init.run(call::mount("proc", Path::new("/proc"), "proc", 0, ""))?;
        for directory in [Path::new("/run"), Path::new("/var/log"), &node.kubelet_root, &node.scratch] {
            node.init.run(call::mount_tmpfs(&node.mkdir(directory)?))?;
        }
        Ok(node)
    }

    /// Creates a command with a clean environment, so that nothing is exported to the developer's own
    /// backend.
    pub fn command(program: impl AsRef<OsStr>) -> Command {
        let path = env::var("PATH").unwrap_or_default() + ":/usr/sbin:/usr/bin:/sbin:/bin";
        let mut command = Command::new(program);
        command.env_clear().env("PATH", path);
        command
    }

    pub fn spawn(&self, mut command: Command) -> Result<Process> {
        let pids = File::open(self.init.proc("ns/pid"))?;
        let mounts = File::open(self.init.proc("ns/mnt"))?;
        // SAFETY: the hook makes one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(move || enter(&mounts, LinkNameSpaceType::Mount)) };
        let process = spawn_after(|| enter(&pids, LinkNameSpaceType::ProcessID), command)?;
        self.children.lock().unwrap_or_else(PoisonError::into_inner).push(process.pidfd.clone());
        Ok(process)
    }

    /// Starts a program. The first word is the program, and the rest are its arguments.
    pub fn exec(&self, words: &[impl AsRef<OsStr>]) -> Result<Process> {
        let (program, arguments) = words.split_first().context("the command is empty")?;
        let mut command = Node::command(program);
        command.args(arguments);
        self.spawn(command)
    }

    /// Runs a program that must succeed, and returns its output.
    pub fn run(&self, words: &[impl AsRef<OsStr>]) -> Result<String> {
        self.exec(words)?.succeed()
    }

    /// Starts an actor whose process name is `name`.
    pub fn actor(&self, name: &str) -> Result<Actor> {
        self.actor_with_arguments(name, &[] as &[&str])
    }

    /// The actor ignores its arguments: they are there for the agent to read.
    pub fn actor_with_arguments(&self, name: &str, arguments: &[impl AsRef<OsStr>]) -> Result<Actor> {
        let program = self.directory("bin")?.join(name);
        symlink(settings::actor()?, self.outside(&program))?;
        let mut command = Node::command(program);
        command.args(arguments);
        Ok(Actor::new(name, self.spawn(command)?))
    }

    /// Starts an actor in a copy of the node's mount namespace, with this propagation from the node.
    pub fn container(&self, name: &str, propagation: u64) -> Result<Actor> {
        let actor = self.actor(name)?;
        actor
            .run(call::unshare(libc::CLONE_NEWNS).then(call::set_propagation(Path::new("/"), propagation)))?;
        Ok(actor)
    }

    /// Lets the volumes that are mounted from now on propagate, as on a real node.
    pub fn share_kubelet_root(&self) -> Result<()> {
        self.init.run(call::set_propagation(&self.kubelet_root, libc::MS_SHARED)).map(drop)
    }

    /// Makes the mount table so large that reading it is slow, and the agent reads it less often.
    pub fn crowd_mount_table(&self) -> Result<()> {
        let (crowd, doublings) = (self.directory("crowd")?, if settings::slowdown() > 1 { 10 } else { 14 });
        self.init.run(call::mount_tmpfs(&crowd))?;
        self.double_mounts(&self.init, &crowd, doublings)
    }

    /// Makes `copier` bind a mount into itself, which doubles the number of copies each time.
    pub fn double_mounts(&self, copier: &Actor, mount: &Path, times: u32) -> Result<()> {
        for round in 0..times {
            copier.run(call::bind_recursively(mount, &self.mkdir(mount.join(round.to_string()))?))?;
        }
        Ok(())
    }

    /// Returns PID 1, for set-up steps. Never give it an action that can hang.
    pub fn init(&self) -> &Actor {
        &self.init
    }

    /// Schedules an action for the end of the node, before its processes are killed.
    pub fn defer(&self, action: Action) -> Result<()> {
        self.init.run(Action::Defer(Box::new(action))).map(drop)
    }

    /// Translates a node's path into a path that the test can open. Do not use it inside a volume that can
    /// hang.
    pub fn outside(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.init.proc("root").join(path.strip_prefix("/").unwrap_or(path))
    }

    /// Creates a directory with its parents, and returns its path.
    pub fn mkdir(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path = path.as_ref();
        fs::create_dir_all(self.outside(path)).with_context(|| format!("cannot make {}", path.display()))?;
        Ok(path.to_owned())
    }

    /// Makes a directory with a random name, outside the kubelet root.
    pub fn directory(&self, prefix: &str) -> Result<PathBuf> {
        self.mkdir(self.scratch.join(names::random(prefix)))
    }

    /// Reads one of the node's files, such as `/proc/PID/stack` for a process that the test did not start.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<String> {
        let path = path.as_ref();
        fs::read_to_string(self.outside(path)).with_context(|| format!("cannot read {}", path.display()))
    }

    /// Lists the numbers in a directory such as `/proc` or `/proc/PID/task`.
    pub fn ids_in(&self, directory: &str) -> Result<Vec<u32>> {
        let entries = fs::read_dir(self.outside(directory))?.flatten();
        Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
    }

    /// Waits until a file in the `/proc` directory of `pid` contains `text`.
    pub fn wait_for_proc(&self, pid: impl Display, file: &str, text: &str) -> Result<()> {
        let path = format!("/proc/{pid}/{file}");
        wait::until(&format!("{path} has {text}"), || Ok(self.read(&path)?.contains(text)))
    }

    /// Returns the minor device number of the topmost mount on `path`, without touching the mount.
    pub fn mounted_minor(&self, path: &Path) -> Result<Option<u32>> {
        Ok(self.init.mounts_on(path)?.pop())
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.init.process.stdin = None;
        // PID 1 cannot finish exiting until the other processes in its namespace are reaped. They are the
        // test's children.
        let mut living = std::mem::take(self.children.get_mut().unwrap_or_else(PoisonError::into_inner));
        living.push(self.init.pidfd.clone());
        let ended = wait::until("the node's processes end", || {
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
            living.retain(|pidfd| matches!(waitid(WaitId::PidFd(pidfd.as_fd()), options), Ok(None)));
            Ok(living.is_empty())
        });
        if let Err(error) = ended {
            eprintln!("{error}: {}", self.init.describe());
        }
    }
}

/// Spawns from a thread of its own, because a thread that has chosen a PID namespace can start no threads.
fn spawn_after(choose_pids: impl FnOnce() -> io::Result<()> + Send, mut command: Command) -> Result<Process> {
    // With its own process group, the node survives a Ctrl-C for long enough to clean up.
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let spawned = thread::scope(|scope| scope.spawn(|| choose_pids().and_then(|()| command.spawn())).join());
    let child = spawned.map_err(|_| anyhow!("the spawning thread panicked"))?;
    Process::adopt(child.with_context(|| format!("cannot start {}", command.get_program().display()))?)
}

fn unshare(namespace: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsafe, and callers pass only namespaces.
    Ok(unsafe { unshare_unsafe(namespace) }?)
}

fn enter(namespace: &File, kind: LinkNameSpaceType) -> io::Result<()> {
    Ok(move_into_link_name_space(namespace.as_fd(), Some(kind))?)
}
