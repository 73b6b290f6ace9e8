//! Builds the text that the agent and the plugin both print.

pub mod blame;
mod incident;

pub use incident::{age, culprit, holder, incident, incident_line};

use crate::is_unprintable;
use std::fmt::Display;

/// Escapes every character that a terminal might act on, and not only those that JSON requires.
pub fn json_line(value: &impl serde::Serialize) -> String {
    let text = serde_json::to_string(value).unwrap_or_else(|error| {
        serde_json::json!({"event": "error", "error": error.to_string()}).to_string()
    });
    if text.bytes().all(|byte| byte < 0x7f) {
        return text;
    }
    let escape =
        |each| if is_unprintable(each) { format!("\\u{:04x}", u32::from(each)) } else { each.to_string() };
    text.chars().map(escape).collect()
}

/// Takes `14:03:27` from an RFC 3339 time, in UTC.
pub fn time_of_day(time: &str) -> &str {
    time.get(11..19).unwrap_or(time)
}

/// Lists the first `most` items, and says how many more there are.
pub fn list(items: impl IntoIterator<Item = impl Display>, most: usize) -> String {
    let mut items = items.into_iter();
    let shown = items.by_ref().take(most).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
