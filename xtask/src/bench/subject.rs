//! testbed in local mode, with a home of its own.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::IMAGE;
use crate::process::{Run, command};

pub struct Testbed {
    binary: PathBuf,
    pub home: PathBuf,
    report: PathBuf,
    docker_host: String,
}

#[derive(Deserialize)]
pub struct Report {
    pub bytes_sent: f64,
    pub phases_ms: BTreeMap<String, f64>,
}

impl Testbed {
    pub fn start(folder: &Path, binary: &Path, docker_host: &str) -> Result<Self> {
        let testbed = Self {
            binary: folder.join("testbed"),
            home: folder.join("home"),
            report: folder.join("report.json"),
            docker_host: docker_host.to_owned(),
        };
        fs::copy(binary, &testbed.binary)
            .with_context(|| format!("cannot read {}", binary.display()))?;
        testbed.verb(folder, &["local", "up", "--light=0:0"]).read()?;
        Ok(testbed)
    }

    pub fn verb(&self, worktree: &Path, args: &[&str]) -> Command {
        let mut testbed = command(&self.binary, args);
        testbed.current_dir(worktree).env("TESTBED_HOME", &self.home).env("TESTBED_LOCAL", "1");
        testbed.env("DOCKER_HOST", &self.docker_host).env("AWS_EC2_METADATA_DISABLED", "true");
        testbed
    }

    /// Runs a shell script in a container.
    pub fn run(&self, worktree: &Path, flags: &[&str], script: &str) -> Command {
        self.run_on_host(worktree, &[&["--image", IMAGE], flags].concat(), script)
    }

    pub fn run_on_host(&self, worktree: &Path, flags: &[&str], script: &str) -> Command {
        let mut run = self.verb(worktree, &["run", "-q", "--report"]);
        run.arg(&self.report).args(flags).args(["--", "sh", "-c", script]);
        run
    }

    pub fn last_report(&self) -> Result<Report> {
        Ok(serde_json::from_slice(&fs::read(&self.report)?)?)
    }
}

impl Drop for Testbed {
    fn drop(&mut self) {
        self.verb(Path::new("/"), &["local", "down"]).succeeds();
    }
}
