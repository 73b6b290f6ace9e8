//! Runs the built agent on a node, and checks what it prints.

use std::ffi::{OsStr, OsString};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::pattern::{matches, with};
use crate::{Finished, Node, Process, Signal, settings};

/// Configures how the agent starts. The defaults are JSON output, [`settings::timeout`] and a new state
/// directory.
pub struct Launch<'a> {
    node: &'a Node,
    wrapper: Vec<OsString>,
    arguments: Vec<OsString>,
    environment: Vec<(String, String)>,
    output: &'static str,
    timeout: Duration,
    state_dir: Option<PathBuf>,
}

impl<'a> Launch<'a> {
    /// `arguments` start with the command, such as `run`.
    pub fn new(node: &'a Node, arguments: &[&str]) -> Launch<'a> {
        Launch {
            node,
            wrapper: Vec::new(),
            arguments: arguments.iter().map(OsString::from).collect(),
            environment: Vec::new(),
            output: "json",
            timeout: settings::timeout(),
            state_dir: None,
        }
    }

    pub fn argument(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.arguments.push(argument.as_ref().to_owned());
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Starts the agent through a program that execs it, such as `unshare`.
    pub fn through(self, wrapper: &[&str]) -> Self {
        Launch { wrapper: wrapper.iter().map(OsString::from).collect(), ..self }
    }

    pub fn text(self) -> Self {
        Launch { output: "text", ..self }
    }

    pub fn timeout(self, timeout: Duration) -> Self {
        Launch { timeout, ..self }
    }

    pub fn state_dir(self, directory: &Path) -> Self {
        Launch { state_dir: Some(directory.to_owned()), ..self }
    }

    /// Makes `why` save its snapshot in a place that outlives the run, with the kernel in the file's name.
    pub fn saving_snapshot(self, name: &str) -> Result<Self> {
        let directory = settings::output_directory().map_or_else(|| self.node.directory("snapshots"), Ok)?;
        let kernel = settings::guest().unwrap_or_else(|_| "host".to_owned());
        Ok(self.argument("--save-snapshot").argument(directory.join(format!("{name}-{kernel}.json"))))
    }

    /// Starts the agent, and with JSON output waits for `ready`.
    pub fn start(self) -> Result<Agent> {
        let json = self.output == "json";
        let agent = self.spawn()?;
        if json {
            agent.expect(json!({"event": "ready"}))?;
        }
        Ok(agent)
    }

    /// Runs a command that ends by itself.
    pub fn finish(self) -> Result<Finished> {
        self.spawn()?.wait()
    }

    /// Runs a command that prints one JSON document and must exit with `code`.
    pub fn answer(self, code: i32) -> Result<Value> {
        let Finished { code: actual, stdout, stderr } = self.finish()?;
        ensure!(actual == code, "exit code {actual}, not {code}\n{stdout}\n{stderr}");
        serde_json::from_str(&stdout).with_context(|| format!("not JSON: {stdout}\n{stderr}"))
    }

    /// Runs a command that must fail with exit code 2 and a one-line reason, and returns the reason.
    pub fn refusal(self) -> Result<String> {
        let finished = self.finish()?;
        let one_line = finished.stdout.is_empty() && finished.stderr.lines().count() == 1;
        ensure!(finished.code == 2 && one_line, "not a one-line refusal: {finished:#?}");
        Ok(finished.stderr)
    }

    fn spawn(self) -> Result<Agent> {
        let state_dir = self.state_dir.map_or_else(|| self.node.directory("state"), Ok)?;
        let mut words = self.wrapper.into_iter().chain([settings::agent()?.into()]).chain(self.arguments);
        let mut command = Node::command(words.next().context("the command is empty")?);
        command.args(words).envs(self.environment);
        command.args(["--output", self.output, "--timeout", &format!("{}ms", self.timeout.as_millis())]);
        command.arg("--state-dir").arg(&state_dir);
        Ok(Agent { process: self.node.spawn(command)?, state_dir, skipped: AtomicUsize::new(0) })
    }
}

/// A running agent. Expectations search all its output since [`Agent::skip_seen`], in any order.
pub struct Agent {
    pub state_dir: PathBuf,
    process: Process,
    skipped: AtomicUsize,
}

impl Agent {
    /// Starts `mountwatch run` with the defaults of [`Launch`].
    pub fn run(node: &Node) -> Result<Agent> {
        Launch::new(node, &["run"]).start()
    }

    /// Starts `mountwatch trace` with the defaults of [`Launch`].
    pub fn trace(node: &Node) -> Result<Agent> {
        Launch::new(node, &["trace"]).start()
    }

    /// Prepares a `why` that asks this agent.
    pub fn why<'a>(&self, node: &'a Node) -> Launch<'a> {
        Launch::new(node, &["why"]).state_dir(&self.state_dir)
    }

    /// Waits for the record of a call with these fields.
    pub fn expect_operation(&self, syscall: &str, fields: Value) -> Result<Value> {
        self.expect(with(json!({"event": "operation", "syscall": syscall}), fields))
    }

    /// Waits for the record of an incident with these fields.
    pub fn expect_incident(&self, fields: Value) -> Result<Value> {
        self.expect(with(json!({"event": "incident"}), fields))
    }

