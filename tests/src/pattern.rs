//! Matches JSON against a pattern that gives only the parts that matter.

use std::fmt::Display;

use anyhow::{Result, ensure};
use serde_json::Value;

/// An object matches if it has the pattern's fields. An array matches if each of the pattern's elements
/// matches one of its own, except that `[]` matches only `[]`. Anything else must be equal.
pub fn matches(value: &Value, pattern: &Value) -> bool {
    match (value, pattern) {
        (Value::Object(fields), Value::Object(wanted)) => {
            wanted.iter().all(|(key, wanted)| fields.get(key).is_some_and(|field| matches(field, wanted)))
        }
        (Value::Array(elements), Value::Array(wanted)) if !wanted.is_empty() => {
            wanted.iter().all(|wanted| elements.iter().any(|element| matches(element, wanted)))
        }
        _ => value == pattern,
    }
}

/// Fails unless the value matches. The error shows both the value and the pattern.
pub fn require(value: &Value, pattern: Value) -> Result<()> {
    ensure!(matches(value, &pattern), "wanted {pattern}\nbut got {value:#}");
    Ok(())
}

/// Fails unless the text, or the JSON's text, contains `wanted`.
pub fn require_mention(text: impl Display, wanted: impl Display) -> Result<()> {
    ensure!(text.to_string().contains(&wanted.to_string()), "no mention of {wanted} in:\n{text}");
    Ok(())
}

pub fn forbid_mention(text: impl Display, unwanted: impl Display) -> Result<()> {
    ensure!(!text.to_string().contains(&unwanted.to_string()), "{unwanted} is mentioned in:\n{text}");
    Ok(())
}

/// Returns the text of an incident's evidence of one kind.
pub fn evidence(incident: &Value, kind: &str) -> String {
    let of_kind = elements(&incident["evidence"]).iter().filter(|evidence| evidence["kind"] == kind);
    of_kind.filter_map(|evidence| evidence["text"].as_str()).collect::<Vec<_>>().join("\n")
}

/// Returns the commands of an incident's remedies, in order.
pub fn commands(incident: &Value) -> Vec<&str> {
    elements(&incident["remedy"]).iter().filter_map(|step| step["command"].as_str()).collect()
}

/// Returns `base` with the fields of `more` added.
pub fn with(mut base: Value, more: Value) -> Value {
    if let (Some(fields), Value::Object(more)) = (base.as_object_mut(), more) {
        fields.extend(more);
    }
    base
}

/// Returns the elements of an array, or nothing for any other value.
pub fn elements(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
