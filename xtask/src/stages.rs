//! Runs the stages of a task, and reports how each ended and how long it took.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use crate::vm::{Guest, Job};

#[derive(Default)]
pub struct Stages {
    summary: Vec<String>,
    failed: Vec<String>,
}

impl Stages {
    /// Runs a stage that later ones cannot do without.
    pub fn require<T>(&mut self, name: &str, stage: impl FnOnce() -> Result<T>) -> Result<T> {
        eprintln!("xtask: == {name}");
        let start = Instant::now();
        let outcome = stage();
        let verdict = if outcome.is_ok() { "ok" } else { "FAILED" };
        let line = format!("{name:<14} {verdict:<6} {:>5} s", start.elapsed().as_secs());
        eprintln!("xtask: == {line}");
        self.summary.push(line);
        outcome
    }

    /// Runs a stage whose failure waits for `finish`, so that one run shows every kernel's failures.
    pub fn attempt(&mut self, name: &str, stage: impl FnOnce() -> Result<()>) {
        if let Err(error) = self.require(name, stage) {
            eprintln!("xtask: error: {error:#}");
            self.failed.push(name.to_owned());
        }
    }

    /// Runs the guests side by side, each as a stage.
    pub fn run_guests(&mut self, jobs: &[(Guest, Job)], limit: Duration) -> Result<()> {
        // Installs take turns.
        jobs.iter().try_for_each(|(guest, _)| guest.set_up().map(drop))?;
        self.side_by_side(
            jobs.iter().map(|(guest, job)| move |lane: &mut Self| lane.attempt_guest(*guest, job, limit)),
        )
    }

    pub fn attempt_guest(&mut self, guest: Guest, job: &Job, limit: Duration) {
        self.attempt(&format!("guest {guest}"), || guest.run(job, limit));
    }

    /// Gives each lane a thread, on which it attempts its stages.
    pub fn side_by_side(
        &mut self,
        lanes: impl IntoIterator<Item = impl FnOnce(&mut Self) + Send>,
    ) -> Result<()> {
        thread::scope(|scope| {
            let mut running = Vec::new();
            for lane in lanes {
                running.push(scope.spawn(move || {
                    let mut own = Self::default();
                    lane(&mut own);
                    own
                }));
            }
            for lane in running {
                let Ok(own) = lane.join() else { bail!("a stage's thread panicked") };
                self.summary.extend(own.summary);
                self.failed.extend(own.failed);
            }
            Ok(())
        })
    }

    pub fn finish(self) -> Result<()> {
        if self.summary.len() > 1 {
            eprintln!("\n{}", self.summary.join("\n"));
        }
        ensure!(self.failed.is_empty(), "failed: {}", self.failed.join(", "));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_stage_fails_the_run_though_a_later_one_passes() {
        let mut stages = Stages::default();
        stages.attempt("first", || bail!("broken"));
        stages.attempt("second", || Ok(()));
        assert_eq!(stages.finish().unwrap_err().to_string(), "failed: first");
    }
}
