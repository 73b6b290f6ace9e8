//! Sets up every test of a cause: a node with a running agent, and an unrelated fault already in progress.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::pattern::{self, elements, forbid_mention};
use crate::{Action, Actor, Agent, Disk, Fuse, Hang, Launch, Node, Pod, PodVolume, call, names, settings};

pub struct Scene {
    pub agent: Agent,
    pub node: Node,
    unrelated: Hang,
    /// Twins are healthy control pods, which no incident may name.
    twins: Vec<Pod>,
    /// The IDs of the incidents that were staged on purpose.
    expected: Vec<Value>,
}

impl Scene {
    pub fn start() -> Result<Scene> {
        Scene::beside(Hang::stopped)
    }

    pub fn beside(unrelated: fn(&Node) -> Result<Hang>) -> Result<Scene> {
        Scene::on(Node::start()?, unrelated)
    }

    /// Starts the agent on a node that the test has already set up.
    pub fn on(node: Node, unrelated: fn(&Node) -> Result<Hang>) -> Result<Scene> {
        Scene::launch(node, &["run"], unrelated)
    }

    /// Works like [`Scene::on`], with the agent's command and options.
    pub fn launch(node: Node, arguments: &[&str], unrelated: fn(&Node) -> Result<Hang>) -> Result<Scene> {
        let agent = Launch::new(&node, arguments).start()?;
        Ok(Scene { unrelated: unrelated(&node)?, agent, node, twins: Vec::new(), expected: Vec::new() })
    }

    /// Declares a pod healthy. Create the pod before the fault, so that the agent has as much time to blame
    /// it wrongly.
    pub fn twin(&mut self, pod: &Pod) {
        self.twins.push(pod.clone());
    }

    /// Adds a twin on whose volume nothing is mounted yet.
    pub fn new_twin(&mut self) -> Result<PodVolume> {
        let site = PodVolume::create(&self.node)?;
        self.twin(&site.pod);
        Ok(site)
    }

    /// Declares a pod healthy, and starts a process that repeats the action from `prepare`.
    pub fn busy_twin(&mut self, pod: &Pod, prepare: impl FnOnce(&Actor) -> Result<Action>) -> Result<()> {
        let worker = self.node.actor(&names::random("twin"))?;
        let work = prepare(&worker)?;
        worker.run(work.clone())?;
        self.twin(pod);
        worker.start(work.every(settings::retry_pause()))
    }

    /// Adds a twin with a FUSE volume in constant use.
    pub fn fuse_twin(&mut self) -> Result<Fuse> {
        let (site, fuse) = PodVolume::on_fuse(&self.node)?;
        self.busy_twin(&site.pod, |_| Ok(call::statfs(&site.path).then(call::stat(&fuse.file()))))?;
        Ok(fuse)
    }

    /// Adds a twin whose volume is this disk, in constant use.
    pub fn disk_twin(&mut self, disk: &Disk) -> Result<()> {
        let site = PodVolume::on_disk(&self.node, disk)?;
        self.busy_twin(&site.pod, |worker| {
            let file = worker.run(call::create(&site.path.join("data")))?;
            Ok(call::write(file, 4096).then(call::fsync(file)))
        })
    }

    /// Waits for an incident with these fields, and requires it to come with evidence.
    pub fn expect(&mut self, diagnosis: Value) -> Result<Value> {
        let incident = self.agent.expect_incident(diagnosis)?;
        if incident["cause"] != "unknown" {
            let complete = ["evidence", "remedy"].iter().all(|part| !elements(&incident[part]).is_empty());
            ensure!(complete, "a cause needs evidence and a remedy: {incident:#}");
        }
        self.expected.push(incident["id"].clone());
        Ok(incident)
    }

    /// Calls [`Scene::expect`] and [`Scene::confirm`], for a test with one fault.
    pub fn diagnose(&mut self, name: &str, diagnosis: Value) -> Result<Value> {
        let incident = self.expect(diagnosis)?;
        self.confirm(name, &incident)?;
        Ok(incident)
    }

    /// Works like [`Scene::diagnose`] for several faults at once. Each fault must have its own incident, with
    /// only its own pods. Saves one snapshot for each cause.
    pub fn diagnose_all<const N: usize>(&mut self, name: &str, diagnoses: [&Value; N]) -> Result<[Value; N]> {
        let mut incidents = [const { Value::Null }; N];
        for (incident, diagnosis) in incidents.iter_mut().zip(diagnoses) {
            *incident = self.expect(diagnosis.clone())?;
            let same_pods = elements(&incident["pods"]).len() == elements(&diagnosis["pods"]).len();
            ensure!(same_pods, "more pods than in {diagnosis}: {incident:#}");
        }
        let ids: BTreeSet<_> = incidents.iter().map(|incident| incident["id"].as_str()).collect();
        ensure!(ids.len() == N, "separate faults share an incident\n{}", self.agent.transcript());
        let mut causes = BTreeSet::new();
        for incident in incidents.iter().filter(|incident| causes.insert(incident["cause"].as_str())) {
            self.confirm(name, incident)?;
        }
        Ok(incidents)
    }

    /// Requires that `why` finds these faults and blames no twin, with no agent to ask and so no history.
    pub fn confirm_without_agent(&self, diagnoses: &[Value]) -> Result<()> {
        let answer = Launch::new(&self.node, &["why"]).answer(1)?;
        pattern::require(&answer, json!({"source": "self", "incidents": diagnoses}))?;
        let mut alarms = elements(&answer["incidents"]).iter().filter(|found| found["severity"] != "info");
        ensure!(!alarms.any(|alarm| self.blames_twin(alarm)), "a twin is blamed: {answer:#}");
        Ok(())
    }

    /// Requires that `why` agrees, that the faults are kept apart and that nothing else is blamed.
    /// Saves the snapshot under `name`, for the unit tests to replay.
    pub fn confirm(&mut self, name: &str, incident: &Value) -> Result<()> {
        let unrelated = self.expect(self.unrelated.diagnosis())?;
        ensure!(unrelated["id"] != incident["id"], "separate faults share an incident: {incident:#}");
        forbid_mention(&incident["pods"], &self.unrelated.site.pod.uid)?;
        ensure!(elements(&unrelated["pods"]).len() == 1, "the unrelated fault has more pods: {unrelated:#}");

        let cause = incident["cause"].as_str().unwrap_or_default();
        let answer = self.agent.why(&self.node).saving_snapshot(&format!("{cause}--{name}"))?.answer(1)?;
        pattern::require(&answer, json!({"incidents": [{"cause": cause, "pods": incident["pods"]}]}))?;
        let alarms =
            elements(&answer["incidents"]).iter().filter(|found| found["severity"] != "info").count();
        let staged: BTreeSet<_> = self.expected.iter().map(Value::as_str).collect();
        ensure!(alarms <= staged.len(), "more incidents than faults: {answer:#}");
        self.require_no_false_alarm()
    }

    fn blames_twin(&self, incident: &Value) -> bool {
        self.twins.iter().any(|twin| incident["pods"].to_string().contains(&twin.uid))
    }

    fn require_no_false_alarm(&self) -> Result<()> {
        let merged = self.agent.events(json!({"event": "incident", "closed_reason": "merged"}))?;
        for incident in self.agent.events(json!({"event": "incident"}))? {
            let id = &incident["id"];
            let accounted_for = self.expected.contains(id) || merged.iter().any(|other| other["id"] == *id);
            let justified = incident["severity"] == "info" || (accounted_for && !self.blames_twin(&incident));
            ensure!(justified, "a false alarm: {incident:#}\n{}", self.agent.transcript());
        }
        Ok(())
    }
}
