//! Tells a FUSE daemon that is at work on the stuck request from one that only serves its other callers.

use crate::{
    backend::api::{Case, PATIENCE},
    model::snapshot::{FuseConnection, ProcessDetail, Progress},
};

/// Below this a daemon is only logging and polling.
const WORKING_BYTES_PER_SECOND: f64 = 4096.0;
/// Reading a small request adds this much to a daemon's I/O.
const BYTES_PER_REQUEST: u64 = 512;
/// A daemon may write this much to its log and its store while it answers a request.
const BYTES_PER_ANSWER: u64 = 2048;
/// A store's listing can be this many times the size of the directory entries that are made of it.
const LISTING_RATIO: u64 = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    /// The daemon moves more data than its other requests can account for.
    MovesData,
    /// The daemon answers requests in their order, and has not come to this one yet.
    WorksOffQueue,
    /// The daemon has answered younger requests.
    AnswersOthers,
    None,
}

pub fn work(case: &Case, connection: &FuseConnection, detail: Option<&ProcessDetail>) -> Work {
    let answers = connection.answers.map_or(0, |answers| answers.gain());
    let oldest = case
        .waits
        .iter()
        .find_map(|wait| wait.obstacle.request)
        .or(connection.oldest.map(|(opcode, _)| opcode));
    let is_busy = |counter: Progress, explained: u64| {
        counter.gain().saturating_sub(explained) as f64
            > WORKING_BYTES_PER_SECOND * counter.window().as_secs_f64().max(0.5)
    };
    let moves_data = |detail: &ProcessDetail| {
        let Some(output) = detail.output.filter(|output| output.answers.gain() > 0) else {
            return answers == 0 && is_busy(detail.io, BYTES_PER_REQUEST * u64::from(connection.unanswered));
        };
        let explained = |ratio: u64| {
            let overhead = output.answers.gain().saturating_mul(BYTES_PER_ANSWER);
            output.answered_bytes.gain().saturating_mul(ratio).saturating_add(overhead)
        };
        match oldest {
            Some(opcode) if !opcode.writes_data() => {
                case.lasted() < PATIENCE && is_busy(detail.io, explained(LISTING_RATIO))
            }
            // The counters are read at different moments, so twice the requests' size is allowed for.
            _ => {
                // A daemon with several volumes may be uploading what was written to another.
                let serves_others = output.answers.gain() > answers.saturating_mul(2);
                is_busy(output.uploaded, if serves_others { explained(2) } else { 0 })
                    || is_busy(output.written, explained(2))
            }
        }
    };
    let sent = connection.oldest.map_or(case.age.since, |(_, age)| age.since);
    match () {
        () if detail.is_some_and(moves_data) => Work::MovesData,
        () if answers == 0 => Work::None,
        () if connection.youngest_answered.is_some_and(|youngest| youngest <= sent) => Work::WorksOffQueue,
        () => Work::AnswersOthers,
    }
}
