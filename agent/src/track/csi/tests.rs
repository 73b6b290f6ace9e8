//! Drives the tracker with made-up calls from kubelet, and with the work that a driver does for them.

use crate::{
    model::{
        Caller, Death, Ending, Errno, Helper, Moment, Observation, Operation, Syscall,
        csi::{Code, Request, Step},
    },
    track::{Ended, Symptoms, Tracker},
};
use std::time::Duration;

const SOCKET: &str = "/k/plugins/d/csi.sock";
const DRIVER: u32 = 50;
const STRANGER: u32 = 60;
const TIMEOUT: Duration = Duration::from_secs(10);

fn target(volume: &str) -> String {
    format!("/k/pods/u-1/volumes/kubernetes.io~csi/{volume}/mount")
}

/// Everything happens at `now`. `last_id` numbers the connections and the processes.
#[derive(Default)]
struct Node {
    tracker: Tracker,
    now: Moment,
    last_id: u32,
}

impl Node {
    fn wait(&mut self, seconds: u64) {
        self.now = self.now + Duration::from_secs(seconds);
    }

    fn step(&mut self, connection: u32, step: Step) {
        self.tracker.observe(Observation::Csi { connection: connection.into(), time: self.now, step });
    }

    fn dial(&mut self) -> u32 {
        self.last_id += 1;
        self.step(
            self.last_id,
            Step::Dialled { caller: Caller::default(), socket: SOCKET.into(), listener: DRIVER },
        );
        self.last_id
    }

    fn refuse(&mut self, socket: &str) {
        let (caller, errno) = (Caller::default(), Errno(libc::ECONNREFUSED));
        self.tracker.observe(Observation::DialFailed {
            caller,
            socket: socket.into(),
            time: self.now,
            errno,
        });
    }

    fn call(&mut self, method: &str, volume: &str) -> u32 {
        let (connection, timeout) = (self.dial(), Some(Duration::from_secs(120)));
        let (volume_id, target) = (Some(volume.into()), Some(target(volume).into()));
        let request = Request { method: method.into(), volume_id, target, staging: None };
        self.step(connection, Step::Greeted);
        self.step(connection, Step::Requested { stream: 1, reader: DRIVER, request, timeout });
        connection
    }

    fn publish(&mut self, volume: &str) -> u32 {
        self.call("NodePublishVolume", volume)
    }

    fn answer(&mut self, connection: u32, code: Code) {
        self.step(connection, Step::Answered { stream: 1, code, message: None });
        self.step(connection, Step::Closed);
    }

    /// Runs a child of `parent` to its end. Returns the volume of the call that it is tied to.
    fn run(&mut self, parent: u32, command: &str, exit_code: u8) -> Option<String> {
        self.last_id += 1;
        let comm = command.split(' ').next().unwrap().into();
        let process = Caller { pid: 1000 + self.last_id, parent, comm, ..Caller::default() };
        let helper =
            Box::new(Helper::of_driver(process.clone(), self.now, command.replace(' ', "\0").as_bytes()));
        self.tracker.observe(match parent {
            DRIVER => Observation::DriverChildStarted { helper, driver: DRIVER, branch: self.now },
            _ => Observation::HelperStarted(helper),
        });
        let ending = Ending::Exited(exit_code);
        self.tracker.observe(Observation::ProcessEnded(Death { process, time: self.now, ending }));
        match self.tracker.take_ended().pop()? {
            Ended::Helper { helper, .. } => {
                Some(helper.csi_call.as_ref()?.request.volume_id.as_ref()?.to_string())
            }
            _ => None,
        }
    }

    fn tie(&mut self, command: &str) -> Option<String> {
        self.run(DRIVER, command, 0)
    }

    /// Returns the volume of the call that a mount call of the driver's own would be tied to.
    fn tie_mount(&self, target: &str) -> Option<String> {
        let caller = Caller { pid: DRIVER, ..Caller::default() };
        let operation = Operation {
            target: Some(target.into()),
            ..Operation::new(Syscall::Mount, DRIVER, caller, self.now)
        };
        Some(self.tracker.csi.call_of_operation(&operation)?.request.volume_id.as_ref()?.to_string())
    }

    fn symptoms(&mut self) -> Symptoms {
        self.tracker.symptoms(self.now, Moment(self.now.0.saturating_sub(TIMEOUT.as_nanos() as u64)))
    }
}

#[test]
fn aborted_retries_do_not_hide_the_call_that_kubelet_gave_up_on() {
    let mut node = Node::default();
    let hung = node.publish("vol-10");
    node.wait(120);
    node.step(hung, Step::Reset { stream: 1, by_driver: false });
    node.step(hung, Step::Closed);
    for _ in 0..3 {
        node.wait(100);
        let retry = node.publish("vol-10");
        node.answer(retry, Code::ABORTED);
    }
    let failed = node.symptoms().csi.failed;
    let [only] = &failed[..] else { panic!("{failed:?}") };
    assert_eq!((only.call.started, only.failure.outcome.code), (Moment(0), Code::DEADLINE_EXCEEDED));
    assert_eq!((only.failure.aborted, only.failure.tries.count), (3, 4));
    assert_eq!(node.tie("mkfs /dev/sdb").as_deref(), Some("vol-10"), "the handler is still at work");

    let retry = node.publish("vol-10");
    node.answer(retry, Code::OK);
    assert!(node.symptoms().csi.is_empty());
    assert_eq!(node.tie("mkfs /dev/sdb"), None);
}

