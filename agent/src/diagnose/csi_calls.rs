//! Decides which fault one of kubelet's calls belongs to, and what the call adds to that fault's finding.

use crate::{
    backend::api::Case,
    model::{
        Cause, Helper, HelperKind, HumanDuration, Note, Resource, Root, Snapshot, Text, VolumeMount,
        csi::{Call, Driver, Purpose, StuckCall},
        plural, redact,
        snapshot::Wait,
    },
};
use std::sync::Arc;

const MAX_NOTES: usize = 3;

fn is_for(tied: Option<&Arc<Call>>, call: &Call) -> bool {
    tied.is_some_and(|tied| tied.is_like(call))
}

/// A program of the driver's is no symptom of its own while other work for its call is blocked.
pub fn is_bystander(snapshot: &Snapshot, helper: &Helper) -> bool {
    let call = helper.csi_call.as_ref().filter(|_| helper.kind == HelperKind::Other);
    call.is_some_and(|call| snapshot.waits.iter().any(|wait| is_for(wait.csi_call(), call)))
}

/// A thread of the driver's waits for this call if no other call was open when it began to wait.
fn waits_for(snapshot: &Snapshot, wait: &Wait, driver: &Driver, stuck: &StuckCall) -> bool {
    let call = &*stuck.call;
    let backed = match wait.obstacle.resource {
        Some(Resource::Filesystem(device)) => snapshot.filesystems.get(&device).map(|found| &found.uses[..]),
        _ => None,
    };
    // A thread can outlive a call for statistics, so one that waits on another volume works for that one.
    let is_elsewhere = backed.is_some_and(|uses| {
        !uses.is_empty() && !uses.iter().any(|place| call.paths().any(|path| *path == place.path))
    });
    let mut open = driver.calls.iter().filter(|each| each.hangs() && each.call.started <= wait.age.since);
    let is_the_only_one = |first: &StuckCall| first.call.id == call.id;
    is_for(wait.csi_call(), call)
        || (wait.pid == call.driver_pid
            && wait.csi_call().is_none()
            && !is_elsewhere
            && open.next().is_some_and(is_the_only_one)
            && open.next().is_none())
}

/// Finds the case that explains a call: one with the call's own work, or else one with its volume.
pub fn deeper<'c, 'a: 'c>(
    cases: impl Iterator<Item = &'c Case<'a>> + Clone,
    driver: &Driver,
    stuck: &StuckCall,
) -> Option<Root> {
    let call = &*stuck.call;
    let has_its_work = |case: &&Case| {
        case.all_waits().any(|wait| waits_for(case.snapshot, wait, driver, stuck))
            || (case.helpers.iter().map(|each| &each.helper.csi_call))
                .chain(case.failures.iter().map(|each| &each.helper.csi_call))
                .chain(case.calls.iter().map(|each| &each.call.csi_call))
                .any(|tied| is_for(tied.as_ref(), call))
    };
    let is_its_volume = |place: &VolumeMount| {
        // Two handles can be equal once they are redacted.
        let has_its_handle = place.volume.handle.as_ref().is_some_and(|handle| !redact::is_redacted(handle))
            && place.volume.handle == call.request.volume_id
            && place.volume.driver.as_ref() == Some(&driver.name);
        has_its_handle || call.paths().any(|path| *path == place.path)
    };
    let can_cause_it = |case: &Case| match case.cause {
        _ if !case.states.is_empty() || case.walk.is_some() => false,
        // A driver works on one call for a volume at a time, and refuses the others.
        Cause::DriverUnresponsive => stuck.hangs(),
        Cause::DriverFailing | Cause::DriverGone => false,
        // Work that fails at once does not make a call hang.
        _ if stuck.hangs() => {
            case.calls.is_empty() && case.failures.is_empty() || case.all_waits().next().is_some()
        }
        cause => cause.explains_failures(),
    };
    let mut others = cases.clone().filter(|case| can_cause_it(case) && case.uses().any(is_its_volume));
    cases.clone().find(has_its_work).or_else(|| others.next()).map(|case| case.root.clone())
}

/// Says whether a call that no other case explains is to be reported. Its own work may be about to become a case.
pub fn is_drivers_fault(snapshot: &Snapshot, stuck: &StuckCall) -> bool {
    let call = &*stuck.call;
    let mut running = (snapshot.waits.iter().map(Wait::csi_call))
        .chain(snapshot.helpers.iter().map(|each| each.helper.csi_call.as_ref()));
    let is_young = snapshot.clock.now - stuck.age.deadline < stuck.age.deadline - stuck.age.since;
    // No pod waits for statistics, and some drivers take minutes to count a volume's files.
    call.purpose() != Purpose::Statistics
        && !(is_young && running.any(|tied| is_for(tied, call)))
        && !snapshot.failures.iter().any(|each| is_for(each.call.csi_call.as_ref(), call))
}

