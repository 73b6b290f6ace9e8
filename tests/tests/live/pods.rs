//! Each form of path under a kubelet root leads to its pod and volume.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;
use mountwatch_tests::{Agent, Node, Pod, PodVolume, Volume, call, names};
use serde_json::{Value, json};

fn expect_owners(node: &Node, agent: &Agent, target: &Path, pod: Value, volume: Value) -> Result<()> {
    node.init().run(call::mount_tmpfs(target))?;
    agent.expect_operation("mount", json!({"target": target, "pod": pod, "volume": volume})).map(drop)
}

#[test]
fn every_form_of_volume_path_is_recognised() -> Result<()> {
    let node = Node::start()?;
    let agent = Agent::run(&node)?;
    let expect = |target: &Path, pod, volume| expect_owners(&node, &agent, target, pod, volume);
    let PodVolume { pod, volume, path } = PodVolume::create(&node)?;

    expect(&path, pod.json(), volume.json())?;
    let name = names::random("share");
    let in_tree = pod.directory(&node, &format!("volumes/kubernetes.io~nfs/{name}"))?;
    expect(&in_tree, pod.json(), json!({"name": name, "plugin": "nfs"}))?;
    expect(&pod.directory(&node, &format!("volumes/acme~flex/{name}"))?, pod.json(), json!({"name": name}))?;

    let kubelet = node.actor("kubelet")?;
    let inside = node.mkdir(path.join("sub"))?;
    let source = PathBuf::from(format!(
        "/proc/{}/fd/{}",
        kubelet.pid,
        kubelet.run(call::open(&inside, libc::O_PATH))?
    ));
    let subpath = pod.directory(&node, &format!("volume-subpaths/{}/web/0", volume.name))?;
    node.init().run(call::bind(&source, &subpath))?;
    agent.expect_operation(
        "mount",
        json!({"target": subpath, "pod": pod.json(), "volume": {"name": volume.name}}),
    )?;

    let [staged, old, ceph] = [(); 3].map(|()| Volume::random());
    let identity = |volume: &Volume| json!({"driver": volume.driver, "handle": volume.handle});
    expect(&staged.staging_point(&node)?, Value::Null, identity(&staged))?;
    expect(&old.old_staging_point(&node)?, Value::Null, old.json())?;
    expect(&node.mkdir(ceph.staging_point(&node)?.join(&ceph.handle))?, Value::Null, identity(&ceph))?;

    let devices = node.kubelet_root.join("plugins/kubernetes.io/csi/volumeDevices");
    let block = Volume::random().name;
    expect(&node.mkdir(devices.join("staging").join(&block))?, Value::Null, json!({"name": block}))?;
    for below in [format!("publish/{block}"), format!("{block}/dev")] {
        let target = node.mkdir(devices.join(below))?.join(&pod.uid);
        fs::write(node.outside(&target), "")?;
        node.init().run(call::bind(Path::new("/dev/null"), &target))?;
        agent.expect_operation(
            "mount",
            json!({"target": target, "pod": pod.json(), "volume": {"name": block}}),
        )?;
    }
    Ok(())
}

#[test]
fn any_kubelet_root_will_do_and_missing_facts_are_null() -> Result<()> {
    let node = Node::start()?;
    let agent = Agent::run(&node)?;
    let expect = |target: &Path, pod, volume| expect_owners(&node, &agent, target, pod, volume);

    let (uid, name) = (names::uuid(), names::random("inline"));
    let below_root = format!("pods/{uid}/volumes/kubernetes.io~csi/{name}/mount");
    let bare = node.mkdir(node.directory("snap")?.join("common/var/lib/k0s").join(below_root))?;
    let unnamed = json!({"uid": uid, "namespace": null, "name": null});
    expect(&bare, unnamed, json!({"name": name, "driver": null, "handle": null}))?;

    let static_pod = Pod::named(&node, "kube-system", &names::random("etcd"), &names::hex(32))?;
    let volume = Volume::random();
    expect(&static_pod.mount_point(&node, &volume)?, static_pod.json(), volume.json())?;

    let corrupt = PodVolume::create(&node)?;
    fs::write(node.outside(corrupt.path.with_file_name("vol_data.json")), "{\"driverName\": ")?;
    expect(&corrupt.path, corrupt.pod.json(), json!({"name": corrupt.volume.name, "driver": null}))?;

    let (linked, link) = (PodVolume::create(&node)?, node.directory("var-lib")?.join("kubelet"));
    symlink(&node.kubelet_root, node.outside(&link))?;
    node.init().run(call::mount_tmpfs(&link.join(linked.path.strip_prefix(&node.kubelet_root)?)))?;
    agent.expect_operation("mount", json!({"pod": linked.pod.json(), "volume": linked.volume.json()}))?;

    let lookalike = node.mkdir(node.kubelet_root.join("backup/volumes/kubernetes.io~csi/data/mount"))?;
    node.init().fail(call::umount(&lookalike, 0), libc::EINVAL)?;
    agent.expect_operation("umount2", json!({"target": lookalike, "pod": null})).map(drop)
}
