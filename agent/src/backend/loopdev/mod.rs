//! Covers loop devices, which keep their data in a file.

mod read;
#[cfg(test)]
mod read_tests;

use crate::{backend::api::Backend, catalog::Description};

pub const BACKEND: Backend =
    Backend { description: &DESCRIPTION, reader: |_, _| Ok(Box::new(read::LoopReader)), rules: &() };

const DESCRIPTION: Description = Description {
    name: "loop",
    title: "loop",
    modules: &["loop"],
    members: read::LoopField::SPECS,
    log_topics: &["loop"],
    ..Description::EMPTY
};
