//! Names the CSI driver behind a socket, and finds its pod. A socket's directory need not have the driver's name.

use super::Names;
use crate::{
    cluster::PodFacts,
    model::{
        Moment, Text, VolumeMount,
        bounded::Cache,
        cgroup,
        csi::{Call, DriverPod},
        kubelet::VolumePath,
    },
    util::{self, distinct, lock},
};
use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

const MAX_SOCKETS: usize = 256;
/// The search for a name that was not found is repeated after this time.
const RETRY_AFTER: Duration = Duration::from_secs(10);
/// The sidecars of a driver's pod usually have one of these words in their names.
const SIDECARS: [&str; 3] = ["registrar", "liveness", "probe"];

/// The key is the path that kubelet dials.
pub struct Drivers(Mutex<Cache<Text, Known>>);

#[derive(Clone, Default)]
struct Known {
    name: Option<Text>,
    searched: Option<Moment>,
    /// This process read the latest call.
    pid: Option<u32>,
}

impl Default for Drivers {
    fn default() -> Self {
        Self(Mutex::new(Cache::new(MAX_SOCKETS)))
    }
}

impl Drivers {
    fn change<T>(&self, socket: &Text, change: impl FnOnce(&mut Known) -> T) -> T {
        let mut all = lock(&self.0);
        let mut known = all.remove(socket).unwrap_or_default();
        let result = change(&mut known);
        all.insert(socket.clone(), known);
        result
    }

    pub fn pids(&self) -> Vec<u32> {
        lock(&self.0).iter().filter_map(|(_, known)| known.pid).collect()
    }

    pub fn process_ended(&self, pid: u32) {
        lock(&self.0).retain(|_, known| {
            known.pid.take_if(|own| *own == pid);
            true
        });
    }

    pub fn socket_of(&self, name: &Text) -> Option<Text> {
        let all = lock(&self.0);
        all.iter()
            .filter(|(_, known)| known.name.as_ref() == Some(name))
            .map(|(socket, _)| socket)
            .min()
            .cloned()
    }
}

/// Returns the directory below kubelet's `plugins`, or else the one that holds the last name of the path.
fn plugin_directory(path: &str) -> &str {
    let below = path.rsplit_once("plugins/").and_then(|(_, below)| below.split('/').next());
    below.or_else(|| path.rsplit('/').nth(1)).unwrap_or(path)
}

fn has_registry(pod: &PodFacts) -> bool {
    pod.plugin_paths.iter().any(|path| path.as_str().ends_with("/plugins_registry"))
}

impl Names {
    /// Also remembers the process that has read the call as a driver.
    pub fn driver_of_call(&self, call: &Call) -> Text {
        let known = self.drivers.change(&call.socket, |known| {
            known.pid = Some(call.driver_pid);
            known.name.clone()
        });
        known.unwrap_or_else(|| {
            let mut paths = call.paths().filter_map(VolumePath::parse);
            let name = paths.find_map(|path| self.of_path(&path).volume.driver);
            self.drivers.change(&call.socket, |known| known.name = known.name.take().or(name));
            self.driver_at(&call.socket)
        })
    }

    pub fn driver_at(&self, socket: &Text) -> Text {
        let now = util::now();
        let is_due = |known: &mut Known| {
            let is_due = known.name.is_none() && known.searched.is_none_or(|time| now - time >= RETRY_AFTER);
            known.searched = is_due.then_some(now).or(known.searched);
            is_due
        };
        let found = self.drivers.change(socket, is_due).then(|| self.registered_as(socket)).flatten();
        let name = self.drivers.change(socket, |known| {
            known.name = known.name.take().or(found);
            known.name.clone()
        });
        name.unwrap_or_else(|| plugin_directory(socket.as_str()).into())
    }

    /// A driver's registrar runs in the driver's own process, or in its pod.
    fn registered_as(&self, socket: &Text) -> Option<Text> {
        let survey = self.sockets.within(Duration::ZERO);
        let driver = survey.at(socket).next();
        let pod = driver.and_then(|driver| cgroup::pod_uid(&driver.cgroup));
        let pod = pod.or_else(|| Some(self.pod_with_socket(socket)?.pod.uid.clone()));
        let own = survey.registrations().filter(|(_, registrar)| {
            driver.is_some_and(|driver| driver.pid == registrar.pid)
                || (pod.is_some() && cgroup::pod_uid(&registrar.cgroup) == pod)
        });
        // A pod with several drivers does not show which name belongs to which socket.
        let names: Vec<Text> = own.map(|(name, _)| name.into()).collect();
        <[Text; 1]>::try_from(distinct(names.iter())).ok().map(|[name]| name)
    }

