//! Filesystems that the node has unmounted, and that a copy in another mount namespace keeps alive.

use super::{Gatherer, Onset, Pass, key};
use crate::{
    kernel::Superblock,
    model::{Device, Moment, Operation, Text, cgroup, faults::StateKind, kubelet::VolumePath},
    util,
    util::Fresh,
};
use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

const MAX_PINS: usize = 64;

#[derive(Default)]
pub struct Suspects {
    /// When the last check began.
    checked: Option<Moment>,
    by_device: HashMap<Device, Suspect>,
    /// Searching every descriptor on the node is too dear for each pass.
    pins: HashMap<Device, Fresh<BTreeSet<u32>>>,
}

#[derive(Clone)]
struct Suspect {
    onset: Onset,
    fstype: Text,
    /// Each copy's namespace, and the directory that it is on.
    copies: Vec<(u32, Text)>,
    unmount: Option<Arc<Operation>>,
    /// A closer look found it to be someone else's, or still in use.
    is_cleared: bool,
}

impl Suspects {
    pub fn has_ripe(&self, cutoff: Moment) -> bool {
        self.by_device
            .values()
            .any(|suspect| !suspect.is_cleared && (suspect.onset.0 <= cutoff || suspect.onset.1))
    }

    /// Those that have a copy of a suspect.
    pub fn namespaces(&self) -> HashSet<u32> {
        let suspects = self.by_device.values().filter(|suspect| !suspect.is_cleared);
        suspects.flat_map(|suspect| &suspect.copies).map(|(namespace, _)| *namespace).collect()
    }

    pub fn reconsider(&mut self, device: Device) {
        self.by_device.remove(&device);
    }
}

impl Gatherer {
    pub(super) fn check_leaks(&mut self) {
        let Some(node) = self.mounts.node_namespace else { return };
        let last_check = self.mounts.leaks.checked.replace(util::now());
        let suspect = |superblock: &Superblock| {
            let by_device = self
                .mounts
                .unmounted
                .get(&superblock.device)
                .filter(|call| call.fstype.as_ref() == Some(&superblock.fstype));
            if !superblock.holds_storage() {
                return None;
            }
            let copies = self.inspector.mounts_elsewhere(superblock, node)?;
            let is_on_volume = copies.iter().any(|(_, (_, directory))| key(directory).is_some());
            if by_device.is_none() && !is_on_volume {
                return None;
            }
            let table = self.node.mounts().unwrap_or_default();
            let on_node = |(namespace, (device, directory))| {
                (namespace, table.path_of(device, &directory).unwrap_or(directory))
            };
            let copies: Vec<_> = copies.into_iter().map(on_node).collect();
            let mut volumes = copies.iter().filter_map(|(_, directory)| key(directory));
            let unmount =
                by_device.or_else(|| volumes.find_map(|key| self.mounts.unmounts.get(&key))).cloned();
            // The unmount that made it a suspect may not have been noted yet, and then `unmount` is an older one.
            let onset = unmount.as_ref().map_or((util::now(), last_check.is_none()), |call| {
                (call.started.max(last_check.unwrap_or_default()), false)
            });
            let earlier = self.mounts.leaks.by_device.get(&superblock.device);
            let is_cleared = earlier.is_some_and(|earlier| earlier.is_cleared && earlier.copies == copies);
            let onset = earlier.map_or(onset, |earlier| earlier.onset);
            Some((
                superblock.device,
                Suspect { onset, fstype: superblock.fstype.clone(), copies, unmount, is_cleared },
            ))
        };
        self.mounts.leaks.by_device = self.inspector.filesystems().filter_map(suspect).collect();
        let Suspects { pins, by_device, .. } = &mut self.mounts.leaks;
        pins.retain(|device, _| by_device.contains_key(device));
    }
}

