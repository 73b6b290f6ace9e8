//! Parses `OTEL_*` variables. An error never quotes a value, because it may hold a secret.

use super::Kind;
use anyhow::{Error, Result, anyhow};
use percent_encoding::percent_decode_str;
use std::{collections::BTreeMap, env, time::Duration};

pub struct Variables(BTreeMap<String, String>);

#[derive(Clone)]
pub struct Variable {
    pub name: String,
    pub value: String,
}

impl FromIterator<(String, String)> for Variables {
    fn from_iter<T: IntoIterator<Item = (String, String)>>(pairs: T) -> Self {
        Self(pairs.into_iter().filter(|(name, _)| name.starts_with("OTEL_")).collect())
    }
}

impl Variables {
    pub fn of_process() -> Self {
        env::vars_os()
            .map(|(name, value)| (name.display().to_string(), value.display().to_string()))
            .collect()
    }

    /// An empty variable counts as unset.
    pub fn get(&self, name: &str) -> Option<Variable> {
        let value = self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())?;
        Some(Variable { name: name.to_owned(), value: value.to_owned() })
    }

    /// Returns the exporter setting that applies only to this signal.
    pub fn own(&self, kind: Kind, setting: &str) -> Option<Variable> {
        self.get(&format!("OTEL_EXPORTER_OTLP_{}_{setting}", kind.name().to_uppercase()))
    }

    /// Returns the exporter setting for this signal, or else the general one.
    pub fn setting(&self, kind: Kind, setting: &str) -> Option<Variable> {
        self.own(kind, setting).or_else(|| self.get(&format!("OTEL_EXPORTER_OTLP_{setting}")))
    }
}

/// The specification says to ignore an invalid value, with a warning.
pub fn or_ignore<T>(value: Result<T>) -> Option<T> {
    value.inspect_err(|error| log::warn!("{error}; that is ignored")).ok()
}

impl Variable {
    pub fn refusal(&self, rule: &str) -> Error {
        anyhow!("{} {rule}", self.name)
    }

    pub fn choice<T: Copy>(self, choices: &[(&str, T)]) -> Result<T> {
        let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(&self.value));
        found.map(|(_, meaning)| *meaning).ok_or_else(|| {
            let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
            self.refusal(&format!("must be {}", words.join(" or ")))
        })
    }

    pub fn flag(self) -> Result<bool> {
        self.choice(&[("true", true), ("false", false)])
    }

    pub fn milliseconds(self, least: u32) -> Result<Duration> {
        let millis = self.value.parse::<u32>().ok().filter(|millis| *millis >= least);
        millis.map(|millis| Duration::from_millis(millis.into())).ok_or_else(|| {
            self.refusal(&format!("must be a whole number of milliseconds from {least} to {}", u32::MAX))
        })
    }

    /// Parses `key=value,key=value`, and percent-decodes the values.
    pub fn pairs(&self) -> Vec<(&str, Vec<u8>)> {
        let entries = self.value.split(',').enumerate().filter(|(_, entry)| !entry.trim().is_empty());
        entries
            .map(|(index, entry)| {
                match entry.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
                    Some((key, value)) if !key.is_empty() => Ok((key, percent_decode_str(value).collect())),
                    _ => {
                        Err(self
                            .refusal(&format!("must be a list of key=value, and entry {} is not", index + 1)))
                    }
                }
            })
            .filter_map(or_ignore)
            .collect()
    }
}
