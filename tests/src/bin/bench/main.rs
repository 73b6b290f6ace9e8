//! Measures the built agent beside no tracer and mountsnoop, and prints the figures as Markdown.

mod cost;
mod crowd;
mod delay;
mod memory;
mod report;
mod storm;
mod tables;
mod tracer;

use std::fs;
use std::thread::available_parallelism;

use anyhow::Result;
use mountwatch_tests::{Agent, Node};
use serde_json::json;

use crate::report::Table;

fn main() -> Result<()> {
    println!("{}", describe_machine()?);
    println!("{}", cost::measure()?);

    let mut delays = Table::new(&["Time, ms", "Median (range)"]);
    let mut memory = Table::new(&["Memory of `run`", "MiB"]);
    println!("{}", storm::measure(&mut memory)?);
    delay::measure(&mut delays)?;
    crowd::measure(&mut delays, &mut memory)?;
    println!("{delays}\n{memory}");
    print!("{}", tables::measure()?);
    Ok(())
}

fn describe_machine() -> Result<String> {
    let processors = fs::read_to_string("/proc/cpuinfo")?;
    let model = processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let load = fs::read_to_string("/proc/loadavg")?;
    let node = Node::start()?;
    let ready = Agent::run(&node)?.expect(json!({"event": "ready"}))?;
    Ok(format!(
        "{}, {} cores, Linux {}, load average {} at the start.\nProbes: `{}`.\n",
        model.map_or(std::env::consts::ARCH, |(_, model)| model),
        available_parallelism()?,
        fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
        load.split(' ').next().unwrap_or_default(),
        ready["probes"],
    ))
}
