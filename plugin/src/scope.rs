//! Finds out where a target is, and by which names an incident would know it.

use crate::{
    kubectl::{Access, Kubectl},
    objects::{Claim, Event, Pod, Volume},
    target::{Name, Target},
};
use anyhow::Result;
use mountwatch_model::{Incident, Subject, node_status};
use std::collections::BTreeSet;

const MAX_EVENTS: usize = 2000;

#[derive(Default)]
pub struct Scope {
    /// The title completes a sentence, as in "nothing is stuck for pod shop/web-0".
    pub title: String,
    /// An incident counts if it involves any of these, or if there are none.
    pub subjects: Vec<Subject>,
    /// This is the subject to pass to an agent's own `why`.
    pub argument: Option<String>,
    /// The target is known to be on these nodes.
    pub nodes: BTreeSet<Name>,
    /// No other node can have an incident for the target.
    pub is_confined: bool,
    pub namespace: Option<Name>,
    pub pods: Vec<Pod>,
    /// This says why finding no incident would prove little.
    pub doubt: Option<String>,
    /// This says why the pods of a claim are not known.
    pub unlisted_users: Option<anyhow::Error>,
}

impl Scope {
    pub fn locate(kubectl: &dyn Kubectl, target: &Target) -> Result<Self> {
        let or_default =
            |namespace: &Option<Name>| namespace.clone().map_or_else(|| own_namespace(kubectl), Ok);
        match target {
            Target::Cluster => Ok(Self { title: "in the cluster".into(), ..Self::default() }),
            Target::Node(name) => Ok(Self {
                title: format!("on node {name}"),
                nodes: [name.clone()].into(),
                is_confined: true,
                ..Self::default()
            }),
            Target::Pod { namespace, name } => Self::of_pod(kubectl, or_default(namespace)?, name),
            Target::Claim { namespace, name } => Self::of_claim(kubectl, or_default(namespace)?, name),
            Target::Volume(name) => Self::of_volume(kubectl, name),
            Target::Incident { namespace, id } => Self::of_incident(kubectl, namespace.as_ref(), id),
        }
    }

    pub fn incident_id(&self) -> Option<&str> {
        self.subjects.first()?.incident_id()
    }

    pub fn includes(&self, incident: &Incident) -> bool {
        if let Some(id) = self.incident_id() {
            return incident.id == id;
        }
        let diagnosis = &incident.diagnosis;
        // If an agent knows a volume only by its directory, it may be another pod's inline volume with the same name.
        let is_namesake = |subject: &Subject| {
            let is_foreign = |pod: &mountwatch_model::Pod| {
                pod.namespace.as_ref().zip(self.namespace.as_ref()).is_some_and(|(its, own)| *its != **own)
            };
            matches!(subject, Subject::Volume(_))
                && diagnosis.volumes.iter().all(|volume| volume.pv.is_none() || !subject.is_volume(volume))
                && !diagnosis.pods.is_empty()
                && diagnosis.pods.iter().all(is_foreign)
        };
        self.subjects.is_empty()
            || self.subjects.iter().any(|subject| subject.is_involved(diagnosis) && !is_namesake(subject))
    }

    fn of(subject: Subject, argument: String) -> Self {
        Self {
            title: format!("for {subject}"),
            subjects: vec![subject],
            argument: Some(argument),
            ..Self::default()
        }
    }

    /// A pod that is gone from the API can still have mounts, on any node.
    fn of_pod(kubectl: &dyn Kubectl, namespace: Name, name: &Name) -> Result<Self> {
        let subject = Subject::Pod { namespace: Some(namespace.to_string()), name: name.to_string() };
        let mut scope = Self::of(subject, format!("pod/{namespace}/{name}"));
        if let Some(pod) = scope.found::<Pod>(kubectl.get(&["pods", name, "--namespace", &namespace])?) {
            scope.subjects.extend(pod.uids().cloned().map(Subject::PodUid));
            scope.nodes.extend(pod.spec.node_name.clone());
            scope.is_confined = true;
            scope.doubt = scope.nodes.is_empty().then(|| format!("{} is on no node yet", scope.subjects[0]));
            scope.pods.push(pod);
        }
        scope.namespace = Some(namespace);
        Ok(scope)
    }

