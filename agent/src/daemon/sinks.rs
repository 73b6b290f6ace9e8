//! Empties the publisher's queues, with one thread for standard output and one for the OTLP backend.

use super::Losses;
use crate::{
    export::{Delivery, Signal, json},
    util::Queue,
    view,
};
use bytes::{BufMut, BytesMut};
use std::{
    io::{self, Write},
    thread,
    time::Duration,
};

const BATCH: usize = 512;
const IDLE: Duration = Duration::from_secs(60);
/// Once this many urgent batches wait, new ones are made slowly, so that the spool lasts over ten minutes.
const LONG_BACKLOG: usize = 64;
const BACKLOG_PACE: Duration = Duration::from_millis(200);

/// A line for standard output also says what to count as lost if it cannot be queued.
pub struct Line {
    pub text: String,
    pub what: &'static str,
    pub count: u64,
}

impl Line {
    pub fn new(what: &'static str, text: String) -> Self {
        Self { text, what, count: 1 }
    }

    /// Losing this line counts as nothing, because the metrics already have the count.
    pub fn lost(what: &'static str, count: u64, is_json: bool) -> Self {
        Self { text: if is_json { json::lost(what, count) } else { view::lost(what, count) }, what, count: 0 }
    }

    pub fn is_urgent(&self) -> bool {
        matches!(self.what, "incidents" | "overdue" | "status")
    }
}

/// Returns once the queue is closed and empty, or the output fails. From then on every line counts as lost.
pub fn write_lines(queue: &Queue<Line>, losses: &Losses) -> io::Result<()> {
    let mut buffer = BytesMut::new();
    while let Some(lines) = queue.take(BATCH, IDLE) {
        for line in &lines {
            buffer.put_slice(line.text.as_bytes());
            buffer.put_u8(b'\n');
        }
        let mut stdout = io::stdout().lock();
        if let Err(error) = stdout.write_all(&buffer.split()).and_then(|()| stdout.flush()) {
            lines.into_iter().chain(queue.abandon()).for_each(|line| losses.add(line.what, line.count));
            return Err(error);
        }
    }
    Ok(())
}

/// Returns once the queue is closed and empty.
pub fn export_signals(queue: &Queue<Signal>, delivery: &mut Delivery) {
    while let Some((urgent, routine)) = queue.take_by_lane(BATCH) {
        let is_trickle = (1..BATCH).contains(&urgent.len()) && routine.len() < BATCH;
        delivery.submit(urgent, true);
        delivery.submit(routine, false);
        delivery.check_spool();
        if is_trickle && delivery.backlog() >= LONG_BACKLOG {
            thread::sleep(BACKLOG_PACE);
        }
        queue.linger(BATCH, delivery.batch_delay);
    }
}
