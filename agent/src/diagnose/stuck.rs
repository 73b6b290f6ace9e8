//! Says which work a case holds up, so that its incident closes as recovered only when that work succeeds.

use super::{case::Case, trail};
use crate::model::{
    Cause, Resource, Root, StuckWork,
    snapshot::{RpcKind, Wait},
};
use std::collections::BTreeSet;

const MAX_JOBS: usize = 64;
const MAX_MOUNTS: usize = 256;

/// `sample` is the waits that the incident lists as victims.
pub fn work(case: &Case, sample: &[&Wait]) -> StuckWork {
    let snapshot = case.snapshot;
    let waits = || case.waits.iter().copied().chain(case.abandoned.iter().map(|each| &each.last));
    let filesystems =
        || case.filesystems.iter().filter_map(|device| Some((*device, snapshot.filesystems.get(device)?)));

    let mounts = filesystems().flat_map(|(device, filesystem)| {
        let former =
            filesystem.uses.iter().map(|each| &each.path).filter(|_| filesystem.mount_points.is_empty());
        filesystem.mount_points.iter().chain(former).map(move |point| (device, point.clone()))
    });
    let mounts: Vec<_> = mounts.take(MAX_MOUNTS).collect();

    let root = filesystems().find(|(device, _)| case.root == Root::Filesystem(*device));
    let connection = root.and_then(|(device, filesystem)| Some((device, filesystem.fuse.as_ref()?)));
    let oldest = connection.and_then(|(_, connection)| connection.oldest).map(|(opcode, _)| opcode);
    let requests = connection.filter(|(_, connection)| connection.answers.is_some()).map(|(device, _)| {
        let own = waits().filter(|wait| wait.obstacle.resource == Some(Resource::Filesystem(device)));
        (device, own.filter_map(|wait| wait.obstacle.request).chain(oldest).collect())
    });

    // What the probes keep of a connection goes with it, and one that is not on the node can go at any time.
    let is_told_by_requests = requests.is_some() && !mounts.is_empty();
    // The probes see no answer to a request that is older than the agent.
    let threads =
        sample.iter().filter(|wait| wait.call.is_none() && (!is_told_by_requests || wait.age.is_lower_bound));

    // Where only some calls stall, the success of any other shows nothing.
    let kind_of = |device| {
        let own = waits().filter(|wait| wait.obstacle.resource == Some(Resource::Filesystem(device)));
        let kind = own.map(trail::rpc_kind).max().unwrap_or(RpcKind::Any);
        match case.cause {
            Cause::ServerUnreachable => Some(RpcKind::Any),
            _ => Some(kind).filter(|kind| *kind != RpcKind::Any),
        }
    };
    let rpc_calls = filesystems().filter_map(|(device, filesystem)| {
        let kind = kind_of(device)?;
        Some((device, kind, filesystem.rpc_calls?.of(kind).after.1))
    });

    // A loop that only follows from another fault goes on as an incident of its own when that fault is over.
    let is_a_loop = matches!(case.root, Root::Retry(..) | Root::Path(Cause::HelperFailed, _));
    let loops = (case.calls.iter().map(|each| each.call.job()))
        .chain(case.failures.iter().map(|each| each.helper.job()));
    let waiting = sample.iter().map(|wait| match &wait.call {
        Some(call) => call.job(),
        None => wait.helper.as_ref()?.job(),
    });
    let running = case.helpers.iter().map(|each| each.helper.job());
    let jobs: BTreeSet<_> = loops.filter(|_| is_a_loop).chain(waiting).chain(running).flatten().collect();

    StuckWork {
        threads: threads.map(|wait| (wait.tids[0], wait.syscall.clone())).collect(),
        jobs: jobs.into_iter().take(MAX_JOBS).collect(),
        mounts,
        requests,
        rpc_calls: rpc_calls.collect(),
        has_waits: waits().next().is_some() || oldest.is_some(),
        ..StuckWork::default()
    }
}
