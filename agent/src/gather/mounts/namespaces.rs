//! Checks other mount namespaces for volumes that never reached the node, and for containers that got the
//! bare directory instead of the volume.

use super::{
    calls::MountCalls,
    keys::{csi_key, key},
    onsets::{Found, Onset, Onsets},
    sightings::{Evidence, Sightings},
    table::{Bare, Findings, bare_mounts},
};
use crate::{
    backend::api::Scan,
    host::{Mount, MountTable},
    model::{
        Device, Moment, Role, Text,
        bounded::Cache,
        faults::{Propagation, StateKind},
    },
    util::{self, Fresh},
};
use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

const MAX_WATCHED: usize = 8192;
const MAX_PER_NAMESPACE: usize = 256;
/// One scan may spend this long on tables that it has not read before. Later scans read the rest.
const READING_TIME: Duration = Duration::from_millis(150);
/// A read fails if it times out, or if its process has just exited. The last good table is used for this
/// long.
const GIVEN_UP_AFTER: Duration = Duration::from_secs(60);

pub struct Watchlist {
    watched: HashMap<u32, Watched>,
    /// Maps a volume directory to the namespaces that show it bare, while nothing suggests that this is
    /// wrong.
    dormant: Cache<Text, Vec<u32>>,
}

/// Holds the facts about the node that a namespace's mounts are compared with.
pub struct Context<'a> {
    pub calls: &'a MountCalls,
    pub onsets: &'a mut Onsets,
    pub table: &'a mut Findings,
}

struct Watched {
    onset: Onset,
    contents: Fresh<Option<Arc<Contents>>>,
    /// The contents from the last successful read.
    latest: Option<Arc<Contents>>,
    failing_since: Option<Moment>,
    sightings: Sightings,
}

struct Contents {
    read: Range<Moment>,
    /// Mounts on CSI volumes' directories.
    volumes: Vec<OwnMount>,
    bare: Vec<Bare>,
}

struct OwnMount {
    point: Text,
    key: Text,
    device: Device,
    parent: Mount,
    /// A copied namespace lists its mounts in tree order. This mount is out of that order, so it was added
    /// later.
    was_added: bool,
}

impl Default for Watchlist {
    fn default() -> Self {
        Self { watched: HashMap::new(), dormant: Cache::new(MAX_WATCHED) }
    }
}

impl Watchlist {
    pub fn watch(&mut self, namespace: u32, since: Moment) {
        self.add(namespace, (since, false));
    }

    pub fn survey(&mut self, namespaces: Vec<u32>) {
        namespaces.into_iter().for_each(|namespace| self.add(namespace, (util::now(), true)));
    }

    fn add(&mut self, namespace: u32, onset: Onset) {
        if self.watched.len() < MAX_WATCHED {
            let watched = self.watched.entry(namespace).or_insert(Watched {
                onset,
                contents: Fresh::default(),
                latest: None,
                failing_since: None,
                sightings: Sightings::default(),
            });
            watched.contents = Fresh::default();
        }
    }

    /// Watches the namespaces that show a directory bare, now that a call has tried to mount a filesystem
    /// there.
    pub fn wake(&mut self, key: &Text, since: Moment) {
        self.dormant.remove(key).into_iter().flatten().for_each(|namespace| self.watch(namespace, since));
    }

    pub fn has_ripe(&self, cutoff: Moment) -> bool {
        self.watched.values().any(|watched| watched.onset.0 <= cutoff || watched.onset.1)
    }

    /// Says whether a decision needs a newer copy of the node's table.
    pub fn has_doubts(&self) -> bool {
        self.watched.values().any(|watched| watched.sightings.pending().next().is_some())
    }
}

