//! Tests what holds for all back ends together.

mod stacks;
