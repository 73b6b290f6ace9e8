//! Asks `kubectl mountwatch why`, and follows the Lease that it answers from.

use std::fs;

use anyhow::{Context, Result, ensure};
use mountwatch_tests::kubernetes::paths::agents_lease;
use mountwatch_tests::pattern::{elements, matches, require};
use mountwatch_tests::{Node, Pod, settings, wait};
use serde_json::{Value, json};

use crate::cluster::Cluster;

pub fn subject(pod: &Pod) -> String {
    format!("pod/{}/{}", pod.namespace, pod.name)
}

impl Cluster {
    /// What the plugin prints. It must exit with `code`.
    pub fn why_text(&self, arguments: &[&str], code: i32) -> Result<String> {
        let finished = self.tools.finish("kubectl", &[&["mountwatch", "why"], arguments].concat())?;
        ensure!(finished.code == code, "why {arguments:?} did not exit with {code}: {finished:#?}");
        Ok(finished.stdout)
    }

    pub fn why(&self, arguments: &[&str], code: i32) -> Result<Value> {
        let answer = self.why_text(&[arguments, &["--output", "json"]].concat(), code)?;
        serde_json::from_str(&answer).context(answer)
    }

    /// Waits for an incident with these fields, requires the plugin to give it for the subject, and notes it as staged.
    pub fn diagnose(&self, subject: &str, diagnosis: Value) -> Result<Value> {
        let find = |answer: &Value| {
            elements(&answer["incidents"]).iter().find(|each| matches(each, &diagnosis)).cloned()
        };
        // Each question to the plugin starts several kubectls, which is too much for polling.
        let published = wait::slowly(&format!("there is an incident like {diagnosis}"), || {
            Ok(find(&self.node_status()?))
        });
        let published = published.with_context(|| {
            let answer = self.tools.finish("kubectl", &["mountwatch", "why", subject, "--output", "json"]);
            answer
                .map(|answer| format!("the plugin says:\n{}{}", answer.stdout, answer.stderr))
                .unwrap_or_default()
        })?;
        self.note_as_staged(&published);

        let finished = self.tools.finish("kubectl", &["mountwatch", "why", subject, "--output", "json"])?;
        let answer: Value =
            serde_json::from_str(&finished.stdout).with_context(|| format!("{finished:#?}"))?;
        let is_stuck = published["severity"] != "info" || !elements(&answer["waiting_pods"]).is_empty();
        ensure!(finished.code == i32::from(is_stuck), "the exit code is wrong: {finished:#?}");
        let incident = find(&answer).with_context(|| format!("the plugin omits {published}: {answer:#}"))?;
        let is_complete = ["evidence", "remedy"].iter().all(|part| !elements(&incident[part]).is_empty());
        ensure!(is_complete, "a cause needs evidence and a remedy: {incident:#}");
        Ok(incident)
    }

    /// Waits until the agent has closed the incident because its fault is over.
    pub fn expect_recovery(&self, incident: &Value) -> Result<()> {
        self.expect_closing(incident, "recovered")
    }

    pub fn expect_closing(&self, incident: &Value, reason: &str) -> Result<()> {
        wait::slowly(&format!("{} closes", incident["cause"]), || {
            let is_open = matches(&self.node_status()?, &json!({"incidents": [{"id": incident["id"]}]}));
            Ok((!is_open).then_some(()))
        })?;
        let closed = wait::slowly("the agent's log says so", || {
            let wanted = json!({"id": incident["id"], "state": "closed"});
            Ok(self.incident_records()?.into_iter().find(|record| matches(record, &wanted)))
        })?;
        // On a slow node the mount that ends a wait can itself be overdue, and takes the incident over.
        match closed["merged_into"].as_str() {
            Some(id) => self.expect_closing(&json!({"id": id, "cause": closed["cause"]}), reason),
            None => require(&closed, json!({"closed_reason": reason})),
        }
    }

    /// Fetches the bundle of the subject's node, and gives what `why` on this machine makes of it.
    pub fn diagnose_bundle(&self, subject: &str) -> Result<Value> {
        let file = settings::cluster()?.join("bundle.tar.gz");
        fs::remove_file(&file).ok();
        self.tools.kubectl(&["mountwatch", "bundle", subject, "--file", &file.to_string_lossy()])?;
        let why = Node::command(settings::agent()?)
            .args(["why", "--output", "json", "--from"])
            .arg(file)
            .output()?;
        serde_json::from_slice(&why.stdout).with_context(|| String::from_utf8_lossy(&why.stderr).into_owned())
    }

    /// What the agent has published on its Lease.
    fn node_status(&self) -> Result<Value> {
        let lease = self.api.find(&agents_lease())?.unwrap_or_default();
        Ok(serde_json::from_str(
            lease["metadata"]["annotations"]["mountwatch/bulletin"].as_str().unwrap_or("{}"),
        )?)
    }
}
