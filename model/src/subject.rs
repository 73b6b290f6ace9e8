//! Defines the subjects that a user can ask `why` about.

use super::{Diagnosis, Finding, Pod, Text, Volume, kubelet::is_pod_uid};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, fmt};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Subject {
    Path(Text),
    Pid(u32),
    Pod {
        namespace: Option<String>,
        name: String,
    },
    PodUid(String),
    Claim {
        namespace: Option<String>,
        name: String,
    },
    Volume(String),
    /// The ID of an incident. The command resolves the ID itself, because an older agent would not understand
    /// it.
    Incident(String),
}

/// A user may name these kinds of object by mistake. Without this list, they would be parsed as a namespace.
const KINDS: &str = "cj cm configmap configmaps cronjob cronjobs daemonset daemonsets deploy deployment \
    deployments ds job jobs namespace namespaces no node nodes ns persistentvolume persistentvolumeclaim \
    persistentvolumeclaims persistentvolumes po pod pods pv pvc pvcs pvs replicaset replicasets rs sc secret \
    secrets service services statefulset statefulsets storageclass sts svc volume volumeattachment";

impl Subject {
    /// Parses an incident's ID, or a pod as `NAMESPACE/NAME`. Mountwatch prints them in these forms.
    pub fn as_printed(text: &str) -> Option<Self> {
        if text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Some(Self::Incident(text.to_ascii_lowercase()));
        }
        let is_name = |name: &str, marks: &str| {
            let is_plain = |each: char| each.is_ascii_lowercase() || each.is_ascii_digit();
            name.starts_with(is_plain) && name.chars().all(|each| is_plain(each) || marks.contains(each))
        };
        let (namespace, name) = text.split_once('/')?;
        (is_name(namespace, "-") && is_name(name, "-.") && !KINDS.split(' ').any(|kind| kind == namespace))
            .then(|| Self::Pod { namespace: Some(namespace.to_owned()), name: name.to_owned() })
    }

    pub fn incident_id(&self) -> Option<&str> {
        if let Self::Incident(id) = self { Some(id) } else { None }
    }

    /// A relative path is joined to `directory` without asking the filesystem, which may hang.
    pub fn parse(raw: &[u8], directory: &[u8]) -> Result<Self, String> {
        if raw.starts_with(b"/") || raw.starts_with(b".") {
            return Ok(Self::Path(Text::path([if raw.starts_with(b"/") { b"" } else { directory }, raw])));
        }
        let text = String::from_utf8_lossy(raw);
        if let Some(subject) = Self::as_printed(&text) {
            return Ok(subject);
        }
        let (namespace, name) = match text.split('/').collect::<Vec<_>>()[..] {
            [_, name] => (None, name.to_owned()),
            [_, namespace, name] => (Some(namespace.to_owned()), name.to_owned()),
            _ => (None, String::new()),
        };
        match text.split('/').next() {
            Some("pod" | "pods" | "po") if !name.is_empty() => Ok(Self::Pod { namespace, name }),
            Some("pvc") if !name.is_empty() => Ok(Self::Claim { namespace, name }),
            Some("pv") if !name.is_empty() && namespace.is_none() => Ok(Self::Volume(name)),
            _ => match text.parse() {
                Ok(pid) => Ok(Self::Pid(pid)),
                Err(_) if raw.len() >= 32 && is_pod_uid(raw) => Ok(Self::PodUid(text.into_owned())),
                Err(_) => Err(format!(
                    "cannot tell what `{}` is: give a path that starts with / or ./, a PID, an incident's ID, \
                     a pod UID, pod/[NS/]NAME, pvc/[NS/]NAME or pv/NAME",
                    Text::from(raw)
                )),
            },
        }
    }

    pub fn is_pod(&self, pod: &Pod) -> bool {
        match self {
            Self::PodUid(uid) => pod.uid == *uid,
            Self::Pod { namespace, name } => {
                is(&pod.name, name) && namespace.as_ref().is_none_or(|ns| is(&pod.namespace, ns))
            }
            _ => false,
        }
    }

    pub fn is_volume(&self, volume: &Volume) -> bool {
        match self {
            Self::Claim { namespace, name } => {
                is(&volume.pvc, name) && namespace.as_ref().is_none_or(|ns| is(&volume.pvc_namespace, ns))
            }
            Self::Volume(name) => is(&volume.pv, name) || is(&volume.name, name),
            _ => false,
        }
    }

    /// Matches a pod, a claim or a volume. Paths and PIDs need a finding, because a diagnosis lists only
    /// some.
    pub fn is_involved(&self, diagnosis: &Diagnosis) -> bool {
        let culprit = diagnosis.culprit.iter().flat_map(|culprit| &culprit.pod);
        diagnosis.pods.iter().chain(culprit).any(|pod| self.is_pod(pod))
            || diagnosis.volumes.iter().any(|volume| self.is_volume(volume))
    }

    pub fn is_involved_in(&self, finding: &Finding) -> bool {
        self.is_among(&finding.paths, &finding.ids) || self.is_involved(&finding.diagnosis)
    }

    /// Matches a path or a PID.
    pub fn is_among(&self, paths: &[Text], ids: &BTreeSet<u32>) -> bool {
        match self {
            // Every path is within `/`, so a fault there would match every question.
            Self::Path(wanted) => {
                paths.iter().any(|path| path.is_within(wanted) || (path != "/" && wanted.is_within(path)))
            }
            Self::Pid(pid) => ids.contains(pid),
            _ => false,
        }
    }
}