#[test]
fn among_overlapping_calls_only_a_path_or_a_whole_volume_id_ties() {
    let mut node = Node::default();
    for volume in ["vol-10", "vol-100", "sdb"] {
        node.publish(volume);
    }
    for volume in ["vol-10", "vol-100"] {
        let mount = format!("mount /dev/sdc {}", target(volume));
        assert_eq!(node.tie(&mount).as_deref(), Some(volume));
        assert_eq!(node.run(STRANGER, &mount, 0).as_deref(), Some(volume));
        assert_eq!(node.tie_mount(&target(volume)).as_deref(), Some(volume));

        let check = format!("fsck /dev/disk/by-id/virtio-{volume}");
        assert_eq!(node.tie(&check).as_deref(), Some(volume));
        assert_eq!(node.run(STRANGER, &check, 0), None);
    }
    for command in ["fsck /dev/sdb", "fsck /dev/mapper/vol-1000", "cryptsetup open"] {
        assert_eq!(node.tie(command), None, "{command}");
    }
    assert_eq!(node.tie_mount("/scratch"), None);
}

#[test]
fn work_that_names_no_volume_belongs_to_the_drivers_only_call() {
    let mut node = Node::default();
    node.publish("vol-10");
    for command in ["mkfs /dev/sdb", "cryptsetup open"] {
        assert_eq!(node.tie(command).as_deref(), Some("vol-10"), "{command}");
    }
    assert_eq!(node.tie_mount("/scratch").as_deref(), Some("vol-10"));
    assert_eq!(node.run(STRANGER, "mkfs /dev/sdb", 0), None);
    assert_eq!(node.tie(&format!("umount {}", target("vol-20"))), None);

    // A call for statistics may run any program, but it formats nothing.
    node.call("NodeGetVolumeStats", "vol-20");
    assert_eq!((node.tie("mkfs /dev/sdb").as_deref(), node.tie("du")), (Some("vol-10"), None));
}

#[test]
fn an_unknown_child_that_fails_counts_only_if_it_explains_the_calls_failure() {
    let blamed = |children: &[(&str, u8)], code| {
        let mut node = Node::default();
        for _ in 0..3 {
            let call = node.publish("vol-10");
            for (command, exit_code) in children {
                assert!(node.run(DRIVER, command, *exit_code).is_some());
            }
            node.answer(call, code);
            node.wait(5);
        }
        let failures = node.symptoms().helper_failures;
        Vec::from_iter(failures.iter().map(|(helper, ..)| helper.process.comm.to_string())).join(" ")
    };
    assert_eq!(blamed(&[("iscsiadm", 8)], Code::INTERNAL), "iscsiadm");
    assert_eq!(blamed(&[("iscsiadm", 8), ("grep", 1), ("rmdir", 0)], Code::INTERNAL), "iscsiadm");
    assert_eq!(blamed(&[("iscsiadm", 8)], Code::OK), "");
    assert_eq!(blamed(&[("modprobe", 1), ("iscsiadm", 0)], Code::INTERNAL), "", "the driver went on");
    assert_eq!(blamed(&[("mkfs /dev/sdb", 1), ("logout", 1)], Code::INTERNAL), "mkfs");
}

#[test]
fn dial_troubles_last_until_the_next_request() {
    let mut node = Node::default();
    let troubles = |node: &mut Node| {
        Vec::from_iter(
            node.symptoms().csi.dials.iter().map(|each| (each.errno, each.tries.count, each.awaited)),
        )
    };
    node.wait(100);
    for _ in 0..3 {
        assert_eq!(troubles(&mut node), []);
        node.refuse(SOCKET);
        node.refuse("/k/device-plugins/gpu.sock");
        node.wait(4);
    }
    assert_eq!(troubles(&mut node), [(Some(Errno(libc::ECONNREFUSED)), 3, None)]);

    let silent = node.dial();
    node.wait(20);
    assert_eq!(troubles(&mut node), [(None, 4, Some(DRIVER))]);
    node.step(silent, Step::Closed);
    assert_eq!(troubles(&mut node), [(None, 4, None)]);

    node.publish("vol-10");
    assert_eq!(troubles(&mut node), []);
}

#[test]
fn an_answer_that_kubelet_has_not_read_is_not_the_drivers_fault() {
    let mut node = Node::default();
    let connections = [node.publish("vol-10"), node.dial()];
    node.wait(130);
    let stuck = node.symptoms().csi;
    assert_eq!((stuck.running.len(), stuck.dials.len()), (1, 1));

    connections.into_iter().for_each(|connection| node.step(connection, Step::Unread(true)));
    assert!(node.symptoms().csi.is_empty());
    connections.into_iter().for_each(|connection| node.step(connection, Step::Closed));
    assert!(node.symptoms().csi.is_empty() && node.tracker.take_ended().is_empty());
    assert!(node.tracker.take_lost().contains(&("csi-calls", 1)));
}
