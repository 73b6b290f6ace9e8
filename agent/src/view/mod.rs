//! Text for people. Whatever came from the node is escaped, so that it cannot move the cursor or forge a line.

mod incident;
mod lines;
mod report;
mod waterfall;

pub use incident::{incident, incident_line};
pub use lines::{helper, lost, operation, ready};
pub use report::{check, report};
pub use waterfall::waterfall;

use std::fmt::Display;

/// `14:03:27` from an RFC 3339 time, in UTC.
fn time_of_day(time: &str) -> &str {
    time.get(11..19).unwrap_or(time)
}

/// The first `most` items, and how many more there are.
fn list(items: impl IntoIterator<Item = impl Display>, most: usize) -> String {
    let mut items = items.into_iter();
    let shown = items.by_ref().take(most).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
