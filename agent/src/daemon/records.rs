//! Turns named calls, helpers and incidents into journal records.

use crate::{
    export::{NamedCsiCall, NamedHelper, NamedOperation},
    model::{
        Caller, Change, Clock, Incident, Moment, VolumeMount,
        fuse::Reply,
        journal::{CsiWork, FuseRequest, Record, Work},
    },
};

/// These limits let an incident be found by path or PID, but keep one record from filling the journal.
const MAX_PATHS: usize = 64;
const MAX_IDS: usize = 1024;

pub fn incident(change: &Change, incident: &Incident) -> Record {
    Record::Incident {
        incident: Box::new(incident.clone()),
        paths: change.finding.paths.iter().take(MAX_PATHS).cloned().collect(),
        ids: change.finding.ids.iter().take(MAX_IDS).copied().collect(),
    }
}

fn work(
    process: &Caller,
    (start, end): (Moment, Moment),
    uses: &[VolumeMount],
    replies: &[Reply],
    clock: &Clock,
) -> Work {
    let millis = |from: Moment, to: Moment| (to - from).as_micros() as f64 / 1000.0;
    let request = |reply: &Reply| FuseRequest {
        opcode: reply.opcode.to_string(),
        offset_ms: millis(start, reply.sent),
        duration_ms: millis(reply.sent, reply.ended),
    };
    let mut pods: Vec<_> = uses.iter().filter_map(|each| each.pod.clone()).collect();
    pods.dedup();
    Work {
        time: clock.rfc3339(end),
        duration_ms: millis(start, end),
        name: process.comm.clone(),
        command: None,
        pid: process.pid,
        comm: process.comm.clone(),
        helper_pid: None,
        source: None,
        target: None,
        fstype: None,
        error: None,
        pods,
        volume: uses.first().map(|each| each.volume.clone()),
        trace_id: None,
        fuse_requests: replies.iter().map(request).collect(),
        csi: None,
        csi_call_id: None,
    }
}

/// Returns `None` if the call has not ended.
pub fn operation(named: &NamedOperation, trace_id: Option<u128>, clock: &Clock) -> Option<Record> {
    let call = &named.operation;
    Some(Record::Work(Box::new(Work {
        name: call.syscall.to_string().into(),
        helper_pid: call.helper.as_ref().map(|helper| helper.process.pid),
        csi_call_id: call.csi_call.as_ref().map(|above| above.lasting_id()),
        source: call.source.clone(),
        target: call.target.clone(),
        fstype: call.fstype.clone(),
        error: call.errno.map(|errno| errno.to_string()),
        trace_id: trace_id.map(|id| format!("{id:032x}")),
        ..work(&call.caller, (call.started, call.ended?), &named.uses, &call.fuse_replies, clock)
    })))
}

pub fn helper(named: &NamedHelper, trace_id: Option<u128>, clock: &Clock) -> Option<Record> {
    let helper = &named.helper;
    Some(Record::Work(Box::new(Work {
        command: Some(helper.command_line()),
        helper_pid: helper.parent.as_ref().map(|parent| parent.process.pid),
        csi_call_id: helper.csi_call.as_ref().map(|above| above.lasting_id()),
        target: helper.paths.first().cloned(),
        error: named.ending.filter(|ending| helper.failed(*ending)).map(|ending| helper.outcome(ending)),
        trace_id: trace_id.map(|id| format!("{id:032x}")),
        ..work(&helper.process, (helper.started, named.ended?), &named.uses, &named.fuse_replies, clock)
    })))
}

/// Returns `None` if the call has not ended.
pub fn csi_call(named: &NamedCsiCall, trace_id: Option<u128>, clock: &Clock) -> Option<Record> {
    let (call, outcome) = (&named.call, named.outcome.as_ref()?);
    Some(Record::Work(Box::new(Work {
        name: call.request.method.clone(),
        target: call.path().cloned(),
        error: named.failure().map(|outcome| outcome.code.to_string()),
        trace_id: trace_id.map(|id| format!("{id:032x}")),
        csi: Some(CsiWork { driver: named.driver.clone(), message: outcome.message.clone() }),
        csi_call_id: Some(call.lasting_id()),
        ..work(&call.kubelet, (call.started, outcome.time), &named.uses, &named.fuse_replies, clock)
    })))
}
