//! Writes the log of the agent and its probes to stderr.

use crate::model::Text;
use log::{Level, LevelFilter, Log, Metadata, Record};
use std::io::Write;

struct Stderr;

impl Log for Stderr {
    /// The libraries' chatter is of use only in debugging.
    fn enabled(&self, metadata: &Metadata) -> bool {
        let is_ours = metadata.target().starts_with("mountwatch") || metadata.target().starts_with("probes");
        // The probes' records do not pass through the macros that check the level.
        metadata.level() <= log::max_level()
            && (is_ours || metadata.level() == Level::Error || log::max_level() == LevelFilter::Trace)
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            let message = record.args().to_string();
            let message =
                if record.level() >= Level::Debug { message } else { Text::from(message).to_string() };
            // With stderr gone there is nobody left to tell.
            let _ = writeln!(
                std::io::stderr(),
                "mountwatch: {}: {message}",
                record.level().as_str().to_lowercase()
            );
        }
    }

    fn flush(&self) {}
}

pub fn start(level: Option<LevelFilter>) {
    if log::set_logger(&Stderr).is_ok() {
        log::set_max_level(level.unwrap_or(LevelFilter::Warn));
    }
}
