//! Exposes each parser of outside input, through to its printed output, for the property tests and the fuzzer.

use crate::{
    backend, bundle,
    cli::config::Config,
    export::{NamedCsiCall, NamedOperation, json},
    host::MountTable,
    journal::{self, ReadErrors, Stream, frame},
    kernel::Decoder,
    model::{Clock, Moment, Observation, ReportInput, Subject, csi::Step, journal::Timeline},
    track::{Ended, EndedCall, Tracker},
    view,
};
use bytemuck::Zeroable;
use mountwatch_ebpf::csi::{Filter, Piece, content};
use std::time::{Duration, SystemTime};

/// Runs the filters of one connection as the probes do.
pub struct CsiFilter([Filter; 2]);

impl Default for CsiFilter {
    fn default() -> Self {
        Self([false, true].map(|is_from_driver| {
            let mut filter = Filter::zeroed();
            filter.start(is_from_driver);
            filter
        }))
    }
}

impl CsiFilter {
    /// Returns the pieces of one read that would leave the kernel. Panics if the filter makes no progress.
    pub fn read(&mut self, is_from_driver: bool, mut bytes: &[u8]) -> Vec<(Piece, Vec<u8>)> {
        let (mut passed, mut was_idle) = (Vec::new(), false);
        loop {
            let filter = &mut self.0[usize::from(is_from_driver)];
            if filter.needs_check() {
                let (piece, opening) = filter.check();
                passed.push((piece, opening.to_vec()));
                if piece.content != content::FOREIGN {
                    self.0[1].admit();
                }
            } else if bytes.is_empty() || filter.is_stopped() {
                return passed;
            } else {
                let step = filter.step(bytes.len() as u32, |into| into.copy_from_slice(&bytes[..into.len()]));
                let (taken, rest) = bytes.split_at(step.consumed as usize);
                assert!(!(was_idle && taken.is_empty()), "the filter makes no progress");
                passed
                    .extend(step.output().map(|(piece, length)| (piece, taken[..length as usize].to_vec())));
                (bytes, was_idle) = (rest, taken.is_empty());
            }
        }
    }
}

/// Returns the lines that `trace` would print for these ring records, as text and as JSON. A close makes no record,
/// so an empty one stands for the close of the latest connection.
pub fn kernel_records<'a>(records: impl Iterator<Item = &'a [u8]>) -> Vec<String> {
    let (mut decoder, mut tracker) = (Decoder::new(8), Tracker::default());
    let mut latest = (0, Moment(0));
    for record in records {
        if record.is_empty() {
            tracker.observe(Observation::Csi { connection: latest.0, time: latest.1, step: Step::Closed });
        }
        decoder.decode(record, &mut |observation| {
            if let Observation::Csi { connection, time, .. } = observation {
                latest = (connection, time);
            }
            tracker.observe(observation);
        });
    }
    drop(tracker.symptoms(latest.1, latest.1));
    let clock = Clock { now: Moment(u64::MAX), wall: SystemTime::UNIX_EPOCH };
    drop(tracker.symptoms(clock.now, clock.now));
    let lines = |ended| match ended {
        Ended::Operation(call) => {
            let named = NamedOperation { operation: *call, uses: Vec::new(), caller_pod: None };
            vec![view::operation(&named, &clock), json::operation(&named, &clock, None)]
        }
        Ended::Helper { helper, .. } => vec![helper.command_line()],
        Ended::CsiCall(ended) => {
            let EndedCall { call, outcome, fuse_replies, .. } = *ended;
            let named =
                NamedCsiCall { driver: call.socket.clone(), call, outcome, fuse_replies, uses: Vec::new() };
            vec![view::csi_call(&named, &clock), json::csi_call(&named, &clock, None)]
        }
        Ended::Walk(walk) => vec![walk.directory.to_string()],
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
    Ok([text, view::html(&input, &bundle.daemons)])
}
