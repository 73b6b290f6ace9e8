//! Explains a wait for which no other rule has found a cause.

use crate::{
    backend::api::{Case, Explanation, Link, Rule},
    diagnose::{remedies, words},
    model::{Cause, Note},
};

pub static UNKNOWN: Rule = Rule { cause: Cause::Unknown, explain: unknown };

fn unknown(case: &Case) -> Option<Explanation> {
    let wait = case.waits.first();
    let place = case.links.iter().rev().find_map(|link| match link {
        Link::Filesystem(device) => Some(format!(" on {}", words::filesystem(case, *device))),
        Link::BlockDevice(device) => Some(format!(" on {}", words::device(case.snapshot, *device))),
        _ => None,
    });
    Some(Explanation {
        summary: format!(
            "{}{}. The cause could not be determined.",
            words::who_waits(case),
            place.unwrap_or_default()
        ),
        evidence: Vec::from_iter(wait.map(|wait| Note::new("stack", words::stack(&wait.stack)))),
        remedy: Vec::from_iter(wait.map(|wait| remedies::read_stack(case.snapshot, wait.pid, wait.tids[0]))),
        ..Explanation::default()
    })
}
