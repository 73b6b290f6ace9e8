//! Counts what any thread had to drop, until it is reported.

use super::lock;
use std::{collections::BTreeMap, sync::Mutex};

#[derive(Default)]
pub struct Losses(Mutex<BTreeMap<&'static str, u64>>);

impl Losses {
    pub fn add(&self, what: &'static str, count: u64) {
        if count > 0 {
            *lock(&self.0).entry(what).or_default() += count;
        }
    }

    pub fn take(&self) -> BTreeMap<&'static str, u64> {
        std::mem::take(&mut lock(&self.0))
    }
}
