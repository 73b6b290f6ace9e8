//! `bundle` asks one node's agent for a support bundle, and saves it atomically.

use crate::{
    agents::{Agent, Agents},
    kubectl::{Access, Kubectl},
    scope::Scope,
    target::{Name, Target},
};
use anyhow::{Context, Result, anyhow, bail, ensure};
use flate2::read::MultiGzDecoder;
use mountwatch_model::view;
use std::{
    collections::BTreeSet,
    io::{self, Read, Write},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};
use tempfile::NamedTempFile;

const MAX_UNPACKED_MIB: u64 = 1024;

pub struct BundleRequest {
    pub target: Target,
    pub agent_namespace: Option<Name>,
    pub since: Option<Duration>,
}

pub struct Bundle {
    pub node: Name,
    pub archive: Vec<u8>,
    /// This holds the warnings of the agent and of kubectl.
    pub remarks: String,
}

pub fn fetch(kubectl: &dyn Kubectl, request: &BundleRequest, now: SystemTime) -> Result<Bundle> {
    let scope = Scope::locate(kubectl, &request.target)?;
    let only_node = scope.nodes.first().filter(|_| scope.is_confined);
    let Access::Granted(agents) = Agents::find(kubectl, request.agent_namespace.as_ref(), only_node, now)?
    else {
        bail!("you may not read the agents' Leases, which name the agents' pods");
    };
    let (node, namespace) = (choose_node(&scope, &agents)?, &agents.namespace);
    let agent =
        agents.on(&node).with_context(|| format!("node {node} has no agent in namespace {namespace}"))?;
    let pod = (agent.pod.as_ref()).with_context(|| {
        format!("the agent of node {node} does not run in a pod: run `mountwatch bundle` on the node")
    })?;

    let since = request.since.map(|since| format!("--since={}s", since.as_secs()));
    let mut arguments = vec!["exec", pod, "--namespace", namespace, "--container=mountwatch"];
    arguments.extend(["--", "mountwatch", "bundle", "--file", "-"].into_iter().chain(since.as_deref()));
    let output = kubectl.run(&arguments)?;
    ensure!(output.succeeded, "the agent of node {node} gave no bundle: {}", output.stderr_text);
    require_whole(&output.stdout).with_context(|| format!("the bundle of node {node} arrived incomplete"))?;
    Ok(Bundle { node, archive: output.stdout, remarks: output.stderr_text })
}

/// Returns the node on which the subject has an incident, or else the node that the subject is on.
fn choose_node(scope: &Scope, agents: &Agents) -> Result<Name> {
    let is_troubled = |agent: &&Agent| agent.incidents.iter().any(|incident| scope.includes(incident));
    let troubled: BTreeSet<Name> =
        agents.all.iter().filter(is_troubled).filter_map(|agent| agent.node.as_str().parse().ok()).collect();
    let nodes = if troubled.is_empty() { &scope.nodes } else { &troubled };
    match (nodes.first(), &scope.doubt) {
        (Some(only), _) if nodes.len() == 1 => Ok(only.clone()),
        (Some(_), _) => bail!("a bundle covers one node: name one of {} as node/NAME", view::list(nodes, 8)),
        (None, Some(doubt)) => bail!("{doubt}: name a node as node/NAME"),
        (None, None) => bail!("no node has a pod or an incident {}: name one as node/NAME", scope.title),
    }
}

/// Verifies the archive's checksum, because an exec stream can end early while kubectl still succeeds.
fn require_whole(archive: &[u8]) -> Result<()> {
    let limit = MAX_UNPACKED_MIB << 20;
    let unpacked = io::copy(&mut MultiGzDecoder::new(archive).take(limit + 1), &mut io::sink())?;
    ensure!(unpacked <= limit, "it unpacks to more than {MAX_UNPACKED_MIB} MiB");
    ensure!(unpacked > 0, "it is empty");
    Ok(())
}

fn taken(path: &Path) -> anyhow::Error {
    anyhow!("{} exists already: remove it, or choose another --file", path.display())
}

/// Checks `--file` first, so that a mistake shows before the long wait.
pub fn require_free(path: &Path) -> Result<()> {
    if path.symlink_metadata().is_ok() {
        return Err(taken(path));
    }
    draft_beside(path).map(drop)
}

/// Creates a temporary file that only its owner can read, and that is removed when dropped.
fn draft_beside(path: &Path) -> Result<NamedTempFile> {
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    NamedTempFile::with_prefix_in(".mountwatch-", directory)
        .map_err(|error| anyhow!("cannot write in {}: {}", directory.display(), error.kind()))
}

impl Bundle {
    pub fn usual_name(&self, now: SystemTime) -> PathBuf {
        let time = humantime::format_rfc3339_seconds(now).to_string().replace(['-', ':'], "");
        // A node's name can be nearly as long as the limit for a file name.
        format!("mountwatch-{:.200}-{time}.tar.gz", &*self.node).into()
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let failed = || format!("cannot write {}", path.display());
        let mut draft = draft_beside(path)?;
        draft.write_all(&self.archive).and_then(|()| draft.as_file().sync_all()).with_context(failed)?;
        draft.persist_noclobber(path).map(drop).map_err(|refusal| match refusal.error.kind() {
            io::ErrorKind::AlreadyExists => taken(path),
            _ => anyhow!(refusal.error).context(failed()),
        })
    }
}
