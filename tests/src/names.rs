//! Generates random names, so that the agent cannot pass a test by knowing the answer.

use std::iter::repeat_with;

/// Returns `prefix` and five random letters. The result is short enough for a process name.
pub fn random(prefix: &str) -> String {
    format!("{prefix}-{}", repeat_with(fastrand::lowercase).take(5).collect::<String>())
}

pub fn hex(digits: usize) -> String {
    repeat_with(|| fastrand::digit(16)).take(digits).collect()
}

pub fn uuid() -> String {
    [8, 4, 4, 4, 12].map(hex).join("-")
}
