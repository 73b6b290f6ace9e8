//! Collects a process's output as it comes, so that it can be awaited and shown on failure.

use std::io::{BufRead, BufReader, Read};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

#[derive(Clone, Default)]
pub struct Lines(Arc<(Mutex<Collected>, Condvar)>);

#[derive(Default)]
struct Collected {
    lines: Vec<(Instant, String)>,
    ended: bool,
}

/// This prefix marks a line that was not UTF-8, so that no JSON parser or text check accepts the line.
const NOT_TEXT: &str = "\0not UTF-8: ";

impl Lines {
    pub(crate) fn collect(stream: impl Read + Send + 'static) -> Lines {
        let lines = Lines::default();
        let shared = lines.clone();
        thread::spawn(move || {
            for bytes in BufReader::new(stream).split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8(bytes)
                    .unwrap_or_else(|error| format!("{NOT_TEXT}{}", error.as_bytes().escape_ascii()));
                shared.change(|collected| collected.lines.push((Instant::now(), line)));
            }
            shared.change(|collected| collected.ended = true);
        });
        lines
    }

    /// Returns the line at `index` and its arrival time, unless the stream ends or the deadline passes first.
    pub fn wait_for(&self, index: usize, deadline: Instant) -> Option<(Instant, String)> {
        let patience = deadline.saturating_duration_since(Instant::now());
        self.wait_while(patience, |collected| collected.lines.len() <= index).lines.get(index).cloned()
    }

    pub fn so_far(&self) -> Vec<String> {
        self.lock().lines.iter().map(|(_, line)| line.clone()).collect()
    }

    pub fn count(&self) -> usize {
        self.lock().lines.len()
    }

    pub fn text(&self) -> String {
        self.so_far().join("\n")
    }

    pub(crate) fn text_at_end(&self, patience: Duration) -> String {
        drop(self.wait_while(patience, |_| true));
        self.text()
    }

    fn wait_while(&self, patience: Duration, wait: impl Fn(&Collected) -> bool) -> MutexGuard<'_, Collected> {
        let waited = self.0.1.wait_timeout_while(self.lock(), patience, |seen| !seen.ended && wait(seen));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    fn change(&self, change: impl FnOnce(&mut Collected)) {
        change(&mut self.lock());
        self.0.1.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, Collected> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
