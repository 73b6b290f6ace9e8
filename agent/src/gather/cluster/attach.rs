//! Finds out whether a volume still has to be attached to this node, and which other node has it.

use super::{
    attach_error::{self, Holder},
    comparison::{Comparison, Disk},
};
use crate::{
    cluster::{Attachment, Csi, Fact},
    model::{
        cluster::{AttachWait, Elsewhere, Usage},
        redact,
    },
    util::sha256_hex,
};
use std::time::Duration;

/// Returns `Absent` if the volume is attached, or needs no attach.
pub fn wait(comparison: &Comparison, disk: &Disk, is_overdue: bool, max_age: Duration) -> Fact<AttachWait> {
    let (lookups, node, csi) = (&comparison.cluster.lookups, comparison.node_name.as_str(), disk.csi);
    let (needs_attach, own_node) = match lookups.needs_attach(&csi.driver) {
        Fact::Known(false) => return Fact::Absent,
        Fact::Pending => return Fact::Pending,
        needs_attach => (needs_attach.known(), lookups.node(node, max_age)),
    };
    let is_unverified = match own_node {
        Fact::Known(own) if own.status.as_ref().is_some_and(|status| status.has_attached(csi)) => {
            return Fact::Absent;
        }
        Fact::Pending => return Fact::Pending,
        own => needs_attach.and(own.known()).is_none(),
    };
    let own_name = format!("csi-{}", sha256_hex(&format!("{}{}{node}", csi.volume_handle, csi.driver)));
    let own = match lookups.attachment(&own_name, max_age) {
        Fact::Pending => return Fact::Pending,
        own => own.known(),
    };
    let error =
        own.as_ref().and_then(|own| Some(own.status.as_ref()?.attach_error.as_ref()?.message.as_str()));
    let listed = disk.listed_as.as_ref().filter(|_| is_overdue);
    let listed = listed.map(|volume| comparison.cluster.attachments.of_volume(volume)).unwrap_or_default();
    let mut others = listed
        .iter()
        .filter(|each| **each != own_name)
        .filter_map(|each| lookups.attachment(each, max_age).known());
    let elsewhere = match others.find(|other| other.spec.node_name != node) {
        Some(other) => by_attachment(comparison, csi, &other, max_age),
        None => error.and_then(|error| by_error(comparison, csi, error, max_age)),
    };
    Fact::Known(AttachWait {
        is_unverified,
        attachment: own.is_some().then(|| own_name.into()),
        error: error.map(redact::short_message),
        elsewhere,
    })
}

/// Returns `None` until the API server has answered.
fn usage(comparison: &Comparison, node: &str, volume: &Csi, max_age: Duration) -> Option<Usage> {
    Some(match comparison.cluster.lookups.node(node, max_age) {
        Fact::Known(found) => match found.status.as_ref().filter(|status| status.is_ready()) {
            Some(status) if status.uses(volume) => Usage::InUse,
            Some(_) => Usage::Dangling,
            None => Usage::NodeNotReady,
        },
        Fact::Absent => Usage::NoSuchNode,
        Fact::Unavailable => Usage::Unreadable,
        Fact::Pending => return None,
    })
}

fn by_attachment(
    comparison: &Comparison,
    volume: &Csi,
    other: &Attachment,
    max_age: Duration,
) -> Option<Elsewhere> {
    let detach_error = other.status.as_ref().and_then(|status| status.detach_error.as_ref());
    Some(Elsewhere {
        node: Some(other.spec.node_name.as_str().into()),
        attachment: Some(other.metadata.name.as_str().into()),
        is_detaching: other.metadata.deletion_timestamp.is_some(),
        detach_error: detach_error.map(|error| redact::short_message(&error.message)),
        usage: usage(comparison, &other.spec.node_name, volume, max_age)?,
    })
}

fn by_error(comparison: &Comparison, volume: &Csi, error: &str, max_age: Duration) -> Option<Elsewhere> {
    let holder = attach_error::holder(error)?;
    let (node, usage) = match &holder {
        Holder::Unnamed => (None, Usage::NoSuchNode),
        // Providers also refuse to attach a disk that is already attached to this node.
        Holder::Word(name) | Holder::Named(name) if is_this_node(comparison, name, max_age) => return None,
        Holder::Named(name) => (Some(name.as_str()), usage(comparison, name, volume, max_age)?),
        Holder::Word(word) => match usage(comparison, word, volume, max_age)? {
            Usage::NoSuchNode | Usage::Unreadable => (None, Usage::NoSuchNode),
            usage => (Some(word.as_str()), usage),
        },
    };
    Some(Elsewhere {
        node: node.map(Into::into),
        attachment: None,
        is_detaching: false,
        detach_error: None,
        usage,
    })
}

fn is_this_node(comparison: &Comparison, name: &str, max_age: Duration) -> bool {
    let own = comparison.cluster.lookups.node(comparison.node_name.as_str(), max_age).known();
    *comparison.node_name == *name || own.is_some_and(|own| own.spec.is_machine(name))
}
