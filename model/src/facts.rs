//! Carries a back end's own facts through a snapshot, so that a new back end needs no new field in the model.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use std::collections::BTreeMap;

/// The key is the name of the back end, which also defines the type of the value.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Facts(BTreeMap<String, Value>);

impl Facts {
    pub fn insert(&mut self, backend: &str, facts: &impl Serialize) -> serde_json::Result<()> {
        self.0.insert(backend.to_owned(), serde_json::to_value(facts)?);
        Ok(())
    }

    /// Returns `None` if the back end has left no facts of that type.
    pub fn get<T: DeserializeOwned>(&self, backend: &str) -> Option<T> {
        T::deserialize(self.0.get(backend)?).ok()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
