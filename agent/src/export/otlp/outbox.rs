//! Holds one signal's unacknowledged batches. At the limit, routine batches are dropped first, then the oldest.

use super::batch::{Batch, REQUEST_BYTES};
use std::collections::VecDeque;

/// Each limit is a number of batches and their compressed bytes.
const LIMIT: (usize, usize) = (4096, 8 << 20);
const ROUTINE_LIMIT: (usize, usize) = (1024, 1 << 20);

#[derive(Default)]
pub struct Outbox {
    urgent: Lane,
    routine: Lane,
    in_flight: Vec<Batch>,
}

#[derive(Default)]
struct Lane {
    batches: VecDeque<Batch>,
    bytes: usize,
}

impl Lane {
    fn insert(&mut self, batch: Batch) {
        self.bytes += batch.compressed.len();
        self.batches.insert(self.batches.partition_point(|other| other.label < batch.label), batch);
    }

    fn pop(&mut self) -> Option<Batch> {
        self.batches.pop_front().inspect(|batch| self.bytes -= batch.compressed.len())
    }
}

impl Outbox {
    /// Returns the dropped batches, which the caller must count.
    #[must_use]
    pub fn add(&mut self, batches: impl IntoIterator<Item = Batch>) -> Vec<Batch> {
        for batch in batches {
            if batch.is_urgent { &mut self.urgent } else { &mut self.routine }.insert(batch);
        }
        std::iter::from_fn(|| self.evict()).collect()
    }

    fn evict(&mut self) -> Option<Batch> {
        let Self { urgent, routine, .. } = self;
        let is_over = routine.batches.len() > ROUTINE_LIMIT.0
            || routine.bytes > ROUTINE_LIMIT.1
            || routine.batches.len() + urgent.batches.len() > LIMIT.0
            || routine.bytes + urgent.bytes > LIMIT.1;
        is_over.then(|| routine.pop().or_else(|| urgent.pop()))?
    }

    /// Takes the oldest batches that fit one request, urgent ones first. They are in flight until `finish_request`.
    pub fn start_request(&mut self) -> Vec<Batch> {
        let lane = if self.urgent.batches.is_empty() { &mut self.routine } else { &mut self.urgent };
        let mut bytes = 0;
        while let Some(next) = lane.batches.front()
            && (self.in_flight.is_empty() || bytes + next.plain_bytes <= REQUEST_BYTES)
        {
            bytes += next.plain_bytes;
            self.in_flight.extend(lane.pop());
        }
        self.in_flight.clone()
    }

    pub fn finish_request(&mut self) -> Vec<Batch> {
        std::mem::take(&mut self.in_flight)
    }

    pub fn urgent_waiting(&self) -> usize {
        self.urgent.batches.len()
    }

    pub fn is_empty(&self) -> bool {
        self.urgent.batches.is_empty() && self.routine.batches.is_empty()
    }

    pub fn into_batches(self) -> impl Iterator<Item = Batch> {
        self.in_flight.into_iter().chain(self.urgent.batches).chain(self.routine.batches)
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::{Kind, batch::Label},
        *,
    };

    fn batch(serial: u64, is_urgent: bool, kib: usize) -> Batch {
        let label = Label { serial, kind: Kind::Traces, items: 1 };
        Batch { label, is_urgent, compressed: vec![0; kib << 10].into(), plain_bytes: kib << 10 }
    }

    fn serials(batches: Vec<Batch>) -> Vec<u64> {
        batches.iter().map(|batch| batch.label.serial).collect()
    }

    #[test]
    fn routine_batches_go_before_any_urgent_one() {
        let mut outbox = Outbox::default();
        assert!(outbox.add((0..7).map(|serial| batch(serial, true, 1024))).is_empty());
        assert_eq!(serials(outbox.add((7..10).map(|serial| batch(serial, false, 512)))), [7]);
        assert_eq!(serials(outbox.add([batch(10, true, 2048)])), [8, 9, 0]);
        assert_eq!(serials(outbox.add([batch(11, false, 1)])), [11]);
    }

    #[test]
    fn small_batches_are_bounded_too() {
        assert_eq!(serials(Outbox::default().add((0..4097).map(|serial| batch(serial, true, 0)))), [0]);
    }

    #[test]
    fn urgent_batches_leave_first_and_keep_their_place_after_a_failure() {
        let mut outbox = Outbox::default();
        assert!(outbox.add([batch(0, false, 1), batch(1, true, 512), batch(2, true, 512)]).is_empty());
        assert_eq!(serials(outbox.start_request()), [1, 2]);
        let failed = outbox.finish_request();
        assert!(outbox.add([batch(3, true, 2048)].into_iter().chain(failed)).is_empty());
        for expected in [&[1, 2][..], &[3], &[0]] {
            outbox.start_request();
            assert_eq!(serials(outbox.finish_request()), expected);
        }
    }
}
