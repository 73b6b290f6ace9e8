//! Explains a local filesystem that has shut itself down.

use crate::{
    backend::api::{Case, Explanation, Rule, Rules},
    diagnose::rules::{block, stale},
    model::{
        Cause,
        snapshot::{Breakage, Wait},
    },
};

static SHUT_DOWN: Rule = Rule { cause: Cause::StaleMount, explain: shut_down };

pub struct LocalRules;

impl Rules for LocalRules {
    fn broken(&self, _how: Breakage, wait: Option<&Wait>) -> Option<&'static Rule> {
        wait.is_none().then_some(&SHUT_DOWN)
    }
}

fn shut_down(case: &Case) -> Option<Explanation> {
    let (device, _) = case.filesystem()?;
    let culprit = case.snapshot.devices.get(&device).and_then(block::blame);
    stale::explain(case, "the filesystem has shut down after an error (EIO)".to_owned(), culprit)
}