impl Pass<'_> {
    pub(super) fn add_leaks(&mut self, unpropagated: &[Device]) {
        let is_ripe =
            |suspect: &Suspect| !suspect.is_cleared && (suspect.onset.0 <= self.cutoff || suspect.onset.1);
        let suspects = self
            .gatherer
            .mounts
            .leaks
            .by_device
            .iter()
            .filter(|(device, suspect)| is_ripe(suspect) && !unpropagated.contains(device));
        for (device, suspect) in
            suspects.map(|(device, suspect)| (*device, suspect.clone())).collect::<Vec<_>>()
        {
            // Whoever has such a copy has lost its volume, and is a victim.
            let table = self.node_mounts();
            if !self.gatherer.keepers_of_lost_volume(device, &table).is_empty() {
                continue;
            }
            let copies: Vec<_> =
                suspect.copies.iter().filter(|copy| self.is_left_behind(copy, &suspect)).cloned().collect();
            if copies.is_empty() || suspect.copies.iter().any(|copy| self.is_in_use(device, copy, &suspect)) {
                self.gatherer
                    .mounts
                    .leaks
                    .by_device
                    .entry(device)
                    .and_modify(|suspect| suspect.is_cleared = true);
                continue;
            }
            let mut pids: Vec<_> = copies
                .iter()
                .flat_map(|(namespace, _)| self.thread_index.in_namespace(*namespace))
                .copied()
                .collect();
            pids.sort_by_key(|pid| (self.thread_index.living(*pid).map(|thread| thread.started()), *pid));
            pids.dedup();
            let target = suspect.unmount.as_ref().and_then(|call| call.target.clone());
            let paths: Vec<_> =
                target.into_iter().chain(copies.iter().map(|(_, directory)| directory.clone())).collect();
            let pinned_by = self.pins(device, &copies);
            let kind = StateKind::Leak { device, fstype: suspect.fstype, copies };
            self.add_state(
                format!("leak {device}").into(),
                suspect.onset,
                kind,
                suspect.unmount,
                pids,
                &paths.iter().collect::<Vec<_>>(),
            )
            .pinned_by = pinned_by;
        }
    }

    /// The processes that keep a namespace with no process alive: by a descriptor, or by a thread that has entered it.
    fn pins(&mut self, device: Device, copies: &[(u32, Text)]) -> Vec<u32> {
        let namespaces = copies.iter().map(|(namespace, _)| *namespace);
        let empty: Vec<_> =
            namespaces.filter(|namespace| self.thread_index.in_namespace(*namespace).is_empty()).collect();
        if empty.is_empty() {
            return Vec::new();
        }
        let mut known = self.gatherer.mounts.leaks.pins.remove(&device).unwrap_or_default();
        let mut pids = known.get(|| {
            let references = self.references();
            self.gatherer.inspector.namespace_holders(&empty, &references)
        });
        self.gatherer.mounts.leaks.pins.insert(device, known);
        pids.extend(
            self.thread_index
                .threads
                .iter()
                .filter(|thread| empty.contains(&thread.mount_ns()))
                .map(|thread| thread.pid()),
        );
        pids.retain(|pid| self.thread_index.living(*pid).is_some() && *pid != std::process::id());
        let pids: Vec<_> = pids.into_iter().take(MAX_PINS).collect();
        self.suspects.extend(&pids);
        pids
    }

    /// A namespace without a process that the agent can see may be another node's, unless this node's unmount fits it.
    fn is_left_behind(&self, (namespace, directory): &(u32, Text), suspect: &Suspect) -> bool {
        let was_unmounted =
            key(directory).is_some_and(|key| self.gatherer.mounts.unmounts.get(&key).is_some());
        let is_inhabited = !self.thread_index.in_namespace(*namespace).is_empty();
        (was_unmounted || (is_inhabited && (suspect.unmount.is_some() || key(directory).is_some())))
            && !self.has_own_kubelet(*namespace)
    }

    /// Whether a mount is no copy: the driver's or the daemon's own staging, or another pod's.
    fn is_in_use(&self, device: Device, (namespace, directory): &(u32, Text), suspect: &Suspect) -> bool {
        let (pids, unmount) = (self.thread_index.in_namespace(*namespace), suspect.unmount.as_ref());
        let owner = unmount.and_then(|call| VolumePath::parse(call.target.as_ref()?)?.pod_uid);
        let user = pids.first().and_then(|pid| {
            cgroup::pod_uid(&self.gatherer.inspector.cgroup(self.thread_index.living(*pid)?))
        });
        key(directory).is_none()
            && (unmount.is_some_and(|call| call.caller.mount_ns == *namespace)
                || self.gatherer.last_server(device).is_some_and(|daemon| pids.contains(&daemon))
                || owner.zip(user).is_some_and(|(owner, user)| owner != user))
    }
}
