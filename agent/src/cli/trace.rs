//! `trace`: every mount-family call, as it ends.

use super::{duration, options::Options, pipeline::Pipeline, start::start};
use crate::{
    daemon::{Filter, OutputMode},
    kernel::{Choices, FuseChoice},
    model::{AttachMethod, Subject, Text},
};
use anyhow::{Result, anyhow, ensure};
use std::{os::unix::ffi::OsStrExt, path::PathBuf, process::ExitCode, time::Duration};

#[derive(clap::Args)]
pub struct Arguments {
    /// Only calls on this pod's volumes, or by this pod
    #[arg(long, value_name = "UID|[NS/]NAME")]
    pod: Option<String>,
    /// Only calls whose source or target is at or below this path
    #[arg(long, value_name = "PREFIX")]
    path: Option<PathBuf>,
    /// Only calls on this type of filesystem; fuse stands for all its subtypes
    #[arg(long = "type", value_name = "FSTYPE")]
    fstype: Option<String>,
    /// Only calls that take at least this long
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    min_duration: Option<Duration>,
}

pub fn run(options: &Options, arguments: Arguments) -> Result<ExitCode> {
    let pod = |text: String| match Subject::parse(text.as_bytes(), b"") {
        Ok(subject @ (Subject::PodUid(_) | Subject::Pod { .. })) => Ok(subject),
        _ => Subject::parse(format!("pod/{text}").as_bytes(), b"")
            .map_err(|_| anyhow!("--pod takes a UID, a name or NAMESPACE/NAME")),
    };
    let filter = Filter {
        pod: arguments.pod.map(pod).transpose()?,
        path: arguments
            .path
            .map(std::path::absolute)
            .transpose()?
            .map(|path| Text::path([path.as_os_str().as_bytes()])),
        fstype: arguments.fstype,
        min_duration: arguments.min_duration.unwrap_or_default(),
    };
    let pipeline = Pipeline::new()?;
    let started = start(
        options,
        Choices { fuse: FuseChoice::Off, helpers: false, csi: false, ..options.choices },
        None,
    )?;
    let status = started.investigator.status();
    let reason = status
        .degraded
        .iter()
        .find(|each| each.sense == "calls")
        .map_or("leave out --calls off", |each| &each.reason);
    ensure!(status.probes.calls != AttachMethod::Off, "cannot trace mount calls: {reason}");
    pipeline.run(options, started, OutputMode::Trace(filter), None)
}