fn is(known: &Option<Text>, wanted: &str) -> bool {
    known.as_ref().is_some_and(|known| known == wanted)
}

impl fmt::Display for Subject {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let scoped = |kind, namespace: &Option<String>, name| match namespace {
            Some(namespace) => format!("{kind} {namespace}/{name}"),
            None => format!("{kind} {name}"),
        };
        let text = match self {
            Self::Path(path) => return path.fmt(out),
            Self::Pid(pid) => format!("pid {pid}"),
            Self::Pod { namespace, name } => scoped("pod", namespace, name),
            Self::PodUid(uid) => format!("pod {uid}"),
            Self::Claim { namespace, name } => scoped("claim", namespace, name),
            Self::Volume(name) => format!("volume {name}"),
            Self::Incident(id) => format!("incident {id}"),
        };
        Text::from(text).fmt(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_is_understood() {
        let uid = "0f6d3c1e-8a52-4b7e-9c11-5d2f7a9b3e40";
        let shown = ["/a/b/", "../c", "42", "pod/web-0", "pod/shop/web-0", "pvc/shop/data", "pv/pvc-1", uid]
            .map(|raw| Subject::parse(raw.as_bytes(), b"/home/x").unwrap().to_string());
        let uid = format!("pod {uid}");
        assert_eq!(
            shown,
            [
                "/a/b",
                "/home/c",
                "pid 42",
                "pod web-0",
                "pod shop/web-0",
                "claim shop/data",
                "volume pvc-1",
                &uid
            ]
        );
    }

    #[test]
    fn what_mountwatch_prints_is_understood() {
        let shown = ["shop/web-0", "pod/deploy/web", "00C0FFEE00c0ffee", "0000000000000042"]
            .map(|raw| Subject::parse(raw.as_bytes(), b"/").unwrap().to_string());
        assert_eq!(
            shown,
            ["pod shop/web-0", "pod deploy/web", "incident 00c0ffee00c0ffee", "incident 0000000000000042"]
        );
    }

    #[test]
    fn anything_else_is_refused() {
        for raw in
            ["web-0", "pod/", "pv/a/b", "deploy/web", "deployment.apps/web", "node/a", "shop/", "c0ffee", ""]
        {
            assert!(Subject::parse(raw.as_bytes(), b"/").is_err(), "{raw}");
        }
    }
}
