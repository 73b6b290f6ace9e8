//! Finds filesystems that the node has unmounted, but that a copy in another mount namespace keeps alive.

use super::{
    calls::MountCalls,
    keys::key,
    namespaces::has_own_kubelet,
    onsets::{Found, Onset, Onsets},
};
use crate::{
    backend::api::{Readers, Scan},
    gather::sources::Sources,
    kernel::Superblock,
    model::{Device, Moment, Operation, Text, cgroup, faults::StateKind, kubelet::VolumePath},
    util::{self, Fresh},
};
use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

const MAX_PINS: usize = 64;

#[derive(Default)]
pub struct Suspects {
    /// The start of the last check.
    checked: Option<Moment>,
    by_device: HashMap<Device, Suspect>,
    /// The results are cached, because searching every descriptor on the node is too expensive for each scan.
    pins: HashMap<Device, Fresh<BTreeSet<u32>>>,
}

#[derive(Clone)]
struct Suspect {
    onset: Onset,
    fstype: Text,
    /// Each copy's namespace, and the directory that it is on.
    copies: Vec<(u32, Text)>,
    unmount: Option<Arc<Operation>>,
    /// A detailed check found that the filesystem belongs to someone else, or is still in use.
    is_cleared: bool,
}

impl Suspects {
    pub fn has_ripe(&self, cutoff: Moment) -> bool {
        self.by_device
            .values()
            .any(|suspect| !suspect.is_cleared && (suspect.onset.0 <= cutoff || suspect.onset.1))
    }

    /// Returns the namespaces that have a copy of a suspect filesystem.
    pub fn namespaces(&self) -> HashSet<u32> {
        let suspects = self.by_device.values().filter(|suspect| !suspect.is_cleared);
        suspects.flat_map(|suspect| &suspect.copies).map(|(namespace, _)| *namespace).collect()
    }

    pub fn reconsider(&mut self, device: Device) {
        self.by_device.remove(&device);
    }

    pub fn check(&mut self, sources: &Sources, calls: &MountCalls) {
        let Some(node) = calls.node_namespace else { return };
        let last_check = self.checked.replace(util::now());
        let suspect = |superblock: &Superblock| {
            let by_device = calls
                .unmounted
                .get(&superblock.device)
                .filter(|call| call.fstype.as_ref() == Some(&superblock.fstype));
            if !superblock.holds_storage() {
                return None;
            }
            let copies = sources.kernel.mounts_elsewhere(superblock, node)?;
            let is_on_volume = copies.iter().any(|(_, (_, directory))| key(directory).is_some());
            if by_device.is_none() && !is_on_volume {
                return None;
            }
            let table = sources.node.mounts().unwrap_or_default();
            let on_node = |(namespace, (device, directory))| {
                (namespace, table.path_of(device, &directory).unwrap_or(directory))
            };
            let copies: Vec<_> = copies.into_iter().map(on_node).collect();
            let mut volumes = copies.iter().filter_map(|(_, directory)| key(directory));
            let unmount = by_device.or_else(|| volumes.find_map(|key| calls.unmounts.get(&key))).cloned();
            // The unmount that left this copy behind may not be recorded yet. `unmount` is then an older
            // call.
            let onset = unmount.as_ref().map_or((util::now(), last_check.is_none()), |call| {
                (call.started.max(last_check.unwrap_or_default()), false)
            });
            let earlier = self.by_device.get(&superblock.device);
            let is_cleared = earlier.is_some_and(|earlier| earlier.is_cleared && earlier.copies == copies);
            let onset = earlier.map_or(onset, |earlier| earlier.onset);
            Some((
                superblock.device,
                Suspect { onset, fstype: superblock.fstype.clone(), copies, unmount, is_cleared },
            ))
        };
        self.by_device = sources.kernel.filesystems().filter_map(suspect).collect();
        self.pins.retain(|device, _| self.by_device.contains_key(device));
    }

