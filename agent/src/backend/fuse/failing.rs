//! Explains a volume whose daemon keeps answering with errors, while no server is shown to be at fault.

use super::{explain::basis, remedies::look_at_back_end};
use crate::{
    backend::api::{Case, Explanation, Rule},
    diagnose::{restage, words},
    model::Cause,
};

pub static FAILING: Rule = Rule { cause: Cause::VolumeFailing, explain: failing };

fn failing(case: &Case) -> Option<Explanation> {
    let (device, filesystem) = case.filesystem()?;
    let connection = filesystem.fuse.as_ref()?;
    let explanation = basis(case, device, "keeps answering with errors")?;
    let look = connection.daemon.iter().flat_map(|daemon| look_at_back_end(case.snapshot, daemon.pid));
    // The daemon's log has the store's own error, so it comes first.
    let mut remedy: Vec<_> = look.collect();
    remedy.reverse();
    remedy.extend(restage::stop_pods(case, "If the store is healthy, or the volume needs new credentials"));
    let subject =
        connection.daemon.map_or("The daemon".to_owned(), |daemon| words::process(case.snapshot, daemon.pid));
    let summary = format!(
        "{subject}, the daemon of FUSE connection {}, keeps answering with errors. {}.",
        device.0,
        words::failures(connection)?
    );
    Some(Explanation { summary, holds_up: true, remedy, ..explanation })
}
