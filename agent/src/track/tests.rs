//! Drives the tracker with made-up observations.

use super::*;
use crate::model::*;

fn at(millis: u64) -> Moment {
    Moment(millis * 1_000_000)
}

fn caller(pid: u32, comm: &str) -> Caller {
    Caller { pid, comm: comm.into(), ..Caller::default() }
}

fn start(
    tracker: &mut Tracker,
    syscall: Syscall,
    time: u64,
    continues: Option<FileId>,
    fill: impl FnOnce(&mut Operation),
) {
    let mut operation = Operation::new(syscall, 7, caller(7, "mount"), at(time));
    fill(&mut operation);
    tracker.observe(Observation::CallStarted { operation: Box::new(operation), continues });
}

fn finish(tracker: &mut Tracker, started: u64, file: Option<FileId>, teardown: Option<Teardown>) {
    let returned = Return {
        tid: 7,
        started: at(started),
        time: at(started + 1),
        errno: None,
        credentials: None,
        has_slept: false,
        file,
        teardown,
    };
    tracker.observe(Observation::CallReturned(returned));
}

fn operations(tracker: &mut Tracker) -> Vec<Operation> {
    let operation = |ended| if let Ended::Operation(operation) = ended { Some(*operation) } else { None };
    tracker.take_ended().into_iter().filter_map(operation).collect()
}

fn run_helper(tracker: &mut Tracker, comm: &str, time: u64, ending: Option<Ending>) {
    let helper = Helper::new(caller(7, comm), at(time), format!("{comm}\0/dev/x").as_bytes()).unwrap();
    tracker.observe(Observation::HelperStarted(Box::new(helper)));
    if let Some(ending) = ending {
        tracker.observe(Observation::ProcessEnded(Death {
            process: caller(7, comm),
            time: at(time + 1),
            ending,
        }));
    }
}

#[test]
fn a_new_api_sequence_ends_as_one_mount() {
    let tracker = &mut Tracker::default();
    start(tracker, Syscall::Fsopen, 10, None, |call| call.fstype = Some("xfs".into()));
    finish(tracker, 10, Some(100), None);
    for (time, option) in [(20, "source=/dev/x"), (30, "nouuid")] {
        start(tracker, Syscall::Fsconfig, time, Some(100), |call| {
            call.source = option.strip_prefix("source=").map(Text::from);
            (call.flags, call.options) = (vec!["FSCONFIG_SET_STRING".into()], vec![option.into()]);
        });
        finish(tracker, time, Some(1), None);
    }
    start(tracker, Syscall::Fsmount, 40, Some(100), |call| {
        call.flags = vec!["FSMOUNT_CLOEXEC".into(), "MOUNT_ATTR_RDONLY".into()]
    });
    finish(tracker, 40, Some(200), None);
    start(tracker, Syscall::MoveMount, 50, Some(200), |call| call.target = Some("/mnt".into()));
    finish(tracker, 50, None, None);

    let whole: Vec<_> = operations(tracker).into_iter().filter(|operation| !operation.is_step()).collect();
    let [mount] = &whole[..] else { panic!("{whole:?}") };
    assert_eq!((mount.source.clone(), mount.fstype.clone()), (Some("/dev/x".into()), Some("xfs".into())));
    assert_eq!(
        (&mount.options[..], &mount.flags[..]),
        (&["nouuid".into()][..], &["MOUNT_ATTR_RDONLY".into()][..])
    );
    assert_eq!(
        mount.sequence.as_ref().map(|sequence| (sequence.started, sequence.calls.len())),
        Some((at(10), 4))
    );
}

#[test]
fn an_unmount_lasts_until_its_teardown_is_over() {
    let tracker = &mut Tracker::default();
    start(tracker, Syscall::Umount2, 10, None, |_| {});
    finish(
        tracker,
        10,
        None,
        Some(Teardown { device: Device(9), fstype: None, ticket: TeardownTicket::default() }),
    );
    tracker.settle(at(500), |_| false);
    assert!(operations(tracker).is_empty());
    assert_eq!(tracker.symptoms(at(500), at(400)).calls[0].device, Some(Device(9)));
    tracker.settle(at(900), |_| true);
    assert_eq!(operations(tracker)[0].ended, Some(at(900)));
}

#[test]
fn a_helper_that_outlives_its_mount_is_done() {
    let tracker = &mut Tracker::default();
    run_helper(tracker, "mount.juicefs", 0, None);
    assert_eq!(tracker.symptoms(at(5), at(5)).helpers.len(), 1);
    start(tracker, Syscall::Mount, 10, None, |call| call.target = Some("/mnt".into()));
    finish(tracker, 10, None, None);
    tracker.settle(at(2000), |_| true);
    assert!(tracker.symptoms(at(2000), at(2000)).helpers.is_empty());
    assert!(
        matches!(tracker.take_ended()[..], [_, Ended::Helper { time, ending: None, .. }] if time == at(11))
    );
}

#[test]
fn helper_failures_survive_backoff_and_end_with_success_or_silence() {
    let tracker = &mut Tracker::default();
    let loops = |tracker: &mut Tracker, time| tracker.symptoms(at(time), at(time)).helper_failures.len();
    for time in [0, 122_000, 244_000] {
        assert_eq!(loops(tracker, time), 0);
        run_helper(tracker, "fsck", time, Some(Ending::OutOfMemory));
    }
    assert_eq!((loops(tracker, 366_000), loops(tracker, 400_000)), (1, 0));
    (0..3).for_each(|n| run_helper(tracker, "fsck", 500_000 + n, Some(Ending::Exited(8))));
    assert_eq!(loops(tracker, 500_010), 1);
    run_helper(tracker, "fsck", 500_020, Some(Ending::Exited(1)));
    assert_eq!(loops(tracker, 500_030), 0);
}