    fn of_claim(kubectl: &dyn Kubectl, namespace: Name, name: &Name) -> Result<Self> {
        let subject = Subject::Claim { namespace: Some(namespace.to_string()), name: name.to_string() };
        let mut scope = Self::of(subject, format!("pvc/{namespace}/{name}"));
        let claim = scope.found::<Claim>(kubectl.get(&[
            "persistentvolumeclaims",
            name,
            "--namespace",
            &namespace,
        ])?);
        match claim.map(|claim| claim.spec.volume_name) {
            // An agent knows the volume's name even while the API server does not answer it.
            Some(Some(volume)) => {
                scope.argument = Some(format!("pv/{volume}"));
                scope.subjects.push(Subject::Volume(volume));
            }
            Some(None) => scope.doubt = Some(format!("{} is bound to no volume yet", scope.subjects[0])),
            None => {}
        }
        Ok(scope.with_users(kubectl, namespace, name))
    }

    fn of_volume(kubectl: &dyn Kubectl, name: &Name) -> Result<Self> {
        let mut scope = Self::of(Subject::Volume(name.to_string()), format!("pv/{name}"));
        let volume = scope.found::<Volume>(kubectl.get(&["persistentvolumes", name])?);
        let claim = volume.and_then(|volume| volume.spec.claim_ref);
        match claim.and_then(|claim| Some((claim.namespace.parse().ok()?, claim.name))) {
            Some((namespace, claim)) => Ok(scope.with_users(kubectl, namespace, &claim)),
            None => Ok(scope),
        }
    }

    /// A closed incident is on no Lease, but for a while its Events show which node's journal has it.
    fn of_incident(kubectl: &dyn Kubectl, namespace: Option<&Name>, id: &str) -> Result<Self> {
        let path =
            namespace.map_or("/api/v1/events".to_owned(), |name| format!("/api/v1/namespaces/{name}/events"));
        let page = kubectl.page::<Event>(
            &path,
            &format!("reportingComponent={}", node_status::REPORTER),
            MAX_EVENTS,
        );
        // An open incident can be found without Events, so an error is ignored.
        let events = if let Ok(Access::Granted(page)) = page { page.items } else { Vec::new() };
        let own = || events.iter().filter(|event| event.incident().is_some_and(|its| its == id));
        let of_pod = own().find_map(|event| event.involved_object.namespace.parse().ok());
        Ok(Self {
            title: format!("under the ID {id}"),
            subjects: vec![Subject::Incident(id.to_owned())],
            nodes: own().find_map(|event| event.reporting_instance.parse().ok()).into_iter().collect(),
            namespace: Some(namespace.cloned().or(of_pod).map_or_else(|| own_namespace(kubectl), Ok)?),
            ..Self::default()
        })
    }

    fn with_users(mut self, kubectl: &dyn Kubectl, namespace: Name, claim: &str) -> Self {
        let listed = kubectl.list::<Pod>(&["pods", "--namespace", &namespace]);
        match listed.and_then(|read| read.granted(&format!("list the pods in {namespace}"))) {
            Ok(pods) => self.pods.extend(pods.into_iter().filter(|pod| pod.uses(claim))),
            Err(error) => self.unlisted_users = Some(error),
        }
        self.nodes.extend(self.pods.iter().filter_map(|pod| pod.spec.node_name.clone()));
        Self { namespace: Some(namespace), ..self }
    }

    fn found<T>(&mut self, read: Access<Option<T>>) -> Option<T> {
        let problem = match read {
            Access::Granted(Some(object)) => return Some(object),
            Access::Granted(None) => "the cluster has no",
            Access::Forbidden => "you may not read",
        };
        self.doubt = self.subjects.first().map(|subject| format!("{problem} {subject}"));
        None
    }
}

fn own_namespace(kubectl: &dyn Kubectl) -> Result<Name> {
    let view = ["config", "view", "--minify", "--output=jsonpath={.contexts[0].context.namespace}"];
    let output = kubectl.run(&view)?;
    let configured = String::from_utf8_lossy(&output.stdout).into_owned();
    // kubectl works without a context only inside a pod.
    let of_pod = || std::fs::read_to_string("/var/run/secrets/kubernetes.io/serviceaccount/namespace").ok();
    let namespace = if output.succeeded { configured } else { of_pod().unwrap_or_default() };
    Some(namespace.trim()).filter(|name| !name.is_empty()).unwrap_or("default").parse()
}
