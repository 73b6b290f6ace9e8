//! Says whether a cgroup limit starves a process, and how to raise that limit.
//!
//! A healthy cgroup often sits at its memory limit, full of cache, and a neighbour can use up a shared quota. So a
//! limit counts only if it is being enforced and the process itself suffers.

use super::remedies;
use crate::model::{
    HumanDuration, Note, Pod, Remedy, Snapshot, Text, cgroup,
    limits::{Limit, LimitKind, Limits},
    plural,
    snapshot::Progress,
};
use std::time::Duration;

/// A process suffers if it waits for this share of the time.
const WAITING_SHARE: f64 = 0.5;
/// A quota that throttles fewer of its periods only trims bursts.
const THROTTLED_SHARE: f64 = 0.8;
const THRASHING_FAULTS_PER_SECOND: f64 = 50.0;
/// Reclaim and exits keep a full cgroup a little below its limit.
const FULL_SHARE: f64 = 0.9;
/// Rates over a shorter time are noise.
const MIN_WINDOW: Duration = Duration::from_millis(200);

pub struct Starvation {
    /// A clause such as "is starved of memory at the 64 MiB limit of pod shop/web-0".
    pub state: String,
    /// The process's reads may be only the same data again, and so show no progress.
    pub thrashes: bool,
    pub evidence: Note,
    pub remedy: Vec<Remedy>,
}

pub fn explain(snapshot: &Snapshot, pid: u32) -> Option<Starvation> {
    let process = snapshot.processes.get(&pid)?;
    let limits = process.detail.as_ref()?.limits.as_ref()?;
    let limit = tightest(limits)?;
    let is_within = |pod: &&Pod| cgroup::pod_uid(&limit.cgroup).as_ref() == Some(&pod.uid);
    let pod = process.pod.as_ref().filter(is_within);
    let owner = match (pod, &process.pod) {
        (Some(pod), _) => format!("pod {pod}"),
        (None, Some(pod)) => format!("cgroup {}, which holds its pod {pod}", limit.cgroup),
        (None, None) => format!("cgroup {}", limit.cgroup),
    };
    let state = match limit.kind {
        LimitKind::MemoryMax { .. } | LimitKind::MemoryHigh { .. } => {
            format!("is starved of memory at the {} limit of {owner}", size(limit.limit))
        }
        LimitKind::CpuQuota { period_us } => {
            let millicores = limit.limit.saturating_mul(1000) / period_us.max(1);
            format!("is starved of CPU, throttled by the {millicores}m limit of {owner}")
        }
        LimitKind::Pids { .. } => {
            format!(
                "is starved of PIDs, and cannot start a thread at the limit of {} of {owner}",
                plural(limit.limit, "task")
            )
        }
    };
    Some(Starvation {
        state,
        thrashes: is_of_memory(limit),
        evidence: Note::new("starved", figures(limits, limit)),
        remedy: remedy(snapshot, limit, pod),
    })
}

fn is_of_memory(limit: &Limit) -> bool {
    matches!(limit.kind, LimitKind::MemoryMax { .. } | LimitKind::MemoryHigh { .. })
}

fn per_second(counter: &Progress) -> f64 {
    if counter.window() < MIN_WINDOW { 0.0 } else { counter.gain() as f64 / counter.window().as_secs_f64() }
}

fn share(nanoseconds: &Progress) -> f64 {
    per_second(nanoseconds) / 1e9
}

/// Memory comes first, because reclaim also uses up a CPU quota. Among equals, the innermost limit wins.
fn tightest(limits: &Limits) -> Option<&Limit> {
    let starving = limits.all.iter().filter(|limit| starves(limits, limit));
    starving.min_by_key(|limit| (!is_of_memory(limit), limit.hits.gain() == 0))
}

