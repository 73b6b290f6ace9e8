//! Says what a process is to Kubernetes. Its sockets decide, and its name is only a hint.

use super::Names;
use crate::model::{Role, Text};

impl Names {
    /// The answer goes by the latest survey of sockets. A kubelet may be that of a cluster inside a pod.
    pub fn role(&self, pid: u32, comm: &Text) -> Option<Role> {
        let (survey, name) = (self.sockets.latest(), comm.as_str());
        let mut drivers = survey.drivers().map(|listener| listener.pid).chain(self.drivers.pids()).peekable();
        let sees_sockets = drivers.peek().is_some() || survey.own_kubelet().is_some();
        let is_kubelet = name == "kubelet"
            || self.node.last_kubelet() == Some(pid)
            || survey.kubelets().any(|listener| listener.pid == pid);
        match name {
            _ if is_kubelet => Some(Role::Kubelet),
            _ if drivers.any(|driver| driver == pid) => Some(Role::Driver),
            "crun" | "crio" | "conmon" | "dockerd" => Some(Role::Runtime),
            _ if name.starts_with("runc") || name.starts_with("containerd") => Some(Role::Runtime),
            _ if !sees_sockets && (name.contains("csi") || name.ends_with("plugin")) => Some(Role::Driver),
            _ => None,
        }
    }
}
