//! What the node's own table shows: stacks, explosions, and binds of a bare directory.

use super::{Gatherer, Onset, Pass, csi_key, key};
use crate::{
    host,
    host::{Mount, MountTable},
    model::{Device, Moment, Text, faults::StateKind, kubelet::VolumePath},
    util,
};
use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

/// A driver that recovers a volume stacks a few on purpose.
const MAX_LAYERS: usize = 8;
/// A directory that is bound in several places has a few copies of each mount on it, never this many.
const MAX_COPIES: usize = 128;
/// One stack is an explosion only when it is this high.
const MAX_STACK: usize = 1024;
const GROWTH_WINDOW: Duration = Duration::from_secs(600);
const GROWTH_SAMPLES: usize = 256;
const MAX_STATES: usize = 256;

#[derive(Default)]
pub struct Findings {
    /// When the table that these come from was read, and when a call last changed a mount.
    pub read: Option<Moment>,
    changed: Moment,
    is_first_look: bool,
    counts: VecDeque<(Moment, usize)>,
    stacks: Vec<(Text, usize)>,
    /// The count, the limit, and the mount points of the most copied mount.
    explosion: Option<(usize, usize, Vec<Text>, usize)>,
    bare: Vec<Bare>,
    /// The device of the topmost mount on each volume directory.
    pub volumes: Arc<HashMap<Text, Device>>,
    /// For each FUSE connection that backs a volume: the directory that names it best.
    pub fuse_points: Arc<BTreeMap<Device, VolumePath>>,
    pub count: Option<usize>,
}

/// A mount that shows one of kubelet's volume directories itself, and not a filesystem mounted there.
#[derive(Clone)]
pub struct Bare {
    pub point: Text,
    pub directory: Text,
    pub key: Text,
    pub device: Device,
}

pub fn bare_mounts(table: &MountTable) -> Vec<Bare> {
    let bare = |mount: &Mount| {
        Some(Bare {
            key: csi_key(&mount.root)?,
            point: mount.point.clone(),
            directory: mount.root.clone(),
            device: mount.device,
        })
    };
    table
        .all()
        .iter()
        .filter(|mount| !mount.covered && mount.root.as_bytes().len() > 1)
        .filter_map(bare)
        .take(MAX_STATES)
        .collect()
}

impl Findings {
    pub fn changed(&mut self, time: Moment) {
        self.changed = self.changed.max(time);
    }

    pub fn has_any(&self) -> bool {
        !self.stacks.is_empty() || self.explosion.is_some() || !self.bare.is_empty()
    }

    /// Whether the table was read after `time`.
    pub fn is_newer_than(&self, time: Moment) -> bool {
        self.read.is_some_and(|read| read > time)
    }
}

impl Gatherer {
    pub(super) fn check_table(&mut self) {
        // Mounts also go without a call, when their directory is removed.
        if self.mounts.table.is_newer_than(self.mounts.table.changed) && !self.mounts.table.has_any() {
            return;
        }
        let Ok(table) = self.node.mounts() else { return };
        let read = Moment(util::now().0.saturating_sub(table.age().as_nanos() as u64));
        let findings = &mut self.mounts.table;
        if findings.read.is_some_and(|known| read - known < Duration::from_millis(1)) {
            return;
        }
        findings.is_first_look = findings.read.replace(read).is_none()
            || (findings.is_first_look && findings.changed == Moment(0));
        self.mounts.former.note(&table, read, |device| self.inspector.filesystem(device).is_some());
        let count = table.all().len();
        findings.counts.retain(|(time, _)| read - *time < GROWTH_WINDOW);
        if findings.counts.len() < GROWTH_SAMPLES
            && findings.counts.back().is_none_or(|(_, last)| *last != count)
        {
            findings.counts.push_back((read, count));
        }
        let mut layers: HashMap<_, usize> = HashMap::new();
        table.all().iter().for_each(|mount| *layers.entry(&mount.point).or_default() += 1);
        let volumes = table
            .all()
            .iter()
            .filter(|mount| !mount.covered)
            .filter_map(|mount| Some((key(&mount.point)?, mount.device)));
        findings.volumes = Arc::new(volumes.collect());
        (findings.count, findings.fuse_points) = (Some(count), Arc::new(fuse_points(&table)));
        findings.explosion = explosion(&table);
        let is_copied = |point: &Text| {
            findings.explosion.as_ref().is_some_and(|(_, _, points, _)| points.contains(point))
        };
        let stacks = layers.into_iter().filter(|(point, layers)| {
            *layers > MAX_LAYERS && VolumePath::parse(point).is_some() && !is_copied(point)
        });
        findings.stacks = stacks.map(|(point, layers)| (point.clone(), layers)).take(MAX_STATES).collect();
        let mut bare = bare_mounts(&table);
        bare.retain(|bare| {
            VolumePath::parse(&bare.point).is_some_and(|path| path.pod_uid.is_some())
                && self.was_meant_to_be_mounted(bare)
        });
        self.mounts.table.bare = bare;
    }

    /// Host-path drivers hand out bare directories on purpose, so there must be evidence.
    pub(super) fn was_meant_to_be_mounted(&self, bare: &Bare) -> bool {
        self.mounts.attempts.get(&bare.key).is_some() || self.is_mounted_over(bare)
    }

