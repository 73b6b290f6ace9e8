//! A finished span, in monotonic time. It gets wall-clock times only when it leaves.

use crate::model::Moment;
use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Value {
    Text(String),
    Number(i64),
    Flag(bool),
    List(Vec<String>),
}

pub type Attributes = Vec<(&'static str, Value)>;

#[derive(Clone, Debug)]
pub struct Span {
    pub trace_id: u128,
    pub id: u64,
    pub parent: Option<u64>,
    pub name: String,
    pub start: Moment,
    pub end: Moment,
    pub attributes: Attributes,
    pub error: Option<String>,
}

impl Span {
    pub fn attribute(&self, name: &str) -> Option<&str> {
        self.attributes.iter().find_map(|attribute| match attribute {
            (key, Value::Text(text)) if *key == name => Some(text.as_str()),
            _ => None,
        })
    }
}

/// A whole trace, with its root last.
pub struct Trace(pub Vec<Span>);
