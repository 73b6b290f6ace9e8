//! `bundle`: one redacted archive for a bug report.

use super::{duration, options::Options, save, source};
use crate::{
    backend,
    bundle::{self, Bundle, Extras, LogFilter, Manifest},
    host::{KernelLog, Node},
    journal::{self, Stream, frame},
    model::{Question, Report},
    view,
};
use anyhow::{Context, Result};
use std::{
    collections::{BTreeSet, VecDeque},
    path::PathBuf,
    process::ExitCode,
    sync::Arc,
    time::{Duration, SystemTime},
};

/// Only the newest records of each stream are kept, because the command may share the memory limit of the agent's pod.
const MAX_JOURNAL_BYTES: usize = 8 << 20;
const MAX_OTHER_TABLES: usize = 8;
/// This limits all other tables together. In a mount explosion, each is as large as the node's.
const MAX_OTHER_MOUNTS: usize = 100_000;

#[derive(clap::Args)]
pub struct Arguments {
    /// Where to write it; - is standard output [default: mountwatch-NODE-TIME.tar.gz]
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// How much of the journal to include
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = duration::parse)]
    since: Duration,
}

pub fn run(options: &Options, arguments: &Arguments) -> Result<ExitCode> {
    let question = Question { with_snapshot: true, with_activity: true, ..source::with_waiting_pods(None) };
    let answer = source::answer(options, &question)?;
    let node = Node::new(options.node_pid.or(answer.report.node_pid), backend::catalog());
    let (daemons, left_out) = bundle::profiles(&node, &answer);
    let (report, snapshot) = (answer.report, answer.snapshot.context("the agent gave no snapshot")?);
    let mut missing =
        Vec::from_iter((left_out > 0).then(|| format!("{left_out} more FUSE daemons: they did not fit.")));
    let journal = journal(options, arguments.since, &mut missing).unwrap_or_else(|error| {
        missing.push(format!("The journal: {error:#}."));
        Default::default()
    });
    let kernel_log = KernelLog::open().inspect_err(|error| missing.push(format!("The kernel log: {error}.")));
    let report_text = view::report(&report, None);
    let mut extras = Extras { report_text, activity: answer.activity, ..Extras::default() };
    add_mount_tables(&node, &report, &mut extras, &mut missing);
    missing.iter().for_each(|what| log::warn!("left out: {what}"));
    let system = rustix::system::uname();
    let manifest = Manifest {
        format: bundle::FORMAT,
        time: snapshot.clock.rfc3339(snapshot.clock.now),
        node: report.node.clone(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        kernel: system.release().to_bytes().into(),
        architecture: system.machine().to_bytes().into(),
        missing,
    };
    let path = arguments
        .file
        .clone()
        .unwrap_or_else(|| save::default_name(&manifest.node, &manifest.time, "tar.gz"));
    let bundle = Bundle { manifest, report, snapshot, daemons, journal };
    let past =
        source::timeline(options, Some(&bundle), &[Stream::Incidents], None, arguments.since)?.incidents;
    let filter = LogFilter::new(&bundle.report.incidents, &past, &bundle.snapshot, backend::catalog());
    extras.kernel_log =
        kernel_log.map(|log| log.select(|time, line| filter.keeps(time, line))).unwrap_or_default();
    let mut bytes = Vec::new();
    bundle::write(&bundle, &extras, &mut bytes).context("cannot make the bundle")?;
    save::save(&path, &bytes)?;
    Ok(ExitCode::SUCCESS)
}

fn journal(options: &Options, period: Duration, missing: &mut Vec<String>) -> Result<[Vec<u8>; 3]> {
    let (directory, since) =
        (source::journal_directory(options)?, source::start_of(period, SystemTime::now()));
    let mut streams: [Vec<u8>; 3] = Default::default();
    for stream in Stream::ALL {
        let (mut frames, mut bytes, mut dropped) = (VecDeque::new(), 0, 0);
        let errors = journal::read(&directory, stream, &mut |record| {
            frames.extend(
                (record.time() >= since.as_str())
                    .then(|| frame::encode(&record))
                    .inspect(|frame| bytes += frame.len()),
            );
            while bytes > MAX_JOURNAL_BYTES {
                (bytes, dropped) =
                    (bytes - frames.pop_front().map_or(bytes, |frame| frame.len()), dropped + 1);
            }
        })?;
        if dropped + errors.damaged + errors.newer_files > 0 {
            missing.push(format!(
                "From the journal's {}: {dropped} older records that did not fit, {} damaged records, and {} files of a newer format.",
                stream.name(),
                errors.damaged,
                errors.newer_files
            ));
        }
        streams[stream as usize] = frames.into_iter().flatten().collect();
    }
    Ok(streams)
}

/// Adds the mount tables of the node and of the culprits, holders and victims.
fn add_mount_tables(node: &Node, report: &Report, extras: &mut Extras, missing: &mut Vec<String>) {
    match node.await_mounts() {
        Ok(table) => extras.mount_tables.push(("node".to_owned(), table)),
        Err(why) => missing.push(format!("The node's mount table: {why}.")),
    }
    let first_mount = |table: &crate::host::MountTable| table.all().first().map(|mount| mount.id);
    let mut seen: BTreeSet<_> = extras.mount_tables.iter().map(|(_, table)| first_mount(table)).collect();
    let pids = report.incidents.iter().map(|incident| &incident.diagnosis).flat_map(|diagnosis| {
        (diagnosis.culprit.iter().filter_map(|culprit| culprit.pid))
            .chain(diagnosis.holders.iter().filter_map(|holder| holder.pid))
            .chain(diagnosis.victims.iter().map(|victim| victim.pid))
    });
    let mut mounts_read = 0;
    for pid in pids.take(8 * MAX_OTHER_TABLES) {
        if seen.len() > MAX_OTHER_TABLES || mounts_read >= MAX_OTHER_MOUNTS {
            return missing.push("The mount tables of more processes: they did not fit.".to_owned());
        }
        let Ok(table) = node.mounts_of(pid) else { continue };
        mounts_read += table.all().len();
        if seen.insert(first_mount(&table)) {
            extras.mount_tables.push((format!("pid-{pid}"), Arc::new(table)));
        }
    }
}
