//! Looks up why calls keep failing: what is mounted, what is missing, who holds it, and what the kernel said.

use super::{Gatherer, Pass, missing::missing_path};
use crate::{
    host,
    host::{MountTable, Presence},
    kernel::References,
    model::{
        Device, Errno, Moment, Operation, Resource, Syscall, Text, TimeoutKind,
        faults::{CallFacts, FailingCall, Hold, How},
        snapshot::Tries,
    },
    track::Symptoms,
    util,
    util::Fresh,
};
use std::{collections::BTreeSet, io, sync::Arc};

pub(super) const MAX_FAILURES: usize = 256;
/// Of new loops, and as many of known ones. The rest wait for the next pass.
const LOOKUPS_PER_PASS: usize = 16;
const MAX_HOLDS: usize = 1024;

/// A mount namespace as one of its processes sees it.
pub struct View {
    pub pid: u32,
    pub table: Arc<MountTable>,
}

/// The facts about one loop, and the try that they were looked up for.
#[derive(Default)]
pub struct KnownFacts {
    count: u32,
    latest: Option<CallFacts>,
    throttle: Fresh<CallFacts>,
    /// It is no loop: each new container fails once in the same way, as runc does on a masked path that is absent.
    is_routine: bool,
}

/// A loop's subject, errno and start.
pub type LoopKey = (Text, Option<Errno>, Moment);

fn loop_key(call: &Operation, tries: &Tries) -> Option<LoopKey> {
    Some((call.subject()?.clone(), call.errno, tries.first))
}

impl Gatherer {
    pub(super) fn is_routine(&self, call: &Operation, tries: &Tries) -> bool {
        loop_key(call, tries).and_then(|key| self.call_facts.get(&key)).is_some_and(|known| known.is_routine)
    }
}

