//! Drives the tracker through FUSE mounts that serve, and through mounts that never do.

use super::*;
use crate::model::*;

const TARGET: &str =
    "/var/lib/kubelet/pods/0b0e7a52-5f3c-4a0e-9d57-3c1f6f1f7a10/volumes/kubernetes.io~csi/data/mount";
const MOUNT: u32 = 10;
const CLIENT: u32 = 11;
const DAEMON: u32 = 12;

#[derive(Default)]
struct Node {
    tracker: Tracker,
    now: Moment,
    /// The probes' view of the latest connection.
    start: Option<FuseStart>,
}

fn process(pid: u32, comm: &str) -> Caller {
    Caller { pid, parent: if pid == CLIENT { MOUNT } else { 1 }, comm: comm.into(), ..Caller::default() }
}

impl Node {
    fn pass(&mut self, millis: u64) {
        for _ in 0..millis.div_ceil(50) {
            self.now = self.now + Duration::from_millis(50);
            self.tracker.decide_set_ups(self.now, || Vec::from_iter(self.start));
            self.tracker.settle(self.now, |_| true);
        }
    }

    fn exec(&mut self, pid: u32, comm: &str) {
        self.pass(1);
        let helper = Helper::new(process(pid, comm), self.now, format!("{comm}\0host:\0{TARGET}").as_bytes());
        self.tracker.observe(Observation::HelperStarted(Box::new(helper.unwrap())));
    }

    fn call(&mut self, syscall: Syscall, caller: Caller) {
        let (tid, time) = (caller.pid, self.now);
        let mut operation = Operation::new(syscall, tid, caller, time);
        (operation.target, operation.fstype) = (Some(TARGET.into()), Some("fuse.sshfs".into()));
        self.tracker.observe(Observation::CallStarted { operation: Box::new(operation), continues: None });
        self.tracker.observe(Observation::CallReturned(Return {
            tid,
            started: time,
            time,
            errno: None,
            credentials: None,
            has_slept: false,
            file: None,
            teardown: None,
        }));
    }

    fn mount(&mut self) {
        self.exec(CLIENT, "sshfs");
        self.call(Syscall::Mount, process(CLIENT, "sshfs"));
        self.start = Some(FuseStart { sent: self.now, answers: 0, daemon: None });
    }

    fn answer(&mut self, answers: u64) {
        self.start = self.start.map(|start| FuseStart { answers, daemon: Some(DAEMON), ..start });
    }

    fn unmount(&mut self, pid: u32, comm: &str) {
        self.start.take_if(|start| start.answers == 0);
        self.call(Syscall::Umount2, process(pid, comm));
    }

    fn exit(&mut self, pid: u32, code: u8) {
        let death = Death { process: process(pid, "sshfs"), time: self.now, ending: Ending::Exited(code) };
        self.tracker.observe(Observation::ProcessEnded(death));
    }

    /// Makes three tries. Says of each reported helper whether it failed, and gives the count of the loop.
    fn thrice(&mut self, attempt: impl Fn(&mut Self)) -> (Vec<bool>, u32) {
        for _ in 0..3 {
            attempt(self);
            self.pass(600);
        }
        let failed = self.tracker.take_ended().into_iter().filter_map(|each| match each {
            Ended::Helper { helper, ending, .. } => Some(ending.is_some_and(|ending| helper.failed(ending))),
            _ => None,
        });
        let loops = self.tracker.symptoms(self.now, self.now).helper_failures;
        (failed.collect(), loops.iter().map(|(.., tries)| tries.count).sum())
    }
}

fn fail_in_the_foreground(node: &mut Node, after_millis: u64) {
    node.mount();
    node.pass(after_millis);
    node.unmount(CLIENT, "sshfs");
    node.exit(CLIENT, 1);
}

#[test]
fn a_client_that_mounts_and_gives_up_has_failed_however_long_it_takes() {
    for millis in [0, 3000, 130_000] {
        assert_eq!(Node::default().thrice(|node| fail_in_the_foreground(node, millis)), (vec![true; 3], 3));
    }
}

#[test]
fn the_helpers_around_a_failing_client_fail_with_it_as_one_try() {
    let attempt = |node: &mut Node| {
        node.exec(MOUNT, "mount");
        node.exec(CLIENT, "mount.fuse3");
        fail_in_the_foreground(node, 2000);
        node.exit(MOUNT, 1);
    };
    assert_eq!(Node::default().thrice(attempt), (vec![true; 9], 3));
}

#[test]
fn a_daemon_that_fails_after_its_parent_has_exited_with_0_fails_the_try() {
    let endings: [fn(&mut Node); 4] = [
        |node| node.unmount(DAEMON, "sshfs"),
        |node| node.start = None,
        |node| {
            node.answer(1);
            node.unmount(DAEMON, "sshfs");
        },
        |node| {
            node.answer(1);
            node.pass(2000);
            node.exit(DAEMON, 1);
        },
    ];
    for ending in endings {
        let attempt = |node: &mut Node| {
            node.mount();
            node.exit(CLIENT, 0);
            node.pass(3000);
            ending(node);
        };
        assert_eq!(Node::default().thrice(attempt), (vec![true; 3], 3));
    }
}

#[test]
fn healthy_mounts_and_their_unmounts_are_quiet() {
    // The cases are a daemon that is stopped after use, one that stays idle, and a quick unmount from outside.
    for (answers, millis, (pid, comm)) in
        [(2, 0, (DAEMON, "sshfs")), (1, 6000, (DAEMON, "sshfs")), (1, 0, (99, "driver"))]
    {
        let attempt = |node: &mut Node| {
            node.mount();
            node.exit(CLIENT, 0);
            node.answer(answers);
            node.pass(millis);
            node.unmount(pid, comm);
        };
        assert_eq!(Node::default().thrice(attempt), (vec![false; 3], 0));
    }
}

#[test]
fn a_mount_is_trusted_if_the_probes_do_not_see_its_requests() {
    let attempt = |node: &mut Node| {
        node.mount();
        node.start = None;
        node.pass(1000);
        node.unmount(CLIENT, "sshfs");
        node.exit(CLIENT, 1);
    };
    assert_eq!(Node::default().thrice(attempt), (vec![false; 3], 0));
}

#[test]
fn a_loop_recovers_only_when_a_mount_serves() {
    let (node, job) = (&mut Node::default(), (HelperKind::Mount, Text::from(TARGET)));
    node.thrice(|node| fail_in_the_foreground(node, 0));
    node.mount();
    node.exit(CLIENT, 0);
    for (answers, has_recovered) in [(0, false), (2, true)] {
        let scanned = node.now;
        node.answer(answers);
        node.pass(1000);
        node.tracker.take_ended();
        let result = node.tracker.result_of(&job).unwrap();
        assert_eq!(result.failure.is_none() && result.time > scanned, has_recovered);
        assert_eq!(node.tracker.symptoms(node.now, node.now).helper_failures.is_empty(), has_recovered);
    }
}
