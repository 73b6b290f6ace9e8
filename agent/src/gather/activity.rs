//! Reports current activity, faulty or not: the calls in flight and the traffic of each daemon's connection.

use super::{overview::traffic_on_node, sources::Sources};
use crate::{
    kernel::ThreadIndex,
    model::{
        Activity, Culprit, Device, LiveConnection, Operation, RunningCall, RunningCsiCall, csi,
        fuse::Traffic, kubelet::VolumePath,
    },
    util,
};
use std::sync::Arc;

const MAX_CALLS: usize = 256;
const MAX_CONNECTIONS: usize = 1024;
const MAX_USES: usize = 16;

pub fn activity(
    sources: &mut Sources,
    mut calls: Vec<Operation>,
    mut csi_calls: Vec<Arc<csi::Call>>,
) -> Activity {
    calls.sort_by_key(|call| call.started);
    let call_count = calls.len();
    let named = |call: Operation| RunningCall {
        place: call.volume_path().map(|path| sources.names.of_path(&path)),
        call,
    };
    let calls = calls.into_iter().take(MAX_CALLS).map(named).collect();
    csi_calls.sort_by_key(|call| call.started);
    let named = |call: Arc<csi::Call>| {
        let driver = sources.names.driver_of_call(&call);
        let uses = sources.names.uses_of_call(&call, &driver);
        RunningCsiCall {
            place: uses.iter().find(|each| each.pod.is_some()).or(uses.first()).cloned(),
            driver,
            call,
        }
    };
    let csi_calls = csi_calls.into_iter().take(RunningCsiCall::MAX_LISTED).map(named).collect();
    let mounts = sources.node.mounts().unwrap_or_default();
    let threads = sources.sweep(true, &mut Vec::new());
    let thread_index = ThreadIndex::new(&threads);
    let traffic = traffic_on_node(sources, &mounts, MAX_CONNECTIONS);
    let describe = |traffic: Traffic| {
        let device = Device(traffic.connection);
        let visible = || mounts.of_device(device).filter(|mount| !mount.covered);
        let daemon = sources
            .readers
            .all()
            .find_map(|reader| reader.daemon(device))
            .and_then(|pid| thread_index.living(pid))
            .map(|thread| {
                let (pod, container) = sources.names.of_cgroup(&sources.kernel.cgroup(thread));
                Culprit {
                    pid: Some(thread.pid()),
                    comm: Some(thread.comm()),
                    pod,
                    container,
                    ..Culprit::default()
                }
            });
        let mut paths: Vec<_> = visible().filter_map(|mount| VolumePath::parse(&mount.point)).collect();
        paths.sort_by_key(|path| path.pod_uid.is_none());
        LiveConnection {
            traffic,
            fstype: mounts.of_device(device).next().map(|mount| mount.fstype.clone()).unwrap_or_default(),
            mount_point: visible().next().map(|mount| mount.point.clone()),
            daemon,
            uses: paths.iter().take(MAX_USES).map(|path| sources.names.of_path(path)).collect(),
        }
    };
    Activity {
        time: util::now(),
        calls,
        call_count,
        csi_calls,
        connections: traffic.into_iter().map(describe).collect(),
    }
}