    pub fn add_states(
        &mut self,
        scan: &mut Scan,
        calls: &MountCalls,
        onsets: &mut Onsets,
        readers: &Readers,
        is_no_leak: impl Fn(Device) -> bool,
    ) {
        let is_ripe =
            |suspect: &Suspect| !suspect.is_cleared && (suspect.onset.0 <= scan.cutoff || suspect.onset.1);
        let suspects =
            self.by_device.iter().filter(|(device, suspect)| is_ripe(suspect) && !is_no_leak(**device));
        for (device, suspect) in
            suspects.map(|(device, suspect)| (*device, suspect.clone())).collect::<Vec<_>>()
        {
            let copies: Vec<_> = suspect
                .copies
                .iter()
                .filter(|copy| is_left_behind(scan, calls, copy, &suspect))
                .cloned()
                .collect();
            if copies.is_empty()
                || suspect.copies.iter().any(|copy| is_in_use(scan, readers, device, copy, &suspect))
            {
                self.by_device.entry(device).and_modify(|suspect| suspect.is_cleared = true);
                continue;
            }
            let mut pids: Vec<_> = copies
                .iter()
                .flat_map(|(namespace, _)| scan.threads.in_namespace(*namespace))
                .copied()
                .collect();
            pids.sort_by_key(|pid| (scan.threads.living(*pid).map(|thread| thread.started()), *pid));
            pids.dedup();
            let target = suspect.unmount.as_ref().and_then(|call| call.target.clone());
            let paths: Vec<_> =
                target.into_iter().chain(copies.iter().map(|(_, directory)| directory.clone())).collect();
            let pinned_by = self.pins(scan, device, &copies);
            let kind = StateKind::Leak { device, fstype: suspect.fstype, copies };
            let (subject, first_sight, call) =
                (format!("leak {device}").into(), suspect.onset, suspect.unmount);
            let found = Found { subject, first_sight, kind, call, pids, paths: paths.iter().collect() };
            onsets.add(scan, found).pinned_by = pinned_by;
        }
    }

    /// Finds the processes that keep an empty namespace alive, through a descriptor or a thread that has
    /// entered it.
    fn pins(&mut self, scan: &mut Scan, device: Device, copies: &[(u32, Text)]) -> Vec<u32> {
        let namespaces = copies.iter().map(|(namespace, _)| *namespace);
        let empty: Vec<_> =
            namespaces.filter(|namespace| scan.threads.in_namespace(*namespace).is_empty()).collect();
        if empty.is_empty() {
            return Vec::new();
        }
        let mut known = self.pins.remove(&device).unwrap_or_default();
        let mut pids = known.get(|| {
            let references = scan.references();
            scan.kernel.namespace_holders(&empty, &references)
        });
        self.pins.insert(device, known);
        pids.extend(
            scan.threads
                .threads
                .iter()
                .filter(|thread| empty.contains(&thread.mount_ns()))
                .map(|thread| thread.pid()),
        );
        pids.retain(|pid| scan.threads.living(*pid).is_some() && *pid != std::process::id());
        let pids: Vec<_> = pids.into_iter().take(MAX_PINS).collect();
        scan.suspects.extend(&pids);
        pids
    }
}

/// A namespace with no visible process may belong to another node, unless this node unmounted that directory.
fn is_left_behind(
    scan: &Scan,
    calls: &MountCalls,
    (namespace, directory): &(u32, Text),
    suspect: &Suspect,
) -> bool {
    let was_unmounted = key(directory).is_some_and(|key| calls.unmounts.get(&key).is_some());
    let is_inhabited = !scan.threads.in_namespace(*namespace).is_empty();
    (was_unmounted || (is_inhabited && (suspect.unmount.is_some() || key(directory).is_some())))
        && !has_own_kubelet(scan, *namespace)
}

/// Says whether a mount is in use and not a leftover: it is the driver's or daemon's own staging, or another
/// pod's.
fn is_in_use(
    scan: &Scan,
    readers: &Readers,
    device: Device,
    (namespace, directory): &(u32, Text),
    suspect: &Suspect,
) -> bool {
    let (pids, unmount) = (scan.threads.in_namespace(*namespace), suspect.unmount.as_ref());
    let owner = unmount.and_then(|call| VolumePath::parse(call.target.as_ref()?)?.pod_uid);
    let user = pids.first().and_then(|pid| cgroup::pod_uid(&scan.kernel.cgroup(scan.threads.living(*pid)?)));
    key(directory).is_none()
        && (unmount.is_some_and(|call| call.caller.mount_ns == *namespace)
            || readers.all().filter_map(|reader| reader.daemon(device)).any(|daemon| pids.contains(&daemon))
            || owner.zip(user).is_some_and(|(owner, user)| owner != user))
}
