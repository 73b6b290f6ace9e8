//! Exposes each parser of outside input, through to its printed output, for the property tests and the fuzzer.

use crate::{
    backend, bundle,
    cli::config::Config,
    export::{NamedOperation, json},
    host::MountTable,
    journal::{self, ReadErrors, Stream, frame},
    kernel::Decoder,
    model::{Clock, Moment, ReportInput, Subject, journal::Timeline},
    track::{Ended, Tracker},
    view,
};
use std::time::{Duration, SystemTime};

/// Returns the lines that `trace` would print for these ring records, as text and as JSON.
pub fn kernel_records<'a>(records: impl Iterator<Item = &'a [u8]>) -> Vec<String> {
    let (mut decoder, mut tracker) = (Decoder::new(8), Tracker::default());
    for record in records {
        decoder.decode(record, &mut |observation| tracker.observe(observation));
    }
    let clock = Clock { now: Moment(u64::MAX), wall: SystemTime::UNIX_EPOCH };
    drop(tracker.symptoms(clock.now, clock.now));
    let lines = |ended| match ended {
        Ended::Operation(call) => {
            let named = NamedOperation { operation: *call, uses: Vec::new(), caller_pod: None };
            vec![view::operation(&named, &clock), json::operation(&named, &clock, None)]
        }
        Ended::Helper { helper, .. } => vec![helper.command_line()],
    };
    tracker.take_ended().into_iter().chain(tracker.unfinished(clock.now)).flat_map(lines).collect()
}

/// Returns each mount's point, source and location.
pub fn mount_table(bytes: &[u8]) -> Vec<String> {
    let table = MountTable::read(bytes, backend::catalog()).unwrap_or_default();
    let line = |mount: &crate::host::Mount| {
        let holder = table.containing(&mount.point).and_then(|holder| holder.path_of(&mount.root));
        format!("{} {} {:?} {holder:?}", mount.point, mount.source, table.place(mount))
    };
    table.all().iter().map(line).collect()
}

/// Returns the error, if there is one.
pub fn config(bytes: &[u8]) -> Option<String> {
    Config::parse(bytes).err().map(|error| format!("{error:#}"))
}

/// Frames a record with a valid checksum, so that the reader goes on to parse its content.
pub fn journal_frame(record: &serde_json::Value) -> Vec<u8> {
    frame::encode(record)
}

fn timeline(frames: &[u8], subject: Option<&Subject>) -> Timeline {
    let read = |_, visit: &mut dyn FnMut(_)| {
        Ok(ReadErrors { damaged: frame::read_all(frames, visit)?, newer_files: 0 })
    };
    journal::timeline(read, &[Stream::Work], subject, "").unwrap_or_default()
}

/// Returns what `history` prints.
pub fn journal(frames: &[u8], subject: Option<&Subject>) -> String {
    view::history(&timeline(frames, subject), subject, Duration::ZERO)
}

/// Returns what `why --from` and `report --from` print, or the error.
pub fn bundle(bytes: &[u8]) -> Result<[String; 2], String> {
    let bundle = bundle::read(bytes).map_err(|error| format!("{error:#}"))?;
    let (report, manifest) = (bundle.diagnose(None), bundle.manifest);
    let text = view::report(&report, None);
    let input = ReportInput {
        time: manifest.time,
        subject: None,
        kernel: manifest.kernel,
        version: manifest.version,
        report: Some(report),
        snapshot: Some(bundle.snapshot),
        timeline: timeline(&bundle.journal.concat(), None),
    };
    Ok([text, view::html(&input)])
}
