//! Renders what a driver's maintainer asks first about the FUSE daemons of an incident.

use super::{case::Case, words};
use crate::model::{DaemonProfile, GoBuild, Text};
use maud::{Markup, html};

const SHOWN: usize = 8;

pub fn daemons(all: &[DaemonProfile], case: &Case) -> Markup {
    // A later release may diagnose a bundle differently, and its incident then has another ID.
    let culprit = case.incident.diagnosis.culprit.as_ref().and_then(|culprit| culprit.pid);
    let is_own =
        |daemon: &&DaemonProfile| daemon.incidents.contains(&case.incident.id) || Some(daemon.pid) == culprit;
    let own: Vec<_> = all.iter().filter(|_| case.is_open()).filter(is_own).collect();
    words::listed("FUSE daemons", &own, SHOWN, |each| daemon(each))
}

fn daemon(daemon: &DaemonProfile) -> Markup {
    let package =
        daemon.package.as_ref().map(|each| format!("{} {} ({})", each.name, each.version, each.manager));
    html! {
        strong { (daemon.comm) } " (pid " (daemon.pid) ")"
        dl.facts {
            (words::fact("Executable", daemon.executable.as_ref()))
            (words::fact("Package", package))
            (words::fact("Build", daemon.go_build.as_ref().map(build)))
            (words::fact("Pod", daemon.pod.as_ref()))
            (words::fact("Container", daemon.container.as_ref()))
            (words::fact("Image", daemon.image.as_ref()))
            (words::fact("Command", (!daemon.args.is_empty()).then(|| joined(&daemon.args, " "))))
            @for mount in daemon.mounts.iter().take(SHOWN) {
                (words::fact("Mount", Some(format!("{} on {}, type {}", mount.source, mount.point, mount.fstype))))
                (words::fact("Options", Some(joined(&mount.options, ","))))
            }
            @for log in daemon.logs.iter().take(SHOWN) {
                (words::fact(&format!("Log ({})", log.kind), Some(&log.place)))
            }
            @for what in daemon.missing.iter().take(SHOWN) { (words::fact("Not read", Some(what))) }
        }
    }
}

fn build(build: &GoBuild) -> String {
    let revision = build.revision.as_ref().map(|revision| format!("commit {revision}"));
    let parts = build.module.iter().chain(&build.version).map(Text::to_string).chain(revision);
    parts.chain([format!("built with {}", build.go)]).collect::<Vec<_>>().join(", ")
}

fn joined(words: &[Text], separator: &str) -> String {
    words.iter().map(Text::to_string).collect::<Vec<_>>().join(separator)
}
