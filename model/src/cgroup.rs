//! Finds the pod in a cgroup path.

use super::{Text, kubelet::is_pod_uid};

/// Returns the UID of the pod that owns a cgroup, under the cgroupfs or the systemd driver.
///
/// If the node itself runs in a pod, the path names several pods. The innermost pod is on this node.
pub fn pod_uid(cgroup: &Text) -> Option<String> {
    let mut below_kubepods = false;
    let mut found = None;
    for component in
        cgroup.as_bytes().split(|byte| *byte == b'/').filter_map(|name| str::from_utf8(name).ok())
    {
        below_kubepods |= component.contains("kubepods");
        let uid = match component.split_once(".slice") {
            Some((slice, _)) => slice.rsplit_once("-pod").map(|(_, uid)| uid.replace('_', "-")),
            None => component.strip_prefix("pod").map(str::to_owned),
        };
        found = uid.filter(|uid| below_kubepods && is_pod_uid(uid.as_bytes())).or(found);
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    const UID: &str = "0f6d3c1e-8a52-4b7e-9c11-5d2f7a9b3e40";
    const SLICE: &str = "0f6d3c1e_8a52_4b7e_9c11_5d2f7a9b3e40";

    #[test]
    fn every_driver_and_runtime_gives_the_uid() {
        for path in [
            format!("/kubepods/burstable/pod{UID}/abc"),
            format!("/kubepods/pod{UID}"),
            format!("/kubelet/kubepods/besteffort/pod{UID}/abc"),
            format!(
                "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{SLICE}.slice/crio-abc.scope"
            ),
            format!("/kubepods.slice/kubepods-pod{SLICE}.slice/docker-abc.scope/init.scope"),
            format!(
                "/system.slice/containerd.service/kubepods-besteffort-pod{SLICE}.slice:cri-containerd:abc"
            ),
            format!(
                "/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod{SLICE}.slice/cri-containerd-a.scope"
            ),
        ] {
            assert_eq!(pod_uid(&path.as_str().into()).as_deref(), Some(UID), "{path}");
        }
    }

    #[test]
    fn a_static_pod_has_a_hash() {
        let hash = "3f".repeat(16);
        assert_eq!(pod_uid(&format!("/kubepods/burstable/pod{hash}/abc").into()), Some(hash));
    }

    #[test]
    fn other_cgroups_have_no_pod() {
        for path in ["/", "/system.slice/podman.service", "/kubepods/burstable", &format!("/user/pod{UID}")] {
            assert_eq!(pod_uid(&path.into()), None, "{path}");
        }
    }
}