fn starves(limits: &Limits, limit: &Limit) -> bool {
    let is_hit = limit.hits.gain() > 0;
    let is_full = |used: u64| used as f64 >= FULL_SHARE * limit.limit as f64;
    let lacks_memory = share(&limits.memory_wait_ns) >= WAITING_SHARE
        || per_second(&limits.major_faults) >= THRASHING_FAULTS_PER_SECOND;
    match limit.kind {
        LimitKind::MemoryMax { .. } => lacks_memory && is_hit,
        // A thread above this limit sleeps for seconds between two reclaims.
        LimitKind::MemoryHigh { used } => lacks_memory && (is_hit || used > limit.limit),
        LimitKind::CpuQuota { period_us } => {
            per_second(&limit.hits) * period_us as f64 / 1e6 >= THROTTLED_SHARE
                && share(&limits.runnable_ns) >= WAITING_SHARE
        }
        // A process that was refused once may wait for a free thread, and not try again.
        LimitKind::Pids { used } => {
            (is_hit && is_full(used)) || (used >= limit.limit && limit.hits.after.1 > 0)
        }
    }
}

fn size(bytes: u64) -> String {
    let (unit, name) = if bytes >= 1 << 30 { (1 << 30, "GiB") } else { (1 << 20, "MiB") };
    let number = format!("{:.1}", bytes as f64 / f64::from(unit));
    format!("{} {name}", number.trim_end_matches(".0"))
}

/// Gives the directory of the limit's controller, the limit's file, and the files that show its use.
fn files(limit: &Limit) -> (&'static str, &'static str, &'static [&'static str]) {
    match (limit.kind, limit.is_version_1) {
        (LimitKind::MemoryMax { .. }, true) => {
            ("/memory", "memory.limit_in_bytes", &["memory.usage_in_bytes"])
        }
        (LimitKind::MemoryMax { .. }, false) => ("", "memory.max", &["memory.current", "memory.events"]),
        (LimitKind::MemoryHigh { .. }, _) => ("", "memory.high", &["memory.current", "memory.events"]),
        (LimitKind::CpuQuota { .. }, true) => ("/cpu", "cpu.cfs_quota_us", &["cpu.stat"]),
        (LimitKind::CpuQuota { .. }, false) => ("", "cpu.max", &["cpu.stat"]),
        (LimitKind::Pids { .. }, true) => ("/pids", "pids.max", &["pids.current", "pids.events"]),
        (LimitKind::Pids { .. }, false) => ("", "pids.max", &["pids.current", "pids.events"]),
    }
}

fn figures(limits: &Limits, limit: &Limit) -> String {
    let (hits, window, (_, file, _)) = (limit.hits.gain(), HumanDuration(limit.hits.window()), files(limit));
    let figures = match limit.kind {
        LimitKind::MemoryMax { used } | LimitKind::MemoryHigh { used } => format!(
            "{file} is {}, and {} is in use; in the last {window} the limit was hit {}, and the process had {} and \
             waited for memory about {:.0}% of the time",
            size(limit.limit),
            size(used),
            plural(hits, "time"),
            plural(limits.major_faults.gain(), "major page fault"),
            100.0 * share(&limits.memory_wait_ns),
        ),
        LimitKind::CpuQuota { period_us } => format!(
            "{file} allows {} of CPU time in every {}; it throttled {} in the last {window}",
            HumanDuration(Duration::from_micros(limit.limit)),
            HumanDuration(Duration::from_micros(period_us)),
            plural(hits, "period"),
        ),
        LimitKind::Pids { used } => format!(
            "{file} is {}, with {} in use; it has refused {}, {hits} in the last {window}",
            limit.limit,
            plural(used, "task"),
            plural(limit.hits.after.1, "fork"),
        ),
    };
    format!("{figures}; the limit is on cgroup {}", limit.cgroup)
}

