//! Lists the API paths that several tests use.

use serde_json::Value;

use super::{NODE, RELEASE};

pub const ATTACHMENTS: &str = "/apis/storage.k8s.io/v1/volumeattachments";
pub const AGENTS_EVENTS: &str = "/apis/events.k8s.io/v1/events?fieldSelector=reportingController=mountwatch";

pub fn attachment_path(attachment: &Value) -> String {
    format!("{ATTACHMENTS}/{}", attachment["metadata"]["name"].as_str().unwrap_or_default())
}

pub fn agents_lease() -> String {
    format!("/apis/coordination.k8s.io/v1/namespaces/{RELEASE}/leases/mountwatch.{NODE}")
}
