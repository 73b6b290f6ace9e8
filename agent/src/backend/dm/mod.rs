//! Covers device-mapper, which LVM, multipath and dm-crypt are built on.

mod read;
#[cfg(test)]
mod read_tests;
mod rules;

use crate::{backend::api::Backend, catalog::Description};

pub const BACKEND: Backend = Backend {
    description: &DESCRIPTION,
    reader: |_, _| Ok(Box::new(read::MapperReader)),
    rules: &rules::MapperRules,
};

const DESCRIPTION: Description = Description {
    name: "dm",
    title: "device-mapper",
    log_topics: &["device-mapper", "dm-"],
    ..Description::EMPTY
};
