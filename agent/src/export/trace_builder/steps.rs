//! Builds the spans of kubelet's steps for a volume: the wait for the attach, each CSI call, and the ownership walk.

use super::{Priority, Span, TraceBuilder, span};
use crate::{
    export::{NamedCsiCall, attributes},
    model::{Moment, VolumeMount, csi::Call},
    track::Walk,
};

impl TraceBuilder {
    pub(super) fn csi_call_id(&self, call: &Call) -> u64 {
        self.id(("CSI call", call.id))
    }

    /// `attach_since` is when a pod began to wait, if this is the first call after the volume's attach.
    pub fn csi_call(&mut self, named: &NamedCsiCall, attach_since: Option<Moment>, now: Moment) -> u128 {
        let (call, uses) = (&named.call, &named.uses);
        let trace = self.trace_of_csi_call(call, uses.first());
        if let Some(since) = attach_since {
            let attributes = self.described(|| attributes::of_uses(uses));
            let wait = span(self.fresh_id(), None, "wait for attach", (since, call.started), attributes);
            self.add(trace, wait, uses, Priority::Routine);
        }
        let (times, attributes) =
            ((call.started, named.ended(now)), self.described(|| attributes::of_csi_call(named)));
        let error = named.failure().map(|outcome| match &outcome.message {
            Some(message) => format!("{}: {message}", outcome.code),
            None => outcome.code.to_string(),
        });
        let work =
            Span { error, ..span(self.csi_call_id(call), None, call.full_method(), times, attributes) };
        self.add_work(trace, work, uses, true, &named.fuse_replies);
        trace
    }

    pub fn ownership_walk(&mut self, walk: &Walk, uses: &[VolumeMount]) {
        let Some(trace) = self.trace_of_volume(&[&walk.directory], uses.first(), false, walk.first) else {
            return;
        };
        let attributes = self.described(|| attributes::of_walk(walk.pid, walk.calls, uses));
        let walk = span(self.fresh_id(), None, "ownership walk", (walk.first, walk.last), attributes);
        self.add(trace, walk, uses, Priority::Routine);
    }
}
