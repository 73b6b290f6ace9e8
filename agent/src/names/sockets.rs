//! Surveys who listens on the sockets of kubelet, of CSI drivers, and of their registrars.

use crate::{
    host::{KubeletClue, Node},
    kernel::{Listener, Listeners},
    model::{Moment, Text, cgroup, kubelet::is_csi_socket},
    util::{self, Fresh, lock, on_worker},
};
use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

pub struct Sockets {
    listeners: Listeners,
    node: Arc<Node>,
    latest: Mutex<(Arc<Survey>, Fresh<()>)>,
}

#[derive(Default)]
pub struct Survey {
    /// This is `None` if no survey has worked yet.
    pub began: Option<Moment>,
    listeners: Vec<Listener>,
}

fn names(listener: &Listener) -> [&str; 3] {
    listener.names.each_ref().map(Text::as_str)
}

fn is_kubelets([file, directory, _]: [&str; 3]) -> bool {
    file == "kubelet.sock" && matches!(directory, "pod-resources" | "device-plugins")
}

/// Returns the driver's name, if a registrar has named the socket after it.
fn registered_name([file, directory, _]: [&str; 3]) -> Option<&str> {
    let name = file.strip_suffix("-reg.sock").or_else(|| Some(file.split_once('@')?.0));
    name.filter(|_| directory == "plugins_registry")
}

fn is_wanted(names: &[Text; 3]) -> bool {
    let names = names.each_ref().map(Text::as_str);
    is_kubelets(names) || names.iter().any(|name| name.contains("csi") || name.contains("plugins"))
}

impl Sockets {
    pub fn new(listeners: Listeners, node: Arc<Node>) -> Self {
        Self { listeners, node, latest: Mutex::default() }
    }

    pub fn latest(&self) -> Arc<Survey> {
        Arc::clone(&lock(&self.latest).0)
    }

    /// A survey visits every open file of the node, so a slow one is repeated less often than asked.
    pub fn within(&self, max_age: Duration) -> Arc<Survey> {
        let (survey, budget) = &mut *lock(&self.latest);
        let now = util::now();
        if survey.began.is_none_or(|began| now - began >= max_age) {
            budget.get(|| {
                let listeners = self.listeners.clone();
                match on_worker("listeners", b"", move || listeners.list(is_wanted).map_err(io::Error::other))
                {
                    Ok(listeners) => *survey = Arc::new(Survey { began: Some(now), listeners }),
                    Err(why) => log::debug!("the listening sockets could not be listed: {why}"),
                }
            });
            if let Some(kubelet) = survey.own_kubelet() {
                self.node.set_kubelet(kubelet, KubeletClue::Listens);
            }
        }
        Arc::clone(survey)
    }

    /// Counts the connections that wait to be accepted. Returns `None` if the socket has closed since the survey.
    pub fn backlog(&self, listener: &Listener) -> Option<u32> {
        self.listeners.backlog(listener)
    }
}

impl Survey {
    /// A cluster inside a pod has a kubelet too.
    pub fn kubelets(&self) -> impl Iterator<Item = &Listener> {
        self.listeners.iter().filter(|listener| is_kubelets(names(listener)))
    }

    pub fn own_kubelet(&self) -> Option<u32> {
        let on_node = self.kubelets().filter(|listener| cgroup::pod_uid(&listener.cgroup).is_none());
        on_node.map(|listener| listener.pid).min()
    }

    pub fn drivers(&self) -> impl Iterator<Item = &Listener> {
        self.listeners.iter().filter(|listener| is_csi_socket(names(listener)))
    }

    pub fn registrations(&self) -> impl Iterator<Item = (&str, &Listener)> {
        self.listeners.iter().filter_map(|listener| Some((registered_name(names(listener))?, listener)))
    }

    /// Lists the listeners that kubelet may reach by this path. A link can change the names further up.
    pub fn at<'a>(&'a self, socket: &'a Text) -> impl Iterator<Item = &'a Listener> {
        let agreeing = |listener: &Listener| {
            socket.as_str().rsplit('/').zip(names(listener)).take_while(|(one, other)| one == other).count()
        };
        let best = self.listeners.iter().map(agreeing).max().unwrap_or_default().max(2);
        self.listeners.iter().filter(move |listener| agreeing(listener) == best)
    }
}
