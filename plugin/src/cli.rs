//! Parses the command line, and runs the command.

use crate::{
    bundle::{self, BundleRequest},
    kubectl::Program,
    target::{Name, Target},
    view,
    why::{self, Question},
};
use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use mountwatch_model::{Text, view::json_line};
use std::{
    ffi::OsString,
    io::{self, IsTerminal, Write},
    path::PathBuf,
    process::ExitCode,
    time::{Duration, SystemTime},
};

/// Asks a cluster's mountwatch agents why a volume will not mount or unmount.
#[derive(Parser)]
#[command(name = "kubectl-mountwatch", bin_name = "kubectl mountwatch", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Command {
    /// Show what is stuck. Exit code: 0 if no incident is above info, 1 if one is or a pod waits for a volume, 2 if it cannot tell
    Why(Why),
    /// Save the support bundle of one node. This needs exec in the agent's pod, which is the same as root on the node
    Bundle(Bundle),
}

#[derive(Args)]
struct Why {
    /// NS/POD, pod/[NS/]NAME, pvc/[NS/]NAME, pv/NAME, node/NAME or an incident's ID [default: the cluster]
    subject: Option<String>,
    #[command(flatten)]
    namespaces: Namespaces,
    /// Also run `mountwatch why` on the affected nodes. This needs exec in the agent's pod, which is the same as root on the node
    #[arg(long)]
    live: bool,
    /// The format of the answer
    #[arg(long, short, default_value = "text", ignore_case = true)]
    output: Output,
}

#[derive(Args)]
struct Bundle {
    /// node/NAME, or NS/POD, pod/[NS/]NAME, pvc/[NS/]NAME, pv/NAME or an incident's ID for the node that it is on
    subject: String,
    #[command(flatten)]
    namespaces: Namespaces,
    /// Where to save it, or - for stdout. No file is overwritten [default: mountwatch-NODE-TIME.tar.gz]
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// How much of the journal to include [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    since: Option<Duration>,
}

#[derive(Args)]
struct Namespaces {
    /// The namespace of the pod or claim [default: the context's]
    #[arg(long, short)]
    namespace: Option<Name>,
    /// Where the agents run [default: mountwatch, else the only namespace that has any]
    #[arg(long, env = "MOUNTWATCH_AGENT_NAMESPACE", value_name = "NAMESPACE")]
    agent_namespace: Option<Name>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Output {
    Text,
    Json,
}

#[derive(Args)]
#[command(next_help_heading = "Options for kubectl")]
struct Connection {
    /// The kubeconfig's context to use
    #[arg(long, global = true)]
    context: Option<OsString>,
    /// The kubeconfig to use
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<OsString>,
    /// The user to impersonate
    #[arg(long = "as", global = true)]
    user: Option<OsString>,
    /// A group to impersonate; may be repeated
    #[arg(long = "as-group", global = true)]
    group: Vec<OsString>,
    /// Stop any kubectl call that takes longer than this
    #[arg(long, global = true, default_value = "60s", value_name = "DURATION", value_parser = timeout)]
    request_timeout: Duration,
}

impl Connection {
    fn kubectl(self) -> Program {
        let single = [("--context=", self.context), ("--kubeconfig=", self.kubeconfig), ("--as=", self.user)];
        let groups = self.group.into_iter().map(|group| ("--as-group=", Some(group)));
        let flags = single.into_iter().chain(groups);
        Program {
            path: "kubectl".into(),
            flags: flags
                .filter_map(|(flag, value)| Some(OsString::from_iter([flag.into(), value?])))
                .collect(),
            timeout: self.request_timeout,
        }
    }
}

fn timeout(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(3600);
    let parsed = humantime::parse_duration(text).ok().filter(|duration| allowed.contains(duration));
    parsed.ok_or("write a duration from 1s to 1h, with its unit")
}

/// Returns the whole command line, for the manual pages and completions.
pub fn command() -> clap::Command {
    Cli::command()
}

pub fn main() -> ExitCode {
    ExitCode::from(run(Cli::parse()).unwrap_or_else(|error| {
        remark(&format!("{error:#}"));
        crate::answer::COULD_NOT_CHECK
    }))
}

fn run(Cli { command, connection }: Cli) -> Result<u8> {
    match command {
        Command::Why(why) => run_why(why, &connection.kubectl()),
        Command::Bundle(bundle) => run_bundle(bundle, &connection.kubectl()).map(|()| 0),
    }
}

fn run_why(why: Why, kubectl: &Program) -> Result<u8> {
    let question = Question {
        target: Target::parse(why.subject.as_deref(), why.namespaces.namespace)?,
        agent_namespace: why.namespaces.agent_namespace,
        live: why.live,
    };
    let answer = why::ask(kubectl, &question, SystemTime::now())?;
    print(&match why.output {
        Output::Text => view::text(&answer),
        Output::Json => json_line(&answer),
    })?;
    Ok(answer.exit_code())
}

fn run_bundle(Bundle { subject, namespaces, file, since }: Bundle, kubectl: &Program) -> Result<()> {
    let target = Target::parse(Some(&subject), namespaces.namespace)?;
    let to_stdout = file.as_ref().is_some_and(|file| file.as_os_str() == "-");
    if to_stdout {
        ensure!(!io::stdout().is_terminal(), "stdout is a terminal: redirect it, or give a file name");
    } else if let Some(file) = &file {
        bundle::require_free(file)?;
    }
    let now = SystemTime::now();
    let bundle = bundle::fetch(
        kubectl,
        &BundleRequest { target, agent_namespace: namespaces.agent_namespace, since },
        now,
    )?;
    if !bundle.remarks.is_empty() {
        remark(&format!("node {} said: {}", bundle.node, bundle.remarks));
    }
    if to_stdout {
        let mut stdout = io::stdout();
        return stdout
            .write_all(&bundle.archive)
            .and_then(|()| stdout.flush())
            .context("cannot write the bundle");
    }
    let file = file.unwrap_or_else(|| bundle.usual_name(now));
    bundle.save(&file)?;
    let name = Text::from(file.as_os_str().as_encoded_bytes());
    remark(&format!(
        "saved the bundle of node {}. Read it with: mountwatch why --from {}",
        bundle.node,
        name.quoted()
    ));
    print(&name.to_string())
}

fn remark(message: &str) {
    // If stderr is gone, the error cannot be reported anywhere.
    let _ = writeln!(io::stderr(), "kubectl mountwatch: {}", Text::from(message));
}

fn print(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        // It is not an error if the reader, such as `head`, closes the pipe.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(anyhow!("cannot write the answer: {error}"))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_output_format_is_read_in_any_case() {
        assert!(Cli::try_parse_from(["kubectl-mountwatch", "why", "-o", "JSON"]).is_ok());
    }
}
