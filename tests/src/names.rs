//! Random names, so that no test can pass by the agent knowing the answer.

use std::iter::repeat_with;

/// `prefix` and five random letters: short enough for a process name.
pub fn random(prefix: &str) -> String {
    format!("{prefix}-{}", repeat_with(fastrand::lowercase).take(5).collect::<String>())
}

pub fn hex(digits: usize) -> String {
    repeat_with(|| fastrand::digit(16)).take(digits).collect()
}

pub fn uuid() -> String {
    [8, 4, 4, 4, 12].map(hex).join("-")
}
