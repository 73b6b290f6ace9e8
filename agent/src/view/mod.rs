//! Formats output for people. Text from the node is escaped, so that it cannot move the cursor or forge a line.

mod history;
mod html;
mod lines;
mod report;
pub mod top;
mod waterfall;

use crate::model::view::blame;
pub use crate::model::view::{incident, incident_line, list, time_of_day};
pub use history::history;
pub use html::html;
pub use lines::{csi_call, helper, lost, operation, ready};
pub use report::{check, report};
pub use waterfall::waterfall;