    fn is_mounted_over(&self, bare: &Bare) -> bool {
        self.mounts.table.volumes.get(&bare.key).is_some_and(|device| *device != bare.device)
    }
}

fn fuse_points(table: &MountTable) -> BTreeMap<Device, VolumePath> {
    let fuse = table.all().iter().filter(|mount| !mount.covered && mount.fstype.as_str().starts_with("fuse"));
    let mut points: Vec<_> =
        fuse.filter_map(|mount| Some((mount.device, VolumePath::parse(&mount.point)?))).collect();
    // Of equal keys the last stays.
    points.sort_by_key(|(_, path)| path.name.clone());
    points.into_iter().collect()
}

fn explosion(table: &MountTable) -> Option<(usize, usize, Vec<Text>, usize)> {
    let (count, limit) = (table.all().len(), host::mount_limit());
    let mut by_source: HashMap<_, Vec<&Mount>> = HashMap::new();
    table
        .all()
        .iter()
        .for_each(|mount| by_source.entry((mount.device, &mount.root)).or_default().push(mount));
    // Many binds of one volume are on as many directories. Copies are all on the same one.
    let is_multiplying = |mounts: &Vec<&Mount>| {
        let mut by_place: HashMap<_, Vec<_>> = HashMap::new();
        mounts.iter().for_each(|mount| by_place.entry(table.place(mount)).or_default().push(&mount.point));
        by_place.values().any(|points| {
            points.len()
                >= if points.iter().all(|point| *point == points[0]) { MAX_STACK } else { MAX_COPIES }
        })
    };
    let multiplying = by_source
        .values()
        .filter(|mounts| mounts.len() >= MAX_COPIES && is_multiplying(mounts))
        .max_by_key(|mounts| mounts.len());
    let most = multiplying
        .or_else(|| by_source.values().max_by_key(|mounts| mounts.len()).filter(|_| count >= limit / 2))?;
    let points = most.first().into_iter().chain(most.iter().rev().take(16)).map(|mount| mount.point.clone());
    Some((count, limit, points.collect(), most.len()))
}

impl Pass<'_> {
    pub(super) fn add_table_states(&mut self) {
        let findings = &self.gatherer.mounts.table;
        let first_sight: Onset = (findings.read.unwrap_or_default(), findings.is_first_look);
        let (stacks, explosion, bare) =
            (findings.stacks.clone(), findings.explosion.clone(), findings.bare.clone());
        let earlier = findings.counts.iter().min_by_key(|(_, count)| *count).copied();
        for (point, layers) in stacks {
            let call = self.gatherer.mounts.latest(|call| call.target.as_ref() == Some(&point));
            self.add_state(
                point.clone(),
                first_sight,
                StateKind::Stacked { point: point.clone(), layers },
                call,
                Vec::new(),
                &[&point],
            );
        }
        if let Some((count, limit, points, copies)) = explosion {
            let holds_a_copy = |path: &Text| path != "/" && points.iter().any(|point| point.is_within(path));
            let call = self.gatherer.mounts.latest(|call| {
                call.target.iter().chain(call.source.iter().filter(|_| call.is_bind())).any(holds_a_copy)
            });
            let kind = StateKind::Explosion {
                count,
                limit,
                earlier: earlier.filter(|(_, earlier)| *earlier < count),
                most_copied: points[0].clone(),
                copies,
            };
            self.add_state(
                "explosion".into(),
                first_sight,
                kind,
                call,
                Vec::new(),
                &points.iter().collect::<Vec<_>>(),
            );
        }
        bare.iter().for_each(|bare| self.add_bare(bare, first_sight, None));
    }

    /// `namespace` is `None` for the node's.
    pub(super) fn add_bare(&mut self, bare: &Bare, first_sight: Onset, namespace: Option<u32>) {
        let mounts = &self.gatherer.mounts;
        let is_its_bind = |call: &crate::model::Operation| match namespace {
            Some(namespace) => {
                call.caller.mount_ns == namespace && call.source.as_ref().and_then(csi_key).is_some()
            }
            None => call.target.as_ref() == Some(&bare.point),
        };
        let call = mounts.latest(is_its_bind);
        let (attempt, is_mounted_now) =
            (mounts.attempts.get(&bare.key).cloned(), self.gatherer.is_mounted_over(bare));
        // The directory's own path starts at its filesystem's root, which need not be the node's.
        let directory = self
            .gatherer
            .node
            .mounts()
            .ok()
            .and_then(|table| table.path_of(bare.device, &bare.directory))
            .unwrap_or(bare.directory.clone());
        let kind = StateKind::Bare {
            point: bare.point.clone(),
            directory: directory.clone(),
            attempt,
            is_mounted_now,
        };
        let pids =
            namespace.map(|namespace| self.thread_index.in_namespace(namespace).to_vec()).unwrap_or_default();
        let source = call.as_ref().and_then(|call| call.source.clone());
        let paths: Vec<_> = [&bare.point, &directory].into_iter().chain(&source).collect();
        self.add_state(
            Text::path([b"bare".as_slice(), bare.key.as_bytes()]),
            first_sight,
            kind,
            call,
            pids,
            &paths,
        );
    }
}
