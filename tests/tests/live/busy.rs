//! Unmounts that keep failing with EBUSY name every holder of that very mount, however it is held.

use anyhow::{Context, Result};
use mountwatch_tests::pattern::{elements, require_mention, with};
use mountwatch_tests::{Actor, Disk, Node, PodVolume, Scene, call, names};
use serde_json::{Value, json};

use crate::holds::{self, Hold};

const HOLDS: [(&str, Hold); 10] = [
    ("file", holds::open_file),
    ("opath", holds::path_descriptor),
    ("thread", holds::file_of_one_thread),
    ("cwd", holds::working_directory),
    ("root", holds::root_directory),
    ("mmap", holds::mapping),
    ("socket", holds::bound_socket),
    ("inflight", holds::descriptor_in_flight),
    ("uring", holds::registered_with_io_uring),
    ("copy", holds::propagated_copy),
];

/// A volume that a driver cannot unmount.
struct Busy {
    driver: Actor,
    diagnosis: Value,
}

impl Busy {
    /// `hold` makes the volume busy and gives its holders. PID 1 uses another bind of its filesystem.
    fn stage(node: &Node, hold: impl FnOnce(&PodVolume) -> Result<Value>) -> Result<Busy> {
        let (site, other_bind) = (PodVolume::in_memory(node)?, node.directory("other-bind")?);
        node.init().run(call::bind(&site.path, &other_bind).then(call::create(&other_bind.join("file"))))?;
        let (holders, driver) = (hold(&site)?, node.actor(&names::random("csi"))?);
        driver.keep_failing(call::umount(&site.path, 0), libc::EBUSY)?;
        let culprit = if let [only] = elements(&holders) { only.clone() } else { json!({}) };
        Ok(Busy {
            driver,
            diagnosis: with(site.retry_loop("target-busy", culprit), json!({"holders": holders})),
        })
    }

    /// Waits for the incident, and requires that it lists no other holder.
    fn expect(&self, scene: &mut Scene) -> Result<Value> {
        let incident = scene.expect(self.diagnosis.clone())?;
        let staged = elements(&self.diagnosis["holders"]);
        for holder in elements(&incident["holders"]) {
            assert!(
                staged.iter().any(|staged| staged["pid"] == holder["pid"]),
                "{holder} is no holder: {incident:#}"
            );
            assert!(holder["how"].as_str().is_some_and(|how| !how.is_empty()), "{incident:#}");
        }
        Ok(incident)
    }
}

/// A scene with a twin whose volume is in constant use, and which nobody tries to unmount.
fn scene() -> Result<Scene> {
    let mut scene = Scene::start()?;
    scene.node.share_kubelet_root()?;
    scene.disk_twin(&Disk::in_memory(&scene.node)?)?;
    Ok(scene)
}

#[test]
fn every_way_in_which_a_process_holds_a_mount() -> Result<()> {
    let mut scene = scene()?;
    let mut cases = Vec::new();
    for (way, hold) in HOLDS {
        let holder = scene.node.actor(&names::random(way))?;
        let busy =
            Busy::stage(&scene.node, |site| hold(&holder, &site.path).map(|()| json!([holder.json()])));
        cases.push((busy.context(way)?, holder));
    }

    let incidents = cases.iter().map(|(busy, _)| busy.expect(&mut scene)).collect::<Result<Vec<_>>>()?;
    scene.confirm("processes", &incidents[0])?;
    for (busy, holder) in &cases {
        holder.kill()?;
        busy.driver.finish()?;
    }
    incidents.iter().try_for_each(|incident| scene.agent.expect_recovery(incident).map(drop))
}

#[test]
fn a_mount_held_by_a_program_a_device_a_mount_or_a_crowd() -> Result<()> {
    let mut scene = scene()?;
    let node = &scene.node;

    let executable = Busy::stage(node, |site| {
        let name = names::random("server");
        let program = site.path.join(&name);
        // A copy made by this process could still be open for writing in another test's child.
        node.run(&["cp", "/bin/sleep", &program.to_string_lossy()])?;
        Ok(json!([{"pid": node.exec(&[&*program.to_string_lossy(), "3600"])?.pid, "comm": name}]))
    })?;
    let loop_device = Busy::stage(node, |site| {
        Ok(json!([{"pid": null, "device": Disk::in_directory(node, &site.path)?.name}]))
    })?;
    let crowd = Busy::stage(node, |site| {
        let holders = [holds::open_file, holds::working_directory, holds::mapping].map(|hold| {
            let holder = node.container(&names::random("app"), libc::MS_SLAVE)?;
            hold(&holder, &site.path).map(|()| holder.json())
        });
        holders.into_iter().collect()
    })?;
    let outer = PodVolume::in_memory(node)?;
    node.init().run(call::mount_tmpfs(&node.mkdir(outer.path.join("inner"))?))?;
    node.actor(&names::random("csi"))?.keep_failing(call::umount(&outer.path, 0), libc::EBUSY)?;

    for busy in [executable, loop_device, crowd] {
        busy.expect(&mut scene)?;
    }
    let submount = scene.diagnose("others", outer.retry_loop("target-busy", json!({})))?;
    require_mention(&submount["holders"][0]["how"], "mount")
}
