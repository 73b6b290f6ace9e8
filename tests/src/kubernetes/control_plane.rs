//! Runs etcd, the API server, the controllers and the scheduler among a node's processes, so that they end
//! with it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use serde_json::{Value, json};

use super::api::PROXY_FILE;
use super::{Api, RELEASE, Tools};
use crate::{Node, Process, names, settings, wait};

/// This is also the address of the `kubernetes` service, so that pods reach the API without kube-proxy.
const API_ADDRESS: &str = "198.51.100.1";
const SERVICE_RANGE: &str = "198.51.100.0/24";

/// The node lifecycle controller is left out: it would evict the pods of a node that has no kubelet.
const CONTROLLERS: &str = "daemonset,deployment,replicaset,statefulset,garbagecollector,namespace,\
    serviceaccount,root-ca-cert-publisher,persistentvolume-binder,attachdetach,pvc-protection,pv-protection";

/// Moves this thread, and all that it starts from now on, into a network with no outside access.
pub fn isolate_network() -> Result<()> {
    // SAFETY: only unsharing the descriptor table is unsafe, and this call unshares only a namespace.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.context("staging needs root")?;
    let script = format!("ip link set lo up; ip address add {API_ADDRESS}/32 dev lo");
    ensure!(Node::command("sh").args(["-ec", &script]).status()?.success(), "`{script}` failed");
    Ok(())
}

pub struct ControlPlane {
    pub api: Api,
    pub tools: Tools,
    pub server: Process,
    /// This directory holds the credentials and the logs.
    directory: PathBuf,
}

impl ControlPlane {
    /// Starts etcd and the API server. Call [`isolate_network`] first.
    pub fn start(node: &Node, directory: &Path) -> Result<ControlPlane> {
        fs::create_dir_all(directory)?;
        let token = names::hex(32);
        fs::write(directory.join("tokens"), format!("{token},admin,1,system:masters\n"))?;
        fs::write(directory.join("audit-policy"), audit_policy().to_string())?;
        fs::write(directory.join("audit.log"), "")?;
        let key = directory.join("accounts.key").display().to_string();
        node.run(&["openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", &key])?;
        write_kubeconfig(&directory.join("kubeconfig"), &token, "default")?;

        spawn(node, directory, "etcd", &format!("--data-dir={}", node.directory("etcd")?.display()))?;
        let server = spawn_server(node, directory)?;
        let tools = Tools::new(directory);
        wait_until_ready(&tools)?;
        start_proxy(node, &tools, directory)?;
        Ok(ControlPlane { api: Api::open(directory)?, tools, server, directory: directory.to_owned() })
    }

    pub fn start_controllers(&self, node: &Node) -> Result<()> {
        let common = "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0";
        let own = format!("--controllers={CONTROLLERS} --root-ca-file=certificates/apiserver.crt");
        spawn(node, &self.directory, "kube-controller-manager", &format!("{common} {own}"))?;
        spawn(node, &self.directory, "kube-scheduler", common).map(drop)
    }

    /// Starts a new API server after the previous one was killed.
    pub fn restart_server(&mut self, node: &Node) -> Result<()> {
        self.server = spawn_server(node, &self.directory)?;
        wait_until_ready(&self.tools)
    }

    /// Writes a kubeconfig with the rights of the chart's service account.
    pub fn agents_kubeconfig(&self) -> Result<PathBuf> {
        let path = self.directory.join("agent.kubeconfig");
        write_kubeconfig(&path, &self.tools.agents_token()?, RELEASE)?;
        Ok(path)
    }

    /// Returns the verb and resource of each request that the agent has made.
    pub fn agents_requests(&self) -> Result<Vec<String>> {
        let log = fs::read_to_string(self.directory.join("audit.log"))?;
        let records = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let word = |value: &Value| value.as_str().unwrap_or("?").to_owned();
        Ok(records
            .map(|record| word(&record["verb"]) + " " + &word(&record["objectRef"]["resource"]))
            .collect())
    }
}

fn spawn_server(node: &Node, directory: &Path) -> Result<Process> {
    let arguments = format!(
        "--etcd-servers=http://127.0.0.1:2379 --cert-dir=certificates --secure-port=443
         --bind-address={API_ADDRESS} --advertise-address={API_ADDRESS} --endpoint-reconciler-type=none
         --service-cluster-ip-range={SERVICE_RANGE} --kubelet-preferred-address-types=InternalIP
         --token-auth-file=tokens --authorization-mode=RBAC --allow-privileged
         --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key
         --service-account-issuer=https://kubernetes.default.svc
         --disable-admission-plugins=TaintNodesByCondition --feature-gates=SizeBasedListCostEstimate=false
         --audit-policy-file=audit-policy --audit-log-path=audit.log"
    );
    spawn(node, directory, "kube-apiserver", &arguments)
}

/// Runs a tool in `directory`, and logs to a file there.
fn spawn(node: &Node, directory: &Path, tool: &str, arguments: &str) -> Result<Process> {
    let mut command = Node::command("sh");
    command.args(["-ec", &format!(r#"cd "$0"; exec "$@" >{tool}.log 2>&1"#)]).arg(directory);
    command.arg(settings::tool(tool)?).args(arguments.split_whitespace());
    node.spawn(command)
}

fn wait_until_ready(tools: &Tools) -> Result<()> {
    wait::slowly("the API server is ready", || Ok(tools.kubectl(&["get", "--raw=/readyz"]).ok().map(drop)))
}

fn start_proxy(node: &Node, tools: &Tools, directory: &Path) -> Result<()> {
    let mut command = tools.command("kubectl")?;
    command.args(["proxy", "--port=0"]);
    let proxy = node.spawn(command)?;
    let greeting = proxy.stdout.wait_for(0, Instant::now() + settings::patience());
    let (_, greeting) = greeting.with_context(|| proxy.describe())?;
    Ok(fs::write(directory.join(PROXY_FILE), greeting.rsplit(' ').next().unwrap_or_default())?)
}

/// The API server creates its own certificate, and the certificate file includes the issuer.
fn write_kubeconfig(path: &Path, token: &str, namespace: &str) -> Result<()> {
    let cluster = json!({"server": format!("https://{API_ADDRESS}"), "certificate-authority": "certificates/apiserver.crt"});
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
    });
    Ok(fs::write(path, config.to_string())?)
}

/// The policy logs one line for each of the agent's requests, and nothing else.
fn audit_policy() -> Value {
    json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["ResponseStarted", "ResponseComplete"],
        "rules": [{"level": "Metadata", "users": [format!("system:serviceaccount:{RELEASE}:{RELEASE}")]}],
    })
}
