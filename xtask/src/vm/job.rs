//! What a guest is to do: a bash script, and the programs that it finds on its PATH.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::build::Programs;
use crate::setup;

pub struct Job {
    pub script: String,
    /// Each program's name in the guest, and its file on this machine.
    pub programs: Vec<(String, PathBuf)>,
}

impl Job {
    pub fn tests(agent: &Path, tests: &Programs, filter: &[String]) -> Result<Self> {
        setup::staging_packages()?;
        let mut programs = vec![("mountwatch".to_owned(), agent.to_owned())];
        for name in ["actor", "guest", "live"] {
            programs.push((name.to_owned(), tests.get(name)?.to_owned()));
        }
        let arguments = shlex::try_join(filter.iter().map(String::as_str))?;
        Ok(Self { script: format!("set -- {arguments}\n{}", include_str!("run-tests.sh")), programs })
    }

    pub fn shell(agent: &Path, command: &str, extra_programs: &[PathBuf]) -> Result<Self> {
        let mut programs = vec![("mountwatch".to_owned(), agent.to_owned())];
        for file in extra_programs {
            let name = file.file_name().with_context(|| format!("{} is not a file", file.display()))?;
            programs.push((name.to_string_lossy().into_owned(), file.clone()));
        }
        Ok(Self { script: command.to_owned(), programs })
    }
}
