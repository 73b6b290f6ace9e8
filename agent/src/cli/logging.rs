//! Writes the log to stderr from its own thread, because stderr can block.

use crate::model::Text;
use log::{Level, LevelFilter, Log, Metadata, Record};
use std::{
    io::Write,
    sync::{
        atomic::{AtomicU64, Ordering},
        mpsc::{self, SyncSender},
    },
    thread,
    time::Duration,
};

const QUEUE_CAPACITY: usize = 1024;
const FLUSH_DEADLINE: Duration = Duration::from_millis(200);

enum Entry {
    Line(String),
    Flush(SyncSender<()>),
}

struct Logger(SyncSender<Entry>);

static DROPPED: AtomicU64 = AtomicU64::new(0);

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        // Messages from libraries are useful only for debugging.
        let is_ours = metadata.target().starts_with("mountwatch") || metadata.target().starts_with("probes");
        let is_wanted = is_ours || metadata.level() == Level::Error || log::max_level() == LevelFilter::Trace;
        // The probes' records do not pass through the macros that check the level.
        is_wanted && metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            let message = record.args().to_string();
            let message =
                if record.level() >= Level::Debug { message } else { Text::from(message).to_string() };
            let line = format!("{}: {message}", record.level().as_str().to_lowercase());
            DROPPED.fetch_add(self.0.try_send(Entry::Line(line)).is_err().into(), Ordering::Relaxed);
        }
    }

    fn flush(&self) {
        let (done, flushed) = mpsc::sync_channel(1);
        if self.0.try_send(Entry::Flush(done)).is_ok() {
            let _ = flushed.recv_timeout(FLUSH_DEADLINE);
        }
    }
}

fn write(entry: Entry) {
    // If stderr is gone, the error cannot be reported anywhere.
    let print = |line: &str| drop(writeln!(std::io::stderr(), "mountwatch: {line}"));
    if let dropped @ 1.. = DROPPED.swap(0, Ordering::Relaxed) {
        print(&format!("warn: {dropped} lines of this log were lost"));
    }
    match entry {
        Entry::Line(line) => print(&line),
        Entry::Flush(done) => done.send(()).unwrap_or_default(),
    }
}

pub fn start(level: Option<LevelFilter>) {
    let (sender, entries) = mpsc::sync_channel(QUEUE_CAPACITY);
    let writer = thread::Builder::new().name("log".into()).spawn(move || entries.into_iter().for_each(write));
    if writer.is_ok() && log::set_boxed_logger(Box::new(Logger(sender))).is_ok() {
        log::set_max_level(level.unwrap_or(LevelFilter::Warn));
    }
}