fn contents(began: Moment, table: &MountTable, on_node: &HashMap<Text, Device>) -> Contents {
    let all = table.all();
    let own = |(index, mount): (usize, &Mount)| {
        let key =
            key(&mount.point).filter(|key| !on_node.contains_key(key) && csi_key(&mount.point).is_some())?;
        let parent = table.base(mount)?;
        let since_parent = all[..index].iter().rev().take_while(|other| other.id != parent.id);
        let was_added = since_parent.take(64).any(|other| !other.point.is_within(&parent.point));
        Some(OwnMount {
            point: mount.point.clone(),
            key,
            device: mount.device,
            parent: parent.clone(),
            was_added,
        })
    };
    let volumes = all
        .iter()
        .enumerate()
        .filter(|(_, mount)| !mount.covered && mount.point.as_bytes().len() > 32)
        .filter_map(own);
    let volumes = volumes.take(MAX_PER_NAMESPACE).collect();
    Contents { read: began..util::now(), volumes, bare: bare_mounts(table) }
}

impl Watchlist {
    /// Returns the filesystems that were mounted in another namespace, and so are not leaks. `keepers` are
    /// the namespaces that seem to have a leak.
    pub fn add_states(&mut self, scan: &mut Scan, mut node: Context, keepers: &HashSet<u32>) -> Vec<Device> {
        let mut watched: Vec<_> = self.watched.drain().collect();
        // Of the unread tables, read those of suspected leaks first, and then those that a call pointed to.
        watched.sort_by_key(|(namespace, each)| {
            (each.latest.is_none(), !keepers.contains(namespace), each.onset.1)
        });
        let (start, mut unpropagated, mut skipped) = (Instant::now(), Vec::new(), 0);
        for (namespace, mut each) in watched {
            let is_young = each.onset.0 > scan.cutoff && !each.onset.1;
            let is_late = each.latest.is_none() && start.elapsed() > READING_TIME;
            skipped += usize::from(is_late && !is_young);
            if is_young || is_late || self.inspect(scan, &mut node, namespace, &mut each, &mut unpropagated) {
                self.watched.insert(namespace, each);
            }
        }
        if skipped > 0 {
            scan.gap(format!("{skipped} mount namespaces have not been looked into yet."));
        }
        unpropagated
    }

    /// Returns true if the namespace must stay on the watchlist.
    fn inspect(
        &mut self,
        scan: &mut Scan,
        node: &mut Context,
        namespace: u32,
        watched: &mut Watched,
        unpropagated: &mut Vec<Device>,
    ) -> bool {
        if Some(namespace) == node.calls.node_namespace || has_own_kubelet(scan, namespace) {
            return false;
        }
        let table = &node.table;
        if watched.sightings.pending().any(|time| table.is_newer_than(time)) {
            watched.contents = Fresh::default();
        }
        let on_node = Arc::clone(&table.volumes);
        let read =
            || Some(Arc::new(contents(util::now(), &node.calls.view(scan, namespace)?.table, &on_node)));
        let found = watched.contents.get(read);
        if found.is_some() {
            watched.failing_since = None;
        } else if !is_worth_another_read(scan, namespace, watched) {
            return false;
        }
        let Some(found) = found.or_else(|| watched.latest.clone()) else { return true };
        let has_unseen = add_unpropagated(scan, node, namespace, watched, &found, unpropagated);
        watched.latest = Some(Arc::clone(&found));
        self.add_bare_binds(scan, node, namespace, watched.onset, &found) || has_unseen
    }

    /// Returns true if the namespace has a wrong bind of a bare directory.
    fn add_bare_binds(
        &mut self,
        scan: &mut Scan,
        node: &mut Context,
        namespace: u32,
        onset: Onset,
        found: &Contents,
    ) -> bool {
        let mut has_any = false;
        // A copy of one of the node's own mounts is reported for the node.
        for bare in found.bare.iter().filter(|bare| key(&bare.point).is_none()) {
            if node.table.was_meant_to_be_mounted(node.calls, bare) {
                node.table.add_bare(scan, node.calls, node.onsets, bare, onset, Some(namespace));
                has_any = true;
            } else {
                let dormant = &mut self.dormant;
                let mut namespaces = dormant.remove(&bare.key).unwrap_or_default();
                namespaces
                    .retain(|other| *other != namespace && !scan.threads.in_namespace(*other).is_empty());
                dormant.insert(bare.key.clone(), [namespaces, vec![namespace]].concat());
            }
        }
        has_any
    }
}

