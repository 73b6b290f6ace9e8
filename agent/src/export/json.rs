//! Formats the agent's JSON output, one object on each line.

use super::{NamedCsiCall, NamedHelper, NamedOperation, Trace};
pub use crate::model::view::json_line as line;
use crate::model::{
    Caller, Clock, Incident, Pod, Status, Syscall, Text, Volume, VolumeMount, snapshot::SCHEMA,
};
use serde::Serialize;
use serde_json::json;
use std::time::Duration;

fn event(event: &'static str, body: impl Serialize) -> String {
    #[derive(Serialize)]
    struct Event<T> {
        event: &'static str,
        #[serde(flatten)]
        body: T,
    }
    line(&Event { event, body })
}

fn millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

/// `name` is `ready`, or `probes` for a later change.
pub fn status(name: &'static str, status: &Status) -> String {
    #[derive(Serialize)]
    struct Body<'a> {
        schema: u32,
        #[serde(flatten)]
        status: &'a Status,
    }
    event(name, Body { schema: SCHEMA, status })
}

pub fn lost(what: &str, count: u64) -> String {
    #[derive(Serialize)]
    struct Body<'a> {
        what: &'a str,
        count: u64,
    }
    event("lost", Body { what, count })
}

pub fn incident(incident: &Incident) -> String {
    event("incident", incident)
}

/// These fields say who made the call, and on whose volume.
#[derive(Serialize)]
struct Parties<'a> {
    pid: u32,
    comm: &'a Text,
    uid: u32,
    cgroup: &'a Text,
    mount_ns: u32,
    pod: Option<&'a Pod>,
    pods: Vec<&'a Pod>,
    caller_pod: Option<&'a Pod>,
    volume: Option<&'a Volume>,
    trace_id: Option<String>,
}

impl<'a> Parties<'a> {
    fn new(
        process: &'a Caller,
        uses: &'a [VolumeMount],
        caller_pod: Option<&'a Pod>,
        trace_id: Option<u128>,
    ) -> Self {
        let mut pods: Vec<_> = uses.iter().filter_map(|each| each.pod.as_ref()).collect();
        pods.dedup();
        Self {
            pid: process.pid,
            comm: &process.comm,
            uid: process.uid,
            cgroup: &process.cgroup,
            mount_ns: process.mount_ns,
            pod: uses.first().and_then(|each| each.pod.as_ref()),
            pods,
            caller_pod,
            volume: uses.first().map(|each| &each.volume),
            trace_id: trace_id.map(|id| format!("{id:032x}")),
        }
    }
}

/// A call that has not ended is `overdue`.
pub fn operation(named: &NamedOperation, clock: &Clock, trace_id: Option<u128>) -> String {
    #[derive(Serialize)]
    struct Body<'a> {
        time: String,
        syscall: Syscall,
        tid: u32,
        source: Option<&'a Text>,
        target: Option<&'a Text>,
        fstype: Option<&'a Text>,
        flags: &'a [Text],
        options: &'a [Text],
        errno: Option<String>,
        duration_ms: Option<f64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        age_ms: Option<f64>,
        sequence: Option<&'a [Syscall]>,
        #[serde(flatten)]
        parties: Parties<'a>,
    }
    let call = &named.operation;
    let body = Body {
        time: clock.rfc3339(call.ended.unwrap_or(clock.now)),
        syscall: call.syscall,
        tid: call.tid,
        source: call.source.as_ref(),
        target: call.target.as_ref(),
        fstype: call.fstype.as_ref(),
        flags: &call.flags,
        options: &call.options,
        errno: call.errno.map(|errno| errno.to_string()),
        duration_ms: call.ended.map(|ended| millis(ended - call.started)),
        age_ms: call.ended.is_none().then(|| millis(clock.now - call.started)),
        sequence: call.sequence.as_ref().map(|sequence| sequence.calls.as_slice()),
        parties: Parties::new(&call.caller, &named.uses, named.caller_pod.as_ref(), trace_id),
    };
    event(if call.ended.is_some() { "operation" } else { "overdue" }, body)
}

pub fn helper(named: &NamedHelper, clock: &Clock, trace_id: Option<u128>) -> String {
    #[derive(Serialize)]
    struct Body<'a> {
        time: String,
        args: &'a [Text],
        exit_code: Option<u8>,
        signal: Option<u8>,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        never_served: bool,
        duration_ms: f64,
        #[serde(flatten)]
        parties: Parties<'a>,
    }
    let ended = named.ended.unwrap_or(clock.now);
    let body = Body {
        time: clock.rfc3339(ended),
        args: &named.helper.args,
        exit_code: named.ending.and_then(|ending| ending.exit_code()),
        signal: named.ending.and_then(|ending| ending.signal()),
        never_served: named.helper.never_served,
        duration_ms: millis(ended - named.helper.started),
        parties: Parties::new(&named.helper.process, &named.uses, named.caller_pod.as_ref(), trace_id),
    };
    event("helper", body)
}

pub fn csi_call(named: &NamedCsiCall, clock: &Clock, trace_id: Option<u128>) -> String {
    #[derive(Serialize)]
    struct Body<'a> {
        time: String,
        duration_ms: f64,
        method: &'a Text,
        driver: &'a Text,
        code: Option<String>,
        message: Option<&'a Text>,
        target: Option<&'a Text>,
        staging: Option<&'a Text>,
        socket: &'a Text,
        driver_pid: u32,
        #[serde(flatten)]
        parties: Parties<'a>,
    }
    let (call, outcome, ended) = (&named.call, named.outcome.as_ref(), named.ended(clock.now));
    let body = Body {
        time: clock.rfc3339(ended),
        duration_ms: millis(ended - call.started),
        method: &call.request.method,
        driver: &named.driver,
        code: outcome.map(|outcome| outcome.code.to_string()),
        message: outcome.and_then(|outcome| outcome.message.as_ref()),
        target: call.request.target.as_ref(),
        staging: call.request.staging.as_ref(),
        socket: &call.socket,
        driver_pid: call.driver_pid,
        parties: Parties::new(&call.kubelet, &named.uses, None, trace_id),
    };
    event("csi_call", body)
}

pub fn trace(Trace(spans): &Trace, clock: &Clock) -> String {
    let describe = |span: &super::Span| {
        json!({
            "span_id": format!("{:016x}", span.id),
            "parent_id": span.parent.map(|id| format!("{id:016x}")),
            "name": span.name,
            "start": clock.rfc3339(span.start),
            "duration_ms": millis(span.end - span.start),
            "error": span.error,
            "linked_trace_ids": span.links.iter().map(|link| format!("{:032x}", link.trace_id)).collect::<Vec<_>>(),
            "attributes": span.attributes.iter().cloned().collect::<std::collections::BTreeMap<_, _>>(),
        })
    };
    let trace_id = spans.first().map(|span| format!("{:032x}", span.trace_id));
    event("trace", json!({"trace_id": trace_id, "spans": spans.iter().map(describe).collect::<Vec<_>>()}))
}
