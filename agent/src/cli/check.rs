//! `check`: attaches every sense, says how that went, and exits.

use super::{options::Options, print, start::start};
use crate::{export::json, model::snapshot::SCHEMA, view};
use anyhow::Result;
use std::process::ExitCode;

pub fn run(options: &Options) -> Result<ExitCode> {
    let status = start(options, options.choices)?.investigator.status();
    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    let report = serde_json::json!({"schema": SCHEMA, "kernel": kernel, "probes": status.probes, "degraded": status.degraded});
    print(&if options.is_json { json::line(&report) } else { view::check(&kernel, &status) })?;
    Ok(ExitCode::from(u8::from(!status.degraded.is_empty())))
}
