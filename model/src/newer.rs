//! Keeps the names and fields of a newer release, so that an older reader loses nothing.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::fmt;

const MAX_NAME_BYTES: usize = 47;

/// A name that this release does not know, such as that of a later cause. It is safe to print.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct NewerName([u8; MAX_NAME_BYTES]);

impl TryFrom<String> for NewerName {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let is_word = |word: &str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let mut bytes = [0; MAX_NAME_BYTES];
        let room = bytes.get_mut(..name.len()).filter(|_| name.split('-').all(is_word));
        room.ok_or("a name is short words joined by hyphens")?.copy_from_slice(name.as_bytes());
        Ok(Self(bytes))
    }
}

impl From<NewerName> for String {
    fn from(name: NewerName) -> Self {
        name.0.into_iter().take_while(|byte| *byte != 0).map(char::from).collect()
    }
}

impl fmt::Debug for NewerName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        String::from(*self).fmt(out)
    }
}

/// The fields of a JSON document that this release does not know, at any depth.
#[derive(Clone, Debug, Default)]
pub struct NewerFields(Vec<Field>);

#[derive(Clone, Debug)]
struct Field {
    /// The JSON pointer of the object that has the field.
    parent: String,
    key: String,
    value: Value,
}

impl NewerFields {
    /// Finds what `whole` has and `known` lacks. `known` is `whole` after this release has read and written
    /// it.
    pub fn between(whole: Value, known: &Value) -> Self {
        let mut fields = Self::default();
        fields.collect("", whole, known);
        fields
    }

    fn collect(&mut self, pointer: &str, whole: Value, known: &Value) {
        match whole {
            Value::Object(fields) => {
                for (key, value) in fields {
                    match known.get(&key) {
                        Some(known) if *known == value => {}
                        Some(known) => self.collect(&format!("{pointer}/{key}"), value, known),
                        None => self.0.push(Field { parent: pointer.to_owned(), key, value }),
                    }
                }
            }
            Value::Array(items) => {
                for (index, item) in items.into_iter().enumerate() {
                    self.collect(&format!("{pointer}/{index}"), item, &known[index]);
                }
            }
            _ => {}
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Puts each field back, if its object is still there.
    pub fn restore(&self, document: &mut Value) {
        for Field { parent, key, value } in &self.0 {
            if let Some(Value::Object(object)) = document.pointer_mut(parent) {
                object.entry(key).or_insert_with(|| value.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{Incident, view};
    use serde_json::{Value, json};

    fn from_a_later_release() -> Value {
        json!({
            "time": "2030-01-01T00:00:00Z", "node": "a", "id": "1", "state": "closed", "closed_reason": "moved-away",
            "merged_into": null, "since": "", "age_ms": 1, "age_is_lower_bound": false, "severity": "critical",
            "progressing": false, "cause": "tape-jammed", "summary": "The tape is jammed.",
            "culprit": {
                "pid": null, "comm": null, "pod": null, "container": null, "device": null, "server": "b",
                "node": null, "driver": null, "reel": 7,
            },
            "holders": [], "victim_count": 0, "victims": [], "blocked": ["robot"], "pods": [], "volumes": [],
            "chain": [], "evidence": [{"kind": "a", "text": "b"}, {"kind": "c", "text": "d", "depth": [1]}],
            "remedy": [], "related": [], "trace_ids": [], "library": {"shelf": 2},
        })
    }

    #[test]
    fn an_incident_keeps_the_names_and_fields_of_a_later_release() {
        let incident: Incident = serde_json::from_value(from_a_later_release()).unwrap();
        let written = json!(incident);
        for (key, value) in from_a_later_release().as_object().unwrap() {
            assert_eq!(&written[key], value, "{key}");
        }
        assert!(view::incident(&incident).contains("CRITICAL tape-jammed"));
        assert!(view::incident_line(&incident).ends_with(": moved-away"));
    }

    #[test]
    fn a_name_that_is_not_plain_words_is_refused() {
        for cause in ["", "a--b", "a b", "\x1b[2J", &"a".repeat(48)] {
            let mut json = from_a_later_release();
            json["cause"] = json!(cause);
            assert!(serde_json::from_value::<Incident>(json).is_err(), "{cause:?}");
        }
    }
}