/// Lists the volumes that wait for a driver which kubelet cannot get a call through to.
pub fn held<'a>(snapshot: &'a Snapshot, driver: &'a Driver) -> impl Iterator<Item = &'a VolumeMount> {
    let is_its = move |place: &VolumeMount| place.volume.driver.as_ref() == Some(&driver.name);
    let awaited = snapshot.cluster.awaited.iter().filter(move |wait| {
        // Kubelet's message ties a volume to a socket whose driver could not be named.
        let said = wait.message.as_ref().zip(driver.socket.as_ref());
        let names_socket =
            said.is_some_and(|(message, socket)| message.text.as_str().contains(socket.as_str()));
        (is_its(&wait.place) || names_socket) && (wait.attach.is_none() || driver.unregistered.is_some())
    });
    let lingering =
        snapshot.cluster.lingering.iter().map(|each| &each.place).filter(move |place| is_its(place));
    awaited.map(|wait| &wait.place).chain(lingering)
}

/// Calls that fail with the same words are one fault. A word with a digit or a slash may name the volume.
pub fn failure_key(driver: &Driver, stuck: &StuckCall) -> Text {
    let own = stuck.uses.iter().flat_map(|each| {
        let pod = each.pod.iter().flat_map(|pod| [&pod.namespace, &pod.name]);
        [&each.volume.name, &each.volume.handle, &each.volume.pvc].into_iter().chain(pod).flatten()
    });
    let own: Vec<_> = own.map(Text::as_str).collect();
    let is_common = |word: &&str| {
        !word.contains(|each: char| each.is_ascii_digit() || each == '/') && !own.contains(word)
    };
    let message = stuck.outcome().and_then(|outcome| outcome.message.as_ref()).map_or("", Text::as_str);
    let words: Vec<_> = message.split([' ', '"', '(', ')', ',', ':', '=']).filter(is_common).collect();
    let code = stuck.outcome().map(|outcome| outcome.code.to_string()).unwrap_or_default();
    format!("{} {code} {}", driver.name, words.concat()).into()
}

/// Gives the sentence that quotes the driver, if it has said anything.
pub fn quotation(case: &Case) -> Option<String> {
    let reason = case.csi_calls.iter().find_map(|each| each.outcome()?.reason())?;
    Some(format!(" The driver says: \"{reason}\"."))
}

/// Gives a clause such as "has had no answer for 12s".
fn state(snapshot: &Snapshot, stuck: &StuckCall) -> String {
    let Some(failure) = &stuck.failure else {
        return format!("has had no answer for {}", HumanDuration(snapshot.clock.now - stuck.call.started));
    };
    let (outcome, tries) = (&failure.outcome, failure.tries);
    let took = HumanDuration(outcome.time - stuck.call.started);
    let last = match () {
        () if outcome.is_given_up() => format!("had no answer, and kubelet gave up after {took}"),
        () if outcome.is_answer => format!("failed with {} after {took}", outcome.code),
        () => format!("lost its connection after {took}"),
    };
    match (failure.aborted, tries.count) {
        (0, 1) => last,
        (0, count) => {
            format!("{last}; {count} attempts have failed in {}", HumanDuration(tries.last - tries.first))
        }
        (aborted, _) => {
            format!("{last}; since then the driver has answered {} with Aborted", plural(aborted, "attempt"))
        }
    }
}

pub fn evidence(case: &Case) -> Vec<Note> {
    let calls = case.csi_calls.iter().take(MAX_NOTES).map(|each| {
        let pod = each.uses.iter().find_map(|each| each.pod.as_ref()).map(|pod| format!(" for pod {pod}"));
        let (method, state) = (&each.call.request.method, state(case.snapshot, each));
        Note::new("csi-call", format!("kubelet's {method}{} {state}", pod.unwrap_or_default()))
    });
    let outcome =
        case.csi_calls.iter().filter_map(|each| each.outcome()).find(|outcome| outcome.message.is_some());
    let message = outcome.and_then(|outcome| outcome.message.as_ref());
    calls.chain(message.map(|message| Note::new("driver-message", message.to_string()))).collect()
}