    /// Waits for the incident to close because its fault is over.
    pub fn expect_recovery(&self, incident: &Value) -> Result<Value> {
        self.expect_incident(json!({"id": incident["id"], "state": "closed", "closed_reason": "recovered"}))
    }

    /// Waits for the incident to close without evidence that its volume works.
    pub fn expect_abandonment(&self, incident: &Value) -> Result<Value> {
        let closing = self.expect_incident(json!({"id": incident["id"], "state": "closed"}))?;
        ensure!(closing["closed_reason"] == "abandoned", "it was not abandoned: {closing:#}");
        Ok(closing)
    }

    /// Waits for the incident to say that its fault no longer shows, and requires that it has never closed.
    pub fn expect_doubt(&self, incident: &Value) -> Result<Value> {
        let is_settled = |event: &Value| event["quiet"] == true || event["state"] == "closed";
        let record = self.expect_where(json!({"event": "incident", "id": incident["id"]}), is_settled)?;
        ensure!(record["state"] == "update", "a false all-clear: {record:#}");
        Ok(record)
    }

    /// Waits for an event that [`matches`] the pattern.
    pub fn expect(&self, pattern: Value) -> Result<Value> {
        Ok(self.expect_timed(pattern)?.1)
    }

    /// Works like [`Agent::expect`], and also returns the time at which the event was read.
    pub fn expect_timed(&self, pattern: Value) -> Result<(Instant, Value)> {
        self.expect_event(&pattern.to_string(), |event| matches(event, &pattern))
    }

    /// Waits for an event that matches the pattern and passes a further test.
    pub fn expect_where(&self, pattern: Value, test: impl Fn(&Value) -> bool) -> Result<Value> {
        let wanted = format!("{pattern} that passes the further test");
        Ok(self.expect_event(&wanted, |event| matches(event, &pattern) && test(event))?.1)
    }

    /// Waits for a line of stdout that contains `text`.
    pub fn expect_text(&self, text: &str) -> Result<String> {
        let found = self.lines_for(settings::patience()).find(|(_, line)| line.contains(text));
        Ok(found.with_context(|| format!("no line with {text:?}\n{}", self.transcript()))?.1)
    }

    /// Fails if any event so far matches the pattern.
    pub fn expect_none(&self, pattern: Value) -> Result<()> {
        let found = self.events(pattern.clone())?;
        ensure!(found.is_empty(), "{} matches {pattern}\n{}", found[0], self.transcript());
        Ok(())
    }

    /// Fails if there is an incident above `info`, so far or within [`settings::quiet_period`].
    pub fn expect_quiet(&self) -> Result<()> {
        for (_, line) in self.lines_for(settings::quiet_period()) {
            let event = self.parse(&line)?;
            if event["event"] == "incident" && event["severity"] != "info" {
                bail!("a false alarm: {event:#}\n{}", self.transcript());
            }
        }
        ensure!(!self.status("State")?.starts_with('Z'), "quiet because it died\n{}", self.transcript());
        Ok(())
    }

    /// Returns the events so far that match the pattern.
    pub fn events(&self, pattern: Value) -> Result<Vec<Value>> {
        let events = self.lines_for(Duration::ZERO).map(|(_, line)| self.parse(&line));
        events.filter(|event| event.as_ref().map_or(true, |event| matches(event, &pattern))).collect()
    }

    /// Hides what was printed so far from later expectations.
    pub fn skip_seen(&self) {
        self.skipped.store(self.stdout.count(), Ordering::Relaxed);
    }

    /// Sends SIGTERM and requires a clean exit. The output can still be examined.
    pub fn terminate(&self) -> Result<Finished> {
        self.signal(Signal::TERM)?;
        let finished = self.wait()?;
        ensure!(finished.code == 0, "exit code {} after SIGTERM\n{}", finished.code, self.transcript());
        Ok(finished)
    }

    /// Returns the last part of the agent's output, for a failure message.
    pub fn transcript(&self) -> String {
        let lines = self.stdout.so_far();
        let shown = &lines[lines.len().saturating_sub(200)..];
        let (total, stdout, stderr) = (lines.len(), shown.join("\n"), self.stderr.text());
        format!(
            "--- agent's stdout (last {} of {total} lines)\n{stdout}\n--- agent's stderr\n{stderr}",
            shown.len()
        )
    }

    fn expect_event(&self, wanted: &str, test: impl Fn(&Value) -> bool) -> Result<(Instant, Value)> {
        for (time, line) in self.lines_for(settings::patience()) {
            let event = self.parse(&line)?;
            if test(&event) {
                return Ok((time, event));
            }
        }
        bail!("no event like {wanted}\n{}", self.transcript())
    }

    fn lines_for(&self, patience: Duration) -> impl Iterator<Item = (Instant, String)> {
        let deadline = Instant::now() + patience;
        (self.skipped.load(Ordering::Relaxed)..).map_while(move |index| self.stdout.wait_for(index, deadline))
    }

    fn parse(&self, line: &str) -> Result<Value> {
        serde_json::from_str(line).with_context(|| format!("not JSON: {line:?}\n{}", self.transcript()))
    }
}

impl Deref for Agent {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
