//! Tests what holds for all back ends together.

mod list;
mod seam;
mod stacks;
