//! Parses the subject of a question into names that are safe as kubectl's arguments.

use anyhow::{Result, bail};
use mountwatch_model::Subject;
use serde::{Deserialize, Serialize};
use std::{fmt, ops::Deref, str::FromStr};

const LONGEST_NAME: usize = 253;

/// Holds the name of an API object. It cannot be mistaken for a flag, a path or part of a selector.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl FromStr for Name {
    type Err = anyhow::Error;
    fn from_str(text: &str) -> Result<Self> {
        let is_plain = |each: char| each.is_ascii_lowercase() || each.is_ascii_digit();
        if text.len() > LONGEST_NAME {
            bail!("a Kubernetes name has at most {LONGEST_NAME} characters");
        }
        if !text.starts_with(is_plain) || !text.chars().all(|each| is_plain(each) || ".-".contains(each)) {
            bail!("{text:?} is not a Kubernetes name, which has only a-z, 0-9, and within it `-` and `.`");
        }
        Ok(Self(text.to_owned()))
    }
}

impl TryFrom<String> for Name {
    type Error = anyhow::Error;
    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl Deref for Name {
    type Target = str;
    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self)
    }
}

#[derive(Debug, PartialEq)]
pub enum Target {
    Cluster,
    Node(Name),
    Pod {
        namespace: Option<Name>,
        name: Name,
    },
    Claim {
        namespace: Option<Name>,
        name: Name,
    },
    Volume(Name),
    /// The incident's Events are searched in this namespace.
    Incident {
        namespace: Option<Name>,
        id: String,
    },
}

impl Target {
    pub fn parse(subject: Option<&str>, flag: Option<Name>) -> Result<Self> {
        let Some(subject) = subject else { return Ok(Self::Cluster) };
        match Subject::as_printed(subject) {
            Some(Subject::Incident(id)) => return Ok(Self::Incident { namespace: flag, id }),
            Some(_) => return Self::parse(Some(&format!("pod/{subject}")), flag),
            None => {}
        }
        let (kind, written, name) = match subject.split('/').collect::<Vec<_>>()[..] {
            [kind, name] => (kind, None, name),
            [kind, namespace, name] => (kind, Some(namespace.parse::<Name>()?), name),
            _ => ("", None, ""),
        };
        if let Some((written, flag)) = written.as_ref().zip(flag.as_ref()).filter(|(one, other)| one != other)
        {
            bail!("the subject names namespace {written}, and --namespace names {flag}");
        }
        Ok(match (kind, written) {
            ("pod" | "pods" | "po", written) => {
                Self::Pod { namespace: written.or(flag), name: name.parse()? }
            }
            ("pvc" | "persistentvolumeclaim" | "persistentvolumeclaims", written) => {
                Self::Claim { namespace: written.or(flag), name: name.parse()? }
            }
            ("pv" | "persistentvolume" | "persistentvolumes", None) => Self::Volume(name.parse()?),
            ("node" | "nodes" | "no", None) => Self::Node(name.parse()?),
            _ => bail!(
                "cannot tell what {subject:?} is: give pod/[NS/]NAME, pvc/[NS/]NAME, pv/NAME, node/NAME or \
                 an incident's ID"
            ),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_namespace_comes_from_the_subject_or_the_flag() {
        let shop = || "shop".parse().ok();
        let pod = Target::Pod { namespace: shop(), name: "web-0".parse().unwrap() };
        assert_eq!(Target::parse(Some("pod/shop/web-0"), None).unwrap(), pod);
        assert_eq!(Target::parse(Some("po/web-0"), shop()).unwrap(), pod);
        assert_eq!(Target::parse(Some("shop/web-0"), None).unwrap(), pod);
        assert!(Target::parse(Some("pod/bank/web-0"), shop()).is_err());
    }

    #[test]
    fn what_kubectl_could_take_for_more_than_a_name_is_refused() {
        let long = format!("pod/{}", "a".repeat(254));
        for subject in [
            "pod/--all",
            "pod/-A/x",
            "pod/a,b=c",
            "pod/a b",
            "pod/..",
            "pod/",
            "pv/a/b",
            "web",
            "deploy/web",
            &long,
        ] {
            assert!(Target::parse(Some(subject), None).is_err(), "{subject}");
        }
    }
}