    /// Lists the volume of a call, and the pods that use it. The request fills in what the node's files lack.
    pub fn uses_of_call(&self, call: &Call, driver: &Text) -> Vec<VolumeMount> {
        let Some(path) = call.path() else { return Vec::new() };
        let unknown = || vec![VolumeMount { path: path.clone(), pod: None, volume: Default::default() }];
        let mut uses = VolumePath::parse(path).map_or_else(unknown, |path| self.all_of_path(&path));
        if let Some(VolumeMount { volume, .. }) = uses.first_mut() {
            volume.handle = volume.handle.take().or_else(|| call.request.volume_id.clone());
            volume.driver.get_or_insert_with(|| driver.clone());
        }
        uses
    }

    /// Returns the newest pod that passes `test`.
    fn newest_pod(&self, test: impl Fn(&PodFacts) -> bool) -> Option<Arc<PodFacts>> {
        let pods = self.cluster.as_ref()?.pods.select(test).into_iter();
        pods.max_by_key(|pod| (!pod.facts.is_deleted, pod.since, pod.facts.pod.uid.clone()))
            .map(|pod| pod.facts)
    }

    fn pod_with_socket(&self, socket: &Text) -> Option<Arc<PodFacts>> {
        let (directory, _) = socket.as_str().rsplit_once('/')?;
        self.newest_pod(|pod| pod.plugin_paths.iter().any(|path| path == directory))
    }

    /// `cgroup` is that of the driver's process, which may have exited with its pod.
    pub fn pod_of_driver(
        &self,
        name: &Text,
        socket: Option<&Text>,
        cgroup: Option<&Text>,
    ) -> Option<DriverPod> {
        let (own, container) = cgroup.map(|cgroup| self.of_cgroup(cgroup)).unwrap_or_default();
        let has_directory = |pod: &PodFacts, test: &dyn Fn(&str) -> bool| {
            pod.plugin_paths
                .iter()
                .any(|path| path.as_str().contains("plugins/") && test(plugin_directory(path.as_str())))
        };
        let known = (own
            .as_ref()
            .filter(|pod| !self.is_deleted(&pod.uid))
            .and_then(|pod| self.facts(&pod.uid)))
        .or_else(|| self.pod_with_socket(socket?))
        .or_else(|| {
            self.newest_pod(|pod| has_registry(pod) && has_directory(pod, &|directory| name == directory))
        });
        let is_guess = known.is_none() && own.is_none();
        // A directory with a dot in its name is named after another driver.
        let may_be_it = |pod: &PodFacts| {
            has_registry(pod)
                && (pod.is_starting() || pod.troubles.iter().any(|container| container.waiting.is_some()))
                && !has_directory(pod, &|directory| directory.contains('.'))
        };
        let Some(facts) =
            known.or_else(|| self.newest_pod(may_be_it).filter(|_| is_guess && socket.is_none()))
        else {
            return own.map(|pod| DriverPod {
                pod,
                is_guess,
                is_starting: false,
                container,
                troubles: Vec::new(),
            });
        };
        let troubles = facts.troubles.clone();
        let mut failed = troubles.iter().filter(|container| container.ending.is_some()).peekable();
        let is_starting = failed.peek().is_none() && (facts.is_starting() || !troubles.is_empty());
        // The API forgets a container's ID when the container restarts.
        let main =
            failed.find(|container| !SIDECARS.iter().any(|word| container.name.as_str().contains(word)));
        let container = container.or(main.map(|container| container.name.clone()));
        Some(DriverPod { pod: facts.pod.clone(), is_guess, is_starting, container, troubles })
    }

    /// Returns when the first pod arrived that waits for this volume, if the volume has to be attached.
    pub fn attach_awaited_since(&self, driver: &Text, uses: &[VolumeMount]) -> Option<Moment> {
        let cluster = self.cluster.as_ref()?;
        let is_user =
            |pod: &PodFacts| uses.iter().flat_map(|each| &each.pod).any(|user| user.uid == pod.pod.uid);
        let since =
            cluster.pods.select(|pod| pod.is_starting() && is_user(pod)).iter().map(|pod| pod.since).min()?;
        let is_persistent = uses.iter().any(|each| each.volume.pv.is_some());
        (is_persistent && cluster.lookups.needs_attach(driver.as_str()).known()?).then_some(since)
    }
}
