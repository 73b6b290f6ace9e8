//! Sends one signal's requests, logs failures at a limited rate, and decides when to retry.

use super::{
    Counters,
    client::Client,
    reply::{Outcome, Verdict},
};
use std::time::{Duration, Instant};

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(15);
/// A wrong `Retry-After` must not silence a node forever.
const MAX_THROTTLE: Duration = Duration::from_secs(3600);
const WARN_EVERY: Duration = Duration::from_secs(60);

pub struct Sender {
    client: Client,
    counters: Counters,
    failures: u32,
    warned: Option<Instant>,
    must_log_recovery: bool,
    has_named_switch: bool,
}

pub enum Sent {
    /// All but the rejected items arrived.
    Accepted {
        rejected: u64,
    },
    /// No item arrived, and the request must not be sent again.
    Refused,
    Later(Retry),
}

#[derive(Clone, Copy)]
pub struct Retry {
    pub due: Instant,
    /// The backend asked for this time, which applies even when the agent is stopping.
    pub earliest: Instant,
}

impl Sender {
    pub fn new(client: Client, counters: Counters) -> Self {
        Self {
            client,
            counters,
            failures: 0,
            warned: None,
            must_log_recovery: false,
            has_named_switch: false,
        }
    }

    /// Blocks for one attempt.
    pub fn send(&mut self, message: Vec<u8>) -> Sent {
        let Outcome(verdict, words) = self.client.export(message);
        let (kind, failures) = (self.client.kind(), std::mem::take(&mut self.failures));
        let name = kind.name();
        match verdict {
            Verdict::Accepted { rejected: 0 } => {
                if std::mem::take(&mut self.must_log_recovery) {
                    log::info!("exporting {name} again");
                }
                if !words.is_empty() {
                    self.warn(&format!("the backend took the {name}, and says: {words}"));
                }
                Sent::Accepted { rejected: 0 }
            }
            Verdict::Accepted { rejected } => {
                self.counters.fail(kind, "rejected");
                self.warn(&format!("the backend rejected {rejected} of the {}: {words}", kind.loss()));
                Sent::Accepted { rejected }
            }
            Verdict::Refused => {
                self.counters.fail(kind, "refused");
                self.must_log_recovery |=
                    self.warn(&format!("cannot export {name}, and dropping them: {words}"));
                Sent::Refused
            }
            Verdict::Unsupported => {
                self.counters.fail(kind, "unsupported");
                if !std::mem::replace(&mut self.has_named_switch, true) {
                    let switch = kind.switch();
                    log::warn!(
                        "the backend takes no {name} ({words}): check the endpoint, or set {switch}=none"
                    );
                }
                Sent::Refused
            }
            Verdict::Transient { reason, after } => {
                self.counters.fail(kind, reason);
                self.must_log_recovery |=
                    self.warn(&format!("cannot export {name}, and will retry: {words}"));
                self.failures = failures.saturating_add(1);
                let (now, after) = (Instant::now(), after.min(MAX_THROTTLE));
                Sent::Later(Retry {
                    due: now + pause(failures, after, fastrand::f64()),
                    earliest: now + after,
                })
            }
        }
    }

    /// Logs the warning unless one was logged recently, and says whether it did.
    fn warn(&mut self, message: &str) -> bool {
        let is_due = self.warned.is_none_or(|time| time.elapsed() >= WARN_EVERY);
        if is_due {
            self.warned = Some(Instant::now());
            log::warn!("{message}");
        }
        is_due
    }
}

/// `chance`, from 0 to 1, adds jitter, so that a cluster's nodes do not all retry together.
fn pause(earlier_failures: u32, asked: Duration, chance: f64) -> Duration {
    let half = FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(earlier_failures)).min(MAX_BACKOFF) / 2;
    asked.max(half) + half.mul_f64(chance)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_limit_and_are_never_shorter_than_asked() {
        let range = |failures, asked| {
            [0.0, 1.0].map(|it| pause(failures, Duration::from_secs(asked), it).as_millis())
        };
        assert_eq!([range(0, 0), range(1, 0), range(u32::MAX, 0)], [[250, 500], [500, 1000], [7500, 15000]]);
        assert_eq!(range(0, 60), [60_000, 60_250]);
    }
}
