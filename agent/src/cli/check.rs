//! `check` attaches every probe, reports the result, and exits.

use super::{options::Options, print, start::start};
use crate::{export::json, model::snapshot::SCHEMA, view};
use anyhow::Result;
use std::{process::ExitCode, time::Duration};

const CLUSTER_TIMEOUT: Duration = Duration::from_secs(5);

pub fn run(options: &Options) -> Result<ExitCode> {
    let started = start(options, options.choices, None)?;
    started.names.cluster.iter().for_each(|cluster| cluster.settle(CLUSTER_TIMEOUT));
    let status = started.investigator.status();
    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    let report = serde_json::json!({"schema": SCHEMA, "kernel": kernel, "probes": status.probes, "degraded": status.degraded});
    print(&if options.is_json { json::line(&report) } else { view::check(&kernel, &status) })?;
    Ok(ExitCode::from(u8::from(!status.degraded.is_empty())))
}