impl Pass<'_> {
    /// Returns the filesystems that the failures may follow from.
    pub(super) fn add_failures(&mut self, symptoms: &Symptoms) -> Vec<Resource> {
        let (mut lookups, mut looked_at) = ([0; 2], 0);
        let shortest = self.snapshot.timeouts.shortest();
        for (call, tries) in
            symptoms.failures.iter().filter(|(_, tries)| tries.last - tries.first >= shortest)
        {
            if looked_at == MAX_FAILURES {
                self.gap(format!("Only {MAX_FAILURES} retry loops were looked at."));
                break;
            }
            let uses = self.uses_of(call.paths());
            let age = self.age(TimeoutKind::Retry, tries.first, false, call.fstype.as_ref(), &uses);
            let Some(key) = loop_key(call, tries).filter(|_| tries.last >= age.deadline) else { continue };
            if self.is_deserted(call.job(), &uses, tries.last) {
                continue;
            }
            if uses.is_empty() && !self.has_lasted(call.caller.mount_ns, tries.first) {
                self.gatherer
                    .call_facts
                    .insert(key, KnownFacts { is_routine: true, ..KnownFacts::default() });
                continue;
            }
            let mut known = self.gatherer.call_facts.remove(&key).unwrap_or_default();
            let lookups = &mut lookups[usize::from(known.latest.is_some())];
            looked_at += 1;
            if known.count != tries.count && *lookups < LOOKUPS_PER_PASS {
                let look_up = || {
                    (known.count, *lookups) = (tries.count, *lookups + 1);
                    self.facts(call, tries)
                };
                known.latest = Some(known.throttle.get(look_up));
            }
            if let Some(mut facts) = known.latest.clone() {
                facts.ended_holds = self.ended_holds(call, &facts.holds);
                self.suspects.extend(facts.holds.iter().filter_map(|hold| hold.pid).take(MAX_HOLDS));
                self.snapshot.failures.push(FailingCall {
                    call: Arc::clone(call),
                    tries: *tries,
                    age,
                    uses,
                    facts,
                });
            }
            self.gatherer.call_facts.insert(key, known);
        }
        let filesystems = self.snapshot.failures.iter().flat_map(|failure| &failure.facts.filesystems);
        // Any other would be worth describing only if it had a symptom of its own.
        filesystems
            .filter(|device| self.gatherer.health.suspects.contains_key(device))
            .map(|device| Resource::Filesystem(*device))
            .collect()
    }

    /// Facts are looked up once for each try, and kubelet waits up to two minutes between tries.
    fn ended_holds(&mut self, call: &Operation, holds: &[Hold]) -> Vec<Hold> {
        let is_mount = |hold: &Hold| matches!(hold.how, How::MountInside(_) | How::MountedAt(_));
        let view = holds.iter().any(is_mount).then(|| self.view(call.caller.mount_ns)).flatten();
        let has_ended = |hold: &&Hold| match (&hold.how, hold.pid) {
            (How::MountInside(point) | How::MountedAt(point), _) => {
                view.as_ref().is_some_and(|view| view.table.at(point).is_none())
            }
            (_, pid) => pid
                .is_some_and(|pid| !self.thread_index.is_blind() && self.thread_index.living(pid).is_none()),
        };
        holds.iter().filter(has_ended).cloned().collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Whether a mount namespace was already there at `time`. Its number does not tell, being reused at once.
    fn has_lasted(&self, namespace: u32, time: Moment) -> bool {
        let oldest =
            self.thread_index.in_namespace(namespace).first().and_then(|pid| self.thread_index.living(*pid));
        self.gatherer.mounts.node_namespace.is_none_or(|node| node == namespace)
            || oldest.is_some_and(|thread| thread.started() <= time)
    }

    /// The node's view if the namespace is the node's, and `None` if it has no process left.
    pub(super) fn view(&mut self, namespace: u32) -> Option<View> {
        if self.gatherer.mounts.node_namespace.is_none_or(|node| node == namespace) {
            return Some(View { pid: self.gatherer.node.pid(), table: self.gatherer.node.mounts().ok()? });
        }
        let pid = *self.thread_index.in_namespace(namespace).first()?;
        Some(View { pid, table: Arc::new(self.gatherer.node.mounts_of(pid).ok()?) })
    }

    fn facts(&mut self, call: &Operation, tries: &Tries) -> CallFacts {
        // A namespace that is gone was most likely a copy of the node's.
        let node = self.gatherer.mounts.node_namespace.unwrap_or_default();
        let Some(view) = self.view(call.caller.mount_ns).or_else(|| self.view(node)) else {
            return CallFacts::default();
        };
        let source = call
            .source
            .as_ref()
            .filter(|source| source.as_bytes().starts_with(b"/") && !source.as_bytes().starts_with(b"//"));
        let paths = || call.target.iter().chain(source);
        let mut facts = CallFacts {
            filesystems: paths()
                .filter_map(|path| view.table.containing(path))
                .map(|mount| mount.device)
                .collect(),
            is_mounted: call.target.as_ref().map(|target| view.table.at(target).is_some()),
            last_unmount: call.target.as_ref().and_then(|target| self.gatherer.mounts.last_unmount(target)),
            ..CallFacts::default()
        };
        let errno = call.errno.map_or(0, |errno| errno.0);
        if errno == libc::ENOENT {
            facts.missing = missing_path(call, source, view.pid, &view.table, &self.snapshot.clock);
        }
        if call.syscall == Syscall::Umount2 {
            facts.holds = call
                .target
                .as_ref()
                .filter(|_| errno == libc::EBUSY)
                .map(|target| self.holds_of_mount(target, &view))
                .unwrap_or_default();
        } else if let Some(Presence::Block(device)) =
            source.filter(|_| !call.is_bind()).map(|source| host::presence(view.pid, source, &view.table))
        {
            self.add_device_facts(&mut facts, call, tries, device, &view);
        }
        facts.holds.truncate(MAX_HOLDS);
        facts
    }

    fn add_device_facts(
        &mut self,
        facts: &mut CallFacts,
        call: &Operation,
        tries: &Tries,
        device: Device,
        view: &View,
    ) {
        let Ok(family) = host::block_family(device) else { return };
        if call.errno.is_some_and(|errno| errno.0 == libc::EBUSY) {
            let hold = |how, pid| Hold { how, pid, on_copy: false };
            facts
                .holds
                .extend(family.stacked.iter().map(|name| hold(How::StackedDevice(name.clone()), None)));
            facts.holds.extend(
                host::swap_files()
                    .iter()
                    .filter(|path| Some(*path) == call.source.as_ref())
                    .map(|_| hold(How::Swap, None)),
            );
            let mounts = family.overlapping.iter().filter_map(|device| view.table.of_device(*device).next());
            facts.holds.extend(
                mounts
                    .filter(|mount| Some(&mount.point) != call.target.as_ref())
                    .map(|mount| hold(How::MountedAt(mount.point.clone()), None)),
            );
            let references = self.references();
            facts.holds.extend(
                self.gatherer
                    .inspector
                    .claimants(&family.overlapping, &references)
                    .into_iter()
                    .map(|pid| hold(How::ExclusiveOpen, Some(pid))),
            );
        }
        if let Some(log) = &self.gatherer.kernel_log {
            let on_log_clock = |moment| self.gatherer.inspector.on_log_clock(moment);
            let (ended, started) =
                (on_log_clock(call.ended.unwrap_or(call.started)), on_log_clock(call.started));
            facts.kernel_log = log.about(&family.name, on_log_clock(tries.first)..=ended);
            // Options are refused before the filesystem knows its device.
            if let Some(fstype) = call.fstype.as_ref().filter(|_| facts.kernel_log.is_empty()) {
                facts.kernel_log = log.about(fstype, started..=ended);
                facts
                    .kernel_log
                    .retain(|line| line.as_bytes().starts_with(&[fstype.as_bytes(), b":"].concat()));
            }
        }
        facts.device = Some(family.name);
    }

    fn holds_of_mount(&mut self, target: &Text, view: &View) -> Vec<Hold> {
        let Some(mount) = view.table.at(target) else { return Vec::new() };
        let references = self.references();
        let mut holds = self.gatherer.inspector.holds_of_mount(
            mount.device,
            mount.id,
            &references,
            self.thread_index.threads,
        );
        let inside = view.table.all().iter().filter(|other| other.parent == mount.id).take(MAX_HOLDS);
        let alive = |pid: &u32| self.thread_index.living(*pid).is_some();
        let mounter = |point| {
            self.gatherer
                .mounts
                .latest(|call| call.target.as_ref() == Some(point))
                .map(|call| call.caller.pid)
                .filter(alive)
        };
        holds.extend(inside.map(|other| Hold {
            how: How::MountInside(other.point.clone()),
            pid: mounter(&other.point),
            on_copy: false,
        }));
        let is_swap_on_it = host::swap_files()
            .iter()
            .any(|path| view.table.containing(path).is_some_and(|found| found.id == mount.id));
        holds.extend(is_swap_on_it.then_some(Hold { how: How::Swap, pid: None, on_copy: false }));
        holds.into_iter().filter(|hold| hold.pid != Some(std::process::id())).collect()
    }

    /// Listed once a pass, and only if needed.
    pub(super) fn references(&mut self) -> Arc<References> {
        if let Some(known) = &self.references {
            return Arc::clone(known);
        }
        let (files, mappings) = (self.gatherer.inspector.searcher(), self.gatherer.inspector.searcher());
        let files = util::on_worker("descriptors", b"all", || files.open_files().map_err(io::Error::other));
        let mappings = util::on_worker("mappings", b"", || mappings.mappings().map_err(io::Error::other));
        for (what, why) in [("Open files", files.as_ref().err()), ("Mapped files", mappings.as_ref().err())] {
            why.into_iter().for_each(|why| {
                self.gap(format!("{what} could not be listed, so holders may be missing: {why}."))
            });
        }
        Arc::clone(self.references.insert(Arc::new(files.unwrap_or_default().with_mappings(mappings.ok()))))
    }
}
