//! Removes from a text anything that could name another tenant's pod or claim.

use crate::model::{Diagnosis, Pod, Text};

const HIDDEN: &str = "<hidden>";
const PUNCTUATION: [char; 8] = ['(', ')', ',', '.', ':', ';', '"', '\''];

pub struct Screen<'a> {
    /// This is `None` if no pod may be named.
    namespace: Option<&'a Text>,
    own_uids: Vec<&'a str>,
    foreign_uids: Vec<&'a str>,
    /// Other tenants are affected, so any directory or export may be named after one of their claims.
    is_shared: bool,
}

impl<'a> Screen<'a> {
    pub fn new(diagnosis: &'a Diagnosis, namespace: Option<&'a Text>) -> Self {
        let is_own = |other: &Option<Text>| namespace.is_some() && other.as_ref() == namespace;
        let (own, foreign): (Vec<_>, Vec<_>) = (diagnosis.pods.iter())
            .chain(diagnosis.culprit.iter().flat_map(|culprit| &culprit.pod))
            .chain(diagnosis.holders.iter().flat_map(|holder| &holder.pod))
            .chain(diagnosis.victims.iter().flat_map(|victim| &victim.pod))
            .partition(|pod| is_own(&pod.namespace));
        let uids = |pods: Vec<&'a Pod>| pods.into_iter().map(|pod| pod.uid.as_str()).collect();
        let is_shared = namespace.is_none()
            || diagnosis.pods.iter().any(|pod| !is_own(&pod.namespace))
            || diagnosis.volumes.iter().any(|volume| volume.pvc.is_some() && !is_own(&volume.pvc_namespace));
        Self { namespace, own_uids: uids(own), foreign_uids: uids(foreign), is_shared }
    }

    pub fn pass(&self, text: &str) -> String {
        let pass_word = |word: &str| {
            let bare = word.trim_matches(PUNCTUATION);
            match self.harmless_start(bare) {
                Some(start) => word.replacen(bare, &format!("{start}{HIDDEN}"), 1),
                None => word.to_owned(),
            }
        };
        // A quotation is from a driver or the kernel, and any of its words can be a tenant's.
        let around = text.split_once('"').and_then(|(before, rest)| Some((before, rest.rsplit_once('"')?.1)));
        let text = around
            .filter(|_| self.is_shared)
            .map_or(text.to_owned(), |(before, after)| format!("{before}{HIDDEN}{after}"));
        text.split(' ').map(pass_word).collect::<Vec<_>>().join(" ")
    }

    /// Screens a mount's source. A bare name, such as a bucket's, can also be another tenant's.
    pub fn pass_source(&self, source: &str) -> String {
        match self.harmless_start(source) {
            Some(start) => format!("{start}{HIDDEN}"),
            None if self.is_shared => HIDDEN.to_owned(),
            None => source.to_owned(),
        }
    }

    /// Returns the prefix of `word` that may be shown, or `None` if the whole word may be shown.
    fn harmless_start<'w>(&self, word: &'w str) -> Option<&'w str> {
        if self.foreign_uids.iter().any(|uid| word.contains(uid)) {
            return Some("");
        }
        if word.contains("/pods/") {
            let mut uids = word.split("/pods/").skip(1).filter_map(|rest| rest.split('/').next());
            return uids.any(|uid| !self.own_uids.contains(&uid)).then_some("");
        }
        if let Some(host_end) = word.find(":/").or_else(|| Some(word.strip_prefix("//")?.find('/')? + 2)) {
            return self.is_shared.then(|| &word[..=host_end]);
        }
        let is_foreign = match word.split_once('/') {
            Some(("", _)) => self.is_shared && !word.starts_with("/dev/"),
            // The word may be `NAMESPACE/NAME`, even if the incident does not list that object.
            Some((namespace, _)) => {
                !namespace.contains(char::is_uppercase) && self.namespace.is_none_or(|own| own != namespace)
            }
            None => false,
        };
        is_foreign.then_some("")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_quotation_is_shown_only_if_the_incident_is_one_tenants() {
        const SUMMARY: &str = r#"It fails. The driver says: "bucket "payroll" is not found". It is retried."#;
        const SCREENED: &str = "It fails. The driver says: <hidden>. It is retried.";
        let shown = |reader: Option<&str>, namespaces: &[&str], claims: &[&str]| {
            let pods = namespaces.iter().map(|name| json!({"uid": format!("uid-{name}"), "namespace": name}));
            let volume = |name: &&str| crate::model::Volume {
                pvc: Some("data".into()),
                pvc_namespace: Some((*name).into()),
                ..Default::default()
            };
            let diagnosis = json!({
                "severity": "warning", "progressing": false, "cause": "driver-failing", "summary": SUMMARY,
                "pods": Vec::from_iter(pods), "volumes": Vec::from_iter(claims.iter().map(volume)),
                "holders": [], "victim_count": 0, "victims": [], "blocked": [], "chain": [], "evidence": [],
                "remedy": [],
            });
            Screen::new(&serde_json::from_value(diagnosis).unwrap(), reader.map(Text::from).as_ref())
                .pass(SUMMARY)
        };
        assert_eq!(shown(Some("shop"), &["shop"], &["shop"]), SUMMARY);
        assert_eq!(shown(Some("shop"), &["shop", "bank"], &[]), SCREENED);
        assert_eq!(shown(Some("shop"), &["shop"], &["bank"]), SCREENED);
        assert_eq!(shown(None, &["shop"], &[]), SCREENED);
    }
}
