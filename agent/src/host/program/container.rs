//! Names a container and its image from the runtime's own files, for when the API server cannot.

use super::root::Root;
use crate::{host::Node, model::Text, util::on_worker};
use serde::Deserialize;

/// The container's ID stands between the two parts. These are the places of containerd, k3s and CRI-O.
const CONFIGURATIONS: [(&str, &str); 3] = [
    ("/run/containerd/io.containerd.runtime.v2.task/k8s.io", "config.json"),
    ("/run/k3s/containerd/io.containerd.runtime.v2.task/k8s.io", "config.json"),
    ("/run/containers/storage/overlay-containers", "userdata/config.json"),
];
const ID_LENGTH: usize = 64;
const MAX_BYTES: u64 = 2 << 20;

/// The file also has the container's environment, which is never kept.
#[derive(Deserialize)]
struct Configuration {
    annotations: Container,
}

#[derive(Deserialize)]
pub struct Container {
    #[serde(rename = "io.kubernetes.cri.container-name", alias = "io.kubernetes.container.name")]
    pub name: Option<Text>,
    #[serde(rename = "io.kubernetes.cri.image-name", alias = "io.kubernetes.cri-o.ImageName")]
    pub image: Option<Text>,
}

pub fn container_of(node: &Node, cgroup: &Text) -> Option<Container> {
    let id = id_in(cgroup)?;
    let paths = CONFIGURATIONS.map(|(directory, file)| format!("{directory}/{id}/{file}"));
    let root = Root::of(node.pid(), &node.mounts().ok()?).ok()?;
    let read = move || Ok(paths.iter().find_map(|path| root.text(path, MAX_BYTES).ok()));
    let text = on_worker("container", id.as_bytes(), read).ok()??;
    serde_json::from_str::<Configuration>(&text).ok().map(|found| found.annotations)
}

/// If the node itself runs in a container, the innermost ID is the one on this node.
fn id_in(cgroup: &Text) -> Option<&str> {
    cgroup.as_str().rsplit(|each: char| !each.is_ascii_hexdigit()).find(|run| run.len() == ID_LENGTH)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_runtime_gives_an_id_and_an_image() {
        let (outer, id) = ("1".repeat(ID_LENGTH), "a".repeat(ID_LENGTH));
        for last in [id.clone(), format!("cri-containerd-{id}.scope"), format!("crio-{id}.scope")] {
            assert_eq!(id_in(&format!("/docker/{outer}/kubepods/podu-1/{last}").into()), Some(&*id));
        }
        for key in ["io.kubernetes.cri.image-name", "io.kubernetes.cri-o.ImageName"] {
            let text = serde_json::json!({"process": {}, "annotations": {key: "fs:1", "a": "b"}}).to_string();
            assert_eq!(
                serde_json::from_str::<Configuration>(&text).unwrap().annotations.image,
                Some("fs:1".into())
            );
        }
    }
}
