//! Block devices that are stalled or slow, and filesystems that are frozen.

use super::{Explanation, PATIENCE, case::Case, remedies, words};
use crate::model::{Culprit, Device, Note, plural, snapshot::BlockDevice};

fn blame(block: &BlockDevice) -> Option<Culprit> {
    Some(Culprit { device: Some(block.name.clone()), ..Culprit::default() })
}

fn basis(block: &BlockDevice) -> Explanation {
    let in_flight = Note::new("device-state", format!("{} in flight", plural(block.in_flight, "request")));
    let evidence = [in_flight, words::progress(&block.completions, "request", "completed")]
        .into_iter()
        .chain(words::log_lines(&block.kernel_log));
    Explanation { culprit: blame(block), evidence: evidence.collect(), ..Explanation::default() }
}

pub fn stalled(case: &Case, device: Device) -> Option<Explanation> {
    let (snapshot, block) = (case.snapshot, case.snapshot.devices.get(&device)?);
    let mut explanation = basis(block);
    let state = if block.suspended { "is suspended" } else { "has I/O in flight and completes none" };
    explanation.summary =
        format!("Device {} {state}. {}.", words::device(snapshot, device), case.who_waits());
    explanation.remedy = match block.mapping.as_ref().filter(|_| block.suspended) {
        Some(mapping) => {
            explanation.evidence.insert(0, Note::new("device-state", "device-mapper has it suspended"));
            let name = mapping.quoted();
            let look = "See whether a snapshot or a table change is still under way. It resumes the device when it ends.";
            let resume = remedies::on_node(
                snapshot,
                format!("dmsetup resume -- {name}"),
                "If none is, resume the device.",
            );
            vec![
                remedies::on_node(snapshot, format!("dmsetup info -- {name}"), look),
                resume.risking("It spoils a snapshot or a table change that is still being made."),
            ]
        }
        None => {
            let advice = "Read what the kernel says of the device, and restore the path to the storage. Fence this node \
                          before the volume is attached elsewhere, or two nodes may write to it.";
            vec![remedies::kernel_log(snapshot, &block.name, advice)]
        }
    };
    Some(explanation)
}

pub fn slow(case: &Case, device: Device) -> Option<Explanation> {
    let (snapshot, block) = (case.snapshot, case.snapshot.devices.get(&device)?);
    let watch = "Wait while these numbers fall. Detaching the device now would lose the data that has not been written.";
    Some(Explanation {
        summary: format!(
            "Device {} is slow, but is completing I/O. {}.",
            words::device(snapshot, device),
            case.who_waits()
        ),
        progressing: true,
        remedy: vec![remedies::on_node(snapshot, "grep -E '^(Dirty|Writeback):' /proc/meminfo", watch)],
        ..basis(block)
    })
}

pub fn frozen(case: &Case, device: Device) -> Option<Explanation> {
    let snapshot = case.snapshot;
    let filesystem = snapshot.filesystems.get(&device)?;
    let look = "Look for a backup or snapshot that is still running. It thaws the filesystem when it ends.";
    let look = remedies::on_node(snapshot, "ps -e -o pid,etime,comm --sort=start_time | tail -n 30", look);
    let thaw = filesystem.mount_points.first().map(|point| {
        remedies::on_node(
            snapshot,
            format!("fsfreeze --unfreeze {}", point.quoted()),
            "If there is none, thaw it.",
        )
        .risking("A snapshot that is still being taken becomes inconsistent.")
    });
    let stack = case.waits.first().map(|wait| Note::new("stack", words::stack(&wait.stack)));
    Some(Explanation {
        summary: format!(
            "{} is frozen, as for a snapshot. {}.",
            words::filesystem(snapshot, device),
            case.who_waits()
        ),
        culprit: snapshot.devices.get(&device).and_then(blame),
        expected: case.lasted() < PATIENCE,
        evidence: [Note::new("filesystem-state", "the kernel has it frozen against writes")]
            .into_iter()
            .chain(stack)
            .collect(),
        remedy: [look].into_iter().chain(thaw).collect(),
        ..Explanation::default()
    })
}