/// `pod` is the pod that has the limit.
fn remedy(snapshot: &Snapshot, limit: &Limit, pod: Option<&Pod>) -> Vec<Remedy> {
    let (controller, file, others) = files(limit);
    let directory = format!("/sys/fs/cgroup{controller}");
    let directory = Text::path([directory.as_bytes(), limit.cgroup.as_bytes()]).quoted();
    let (what, needed) = match limit.kind {
        LimitKind::MemoryMax { used } | LimitKind::MemoryHigh { used } => ("memory", limit.limit.max(used)),
        LimitKind::CpuQuota { period_us } => ("CPU", limit.limit.max(period_us / 2)),
        LimitKind::Pids { used } => ("PID", limit.limit.max(used)),
    };
    let lasting = match (pod, limit.kind) {
        (None, _) => {
            "Also raise it where it is set, such as in the systemd unit or in kubelet's reservations."
                .to_owned()
        }
        (Some(_), LimitKind::Pids { .. }) => "Also raise podPidsLimit in kubelet's configuration.".to_owned(),
        (Some(pod), _) => format!(
            "Also raise the limit in what creates pod {pod}. Do not restart that pod now, because that breaks its volumes."
        ),
    };
    let look = remedies::on_node(
        snapshot,
        format!("(cd {directory} && grep . {file} {})", others.join(" ")),
        format!("Look at the {what} limit and its use first. The limit needs to be raised."),
    );
    let raise = remedies::on_node(
        snapshot,
        format!("echo {} > {directory}/{file}", needed.saturating_mul(2)),
        format!(
            "Raise the limit in place, and again if that is not enough. A parent cgroup may need the same. {lasting}"
        ),
    );
    vec![look, raise.risking("Less is left for the rest of the node, and a restart undoes the change.")]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Moment;

    const SECOND: u64 = 1_000_000_000;
    const MIB: u64 = 1 << 20;

    /// The window is ten seconds.
    fn gained(gain: u64) -> Progress {
        Progress { before: (Moment(0), 0), after: (Moment(10 * SECOND), gain) }
    }

    fn limit(kind: LimitKind, limit: u64, hits: u64) -> Limit {
        Limit { kind, cgroup: "/a".into(), is_version_1: false, limit, hits: gained(hits) }
    }

    fn limits(all: Vec<Limit>, waited_seconds: u64, faults: u64) -> Limits {
        let waited = gained(waited_seconds * SECOND);
        Limits { all, memory_wait_ns: waited, runnable_ns: waited, major_faults: gained(faults) }
    }

    fn is_starved(limit: Limit, waited_seconds: u64, faults: u64) -> bool {
        tightest(&limits(vec![limit], waited_seconds, faults)).is_some()
    }

    #[test]
    fn a_full_cgroup_starves_only_a_process_that_waits_or_thrashes() {
        let full = |hits| limit(LimitKind::MemoryMax { used: 64 * MIB }, 64 * MIB, hits);
        assert!(is_starved(full(900), 9, 0) && is_starved(full(900), 0, 5000));
        assert!(!is_starved(full(900), 1, 20) && !is_starved(full(0), 9, 5000));
        assert!(is_starved(limit(LimitKind::MemoryHigh { used: 70 * MIB }, 64 * MIB, 0), 9, 0));
    }

    #[test]
    fn a_quota_starves_only_a_process_that_is_throttled_all_the_time() {
        let quota = |periods| limit(LimitKind::CpuQuota { period_us: 100_000 }, 10_000, periods);
        assert!(is_starved(quota(98), 10, 0));
        assert!(!is_starved(quota(30), 10, 0) && !is_starved(quota(98), 0, 0));
    }

    #[test]
    fn a_pid_limit_starves_only_after_a_refusal() {
        let pids = |used, refused| limit(LimitKind::Pids { used }, 20, refused);
        assert!(is_starved(pids(20, 1), 0, 0));
        assert!(!is_starved(pids(20, 0), 0, 0) && !is_starved(pids(5, 3), 0, 0));
    }

    #[test]
    fn the_parent_is_blamed_if_its_limit_is_the_one_that_is_hit() {
        let kind = LimitKind::MemoryMax { used: 64 * MIB };
        let both = limits(vec![limit(kind, 65 * MIB, 0), limit(kind, 64 * MIB, 50)], 9, 0);
        assert_eq!(tightest(&both).map(|found| found.limit), Some(64 * MIB));
    }
}
