//! Reads and writes API objects as JSON through `kubectl proxy`. That is far cheaper than running kubectl
//! each time.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ureq::http::{Request, StatusCode};

use crate::pattern::{elements, matches};
use crate::{Pod, settings, wait};

/// The file in a control plane's directory that says where its proxy listens.
pub(super) const PROXY_FILE: &str = "proxy-address";

#[derive(Clone)]
pub struct Api {
    client: ureq::Agent,
    address: String,
}

impl Api {
    pub fn open(directory: &Path) -> Result<Api> {
        let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        Ok(Api {
            client: config.timeout_global(Some(settings::patience())).build().into(),
            address: fs::read_to_string(directory.join(PROXY_FILE))?,
        })
    }

    pub fn text(&self, path: &str) -> Result<String> {
        self.send("GET", path, "application/json", "")?.with_context(|| format!("there is no {path}"))
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.text(path)?)?)
    }

    pub fn find(&self, path: &str) -> Result<Option<Value>> {
        let body = self.send("GET", path, "application/json", "")?;
        Ok(body.as_deref().map(serde_json::from_str).transpose()?)
    }

    /// Returns the objects of a collection that match the pattern.
    pub fn list(&self, path: &str, pattern: &Value) -> Result<Vec<Value>> {
        Ok(elements(&self.get(path)?["items"])
            .iter()
            .filter(|item| matches(item, pattern))
            .cloned()
            .collect())
    }

    /// Waits for an object of a collection to match the pattern.
    pub fn expect(&self, path: &str, pattern: Value) -> Result<Value> {
        wait::slowly(&format!("{path} has {pattern}"), || Ok(self.list(path, &pattern)?.pop()))
    }

    /// Creates or updates the object, and returns it as stored.
    pub fn apply(&self, object: &Value) -> Result<Value> {
        let path = format!("{}?fieldManager=tests&force=true", path_of(object));
        self.change(&path, "application/apply-patch+yaml", object)
    }

    pub fn patch(&self, path: &str, changes: Value) -> Result<Value> {
        self.change(path, "application/merge-patch+json", &changes)
    }

    pub fn delete(&self, path: &str) -> Result<()> {
        self.send("DELETE", path, "application/json", "").map(drop)
    }

    /// Deletes a pod without waiting for its kubelet.
    pub fn force_delete(&self, pod: &Pod) -> Result<()> {
        self.delete(&format!("{}?gracePeriodSeconds=0", pod.api_path()))
    }

    /// Creates a namespace that accepts pods at once, before any controller has seen it.
    pub fn add_namespace(&self, name: &str) -> Result<()> {
        self.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}))?;
        let metadata = json!({"namespace": name, "name": "default"});
        self.apply(&json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})).map(drop)
    }

    fn change(&self, path: &str, media_type: &str, body: &Value) -> Result<Value> {
        let stored = self.send("PATCH", path, media_type, &body.to_string())?;
        Ok(serde_json::from_str(&stored.with_context(|| format!("there is no {path}"))?)?)
    }

    fn send(&self, method: &str, path: &str, media_type: &str, body: &str) -> Result<Option<String>> {
        let request = Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let answer = self.client.run(request.header("content-type", media_type).body(body)?);
        let mut answer = answer.with_context(|| format!("no answer to {method} {path}"))?;
        let text = answer.body_mut().with_config().read_to_string()?;
        if answer.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        ensure!(answer.status().is_success(), "{method} {path}: {text}");
        Ok(Some(text))
    }
}

/// Returns the API path of an object.
pub fn path_of(object: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let (version, kind) = (text(&object["apiVersion"]), text(&object["kind"]).to_lowercase());
    let root = if version == "v1" { "api" } else { "apis" };
    let scope = object["metadata"]["namespace"].as_str().map(|name| format!("/namespaces/{name}"));
    let plural = if kind.ends_with('s') { "es" } else { "s" };
    format!(
        "/{root}/{version}{}/{kind}{plural}/{}",
        scope.unwrap_or_default(),
        text(&object["metadata"]["name"])
    )
}
