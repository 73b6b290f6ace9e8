//! Finds the API server and the credentials for it.

use anyhow::{Context, Result, anyhow, ensure};
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use std::{fs, path::Path};

const MAX_KUBECONFIG_BYTES: u64 = 16 << 20;

pub struct Connection(pub(super) Config);

impl Connection {
    /// Uses the file, or else the pod's service account. Returns `None` if there is neither.
    pub fn find(kubeconfig: Option<&Path>) -> Result<Option<Self>> {
        let config = match kubeconfig {
            Some(path) => Some(read(path).with_context(|| format!("kubeconfig {}", path.display()))?),
            None => Config::incluster().inspect_err(|error| log::debug!("not in a cluster: {error}")).ok(),
        };
        Ok(config.map(|mut config| {
            // Each job has a backoff of its own.
            config.default_retry = false;
            Self(config)
        }))
    }
}

fn read(path: &Path) -> Result<Config> {
    ensure!(fs::metadata(path)?.len() <= MAX_KUBECONFIG_BYTES, "it is larger than the limit of 16 MiB");
    let file = Kubeconfig::read_from(path).map_err(describe)?;
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    runtime.block_on(Config::from_custom_kubeconfig(file, &KubeConfigOptions::default())).map_err(describe)
}

/// Hides the parser's message, which can quote the line that holds the token.
fn describe(error: KubeconfigError) -> anyhow::Error {
    match error {
        KubeconfigError::Parse(_) => anyhow!("it is not a valid kubeconfig: `kubectl config view` says why"),
        other => anyhow!("{other}"),
    }
}
