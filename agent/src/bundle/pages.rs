//! Writes the files of a bundle that a maintainer can read without mountwatch.

use super::{Bundle, Extras};
use crate::{
    host::MountTable,
    model::{HumanDuration, Snapshot, Stack, plural, view::json_line},
};
use serde_json::json;

pub fn all(bundle: &Bundle, extras: &Extras) -> Vec<(String, String)> {
    let snapshot = &bundle.snapshot;
    let troubled = snapshot
        .filesystems
        .iter()
        .filter_map(|(device, found)| Some(json!({"connection": device.0, "state": found.fuse.as_ref()?})));
    let fuse = json!({
        "connections": extras.activity.as_ref().map(|activity| &activity.connections),
        "in_trouble": troubled.collect::<Vec<_>>(),
    });
    let fixed = [
        ("why.txt", extras.report_text.clone()),
        ("stacks.txt", stacks(snapshot)),
        ("fuse.json", json_line(&fuse)),
        ("kernel-log.txt", extras.kernel_log.join("\n")),
    ];
    let tables =
        extras.mount_tables.iter().map(|(name, table)| (format!("mounts/{name}.txt"), mounts(table)));
    fixed
        .into_iter()
        .map(|(name, text)| (name.to_owned(), text))
        .chain(tables)
        .map(|(name, text)| (name, text + "\n"))
        .collect()
}

fn stacks(snapshot: &Snapshot) -> String {
    let name = |pid| snapshot.processes.get(pid).map(|process| process.comm.to_string()).unwrap_or_default();
    let section =
        |head: String, stack: &Stack| stack.frames().fold(head, |text, frame| format!("{text}\n    {frame}"));
    let waiting = snapshot.waits.iter().map(|wait| {
        let head = format!(
            "{} (pid {}): {} waiting in {} for {}{}",
            name(&wait.pid),
            wait.pid,
            plural(wait.tids.len(), "thread"),
            wait.syscall.as_deref().unwrap_or("no syscall"),
            HumanDuration(snapshot.clock.now - wait.age.since),
            wait.path.as_ref().map(|path| format!(" on {path}")).unwrap_or_default()
        );
        section(head, &wait.stack)
    });
    let suspects = snapshot.processes.iter().flat_map(|(pid, process)| {
        let stacks = process.detail.iter().flat_map(|detail| &detail.stacks);
        stacks.map(move |(count, stack)| {
            section(format!("{} (pid {pid}): {}", name(pid), plural(*count, "thread")), stack)
        })
    });
    waiting.chain(suspects).collect::<Vec<_>>().join("\n\n")
}

/// Mount options are left out, because they can hold secrets.
fn mounts(table: &MountTable) -> String {
    let line = |mount: &crate::host::Mount| {
        let propagation = match (mount.is_shared, mount.is_slave) {
            (true, true) => "shared,slave",
            (true, false) => "shared",
            (false, true) => "slave",
            (false, false) => "private",
        };
        let (id, parent, device) = (mount.id, mount.parent, mount.device);
        format!(
            "{id}\t{parent}\t{device}\t{}\t{}\t{propagation}\t{}\t{}",
            mount.root, mount.point, mount.fstype, mount.source
        )
    };
    let head = "id\tparent\tdevice\troot\tmount point\tpropagation\ttype\tsource".to_owned();
    [head].into_iter().chain(table.all().iter().map(line)).collect::<Vec<_>>().join("\n")
}