fn is_worth_another_read(scan: &mut Scan, namespace: u32, watched: &mut Watched) -> bool {
    if scan.threads.in_namespace(namespace).is_empty() {
        return false;
    }
    // A single failure is normal when a container exits.
    if watched.failing_since.is_some() {
        scan.gap(format!("The table of mount namespace {namespace} cannot be read."));
    }
    let now = scan.snapshot.clock.now;
    now - *watched.failing_since.get_or_insert(now) < GIVEN_UP_AFTER
}

/// Returns true if the namespace has, or may have, a mount that did not reach the node.
fn add_unpropagated(
    scan: &mut Scan,
    node: &mut Context,
    namespace: u32,
    watched: &mut Watched,
    found: &Contents,
    unpropagated: &mut Vec<Device>,
) -> bool {
    let on_node = Arc::clone(&node.table.volumes);
    let (mut earlier, known) = (std::mem::take(&mut watched.sightings), unpropagated.len());
    for mount in found.volumes.iter().filter(|mount| !on_node.contains_key(&mount.key)) {
        let call = node
            .calls
            .latest(|call| call.caller.mount_ns == namespace && call.target.as_ref() == Some(&mount.point));
        if call.is_none() && !was_mounted_here(scan, node.calls, namespace, mount) {
            continue;
        }
        unpropagated.push(mount.device);
        let unmounted = node.calls.unmounts.get(&mount.key).and_then(|call| call.ended);
        let onset = match call.as_ref().filter(|call| unmounted < call.ended) {
            Some(call) => (call.started, false),
            None if watched.latest.is_some() => (found.read.end, false),
            None => watched.onset,
        };
        let node_read = node.table.read.unwrap_or_default();
        let evidence = Evidence { onset, namespace_read: found.read.clone(), node_read, unmounted };
        let Some(first_sight) = watched.sightings.renew(&mut earlier, &mount.key, evidence) else {
            continue;
        };
        let propagation = match mount.parent {
            Mount { is_shared: true, .. } => Propagation::OtherGroup,
            Mount { is_slave: true, .. } => Propagation::Slave,
            _ => Propagation::Private,
        };
        let kind = StateKind::NotPropagated {
            point: mount.point.clone(),
            namespace,
            barrier: mount.parent.point.clone(),
            propagation,
        };
        let subject = Text::path([b"unpropagated".as_slice(), mount.key.as_bytes()]);
        let (pids, paths) = (scan.threads.in_namespace(namespace).to_vec(), vec![&mount.point]);
        node.onsets.add(scan, Found { subject, first_sight, kind, call, pids, paths });
    }
    watched.sightings.pending().for_each(|time| node.table.changed(time));
    unpropagated.len() > known
}

/// A cluster inside a pod has volumes that do not belong to this node.
pub fn has_own_kubelet(scan: &Scan, namespace: u32) -> bool {
    has_role(scan, namespace, Role::Kubelet)
}

fn has_role(scan: &Scan, namespace: u32, role: Role) -> bool {
    scan.threads
        .in_namespace(namespace)
        .iter()
        .filter_map(|pid| scan.threads.living(*pid))
        .any(|thread| scan.names.role(thread.pid(), &thread.comm()) == Some(role))
}

/// Guesses whether a mount was made in this namespace rather than copied into it, when the call was not seen.
fn was_mounted_here(scan: &Scan, calls: &MountCalls, namespace: u32, mount: &OwnMount) -> bool {
    let was_on_node = calls.unmounts.get(&mount.key).is_some();
    // The node's unmount would have reached a slave.
    !was_on_node && (mount.parent.is_slave || mount.was_added || has_role(scan, namespace, Role::Driver))
}
