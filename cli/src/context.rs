//! Where the caller stands: their state folder, their worktree and the fleet that they mean.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use testbed_protocol::Problem;
use testbed_snapshot::{ScanOptions, Snapshot, Worktree};

use crate::config::Config;
use crate::fleet::{Fleet, Target};

pub struct Context {
    home: PathBuf,
    local: bool,
}

/// A worktree and its config.
pub struct Checkout {
    pub worktree: Worktree,
    pub config: Config,
}

/// A variable's value, unless it is unset or empty.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn current_worktree() -> Result<Worktree> {
    Worktree::discover(&std::env::current_dir().context("cannot find the current folder")?)
}

impl Context {
    pub fn new(local: bool) -> Result<Self> {
        let home = match std::env::var_os("TESTBED_HOME").filter(|home| !home.is_empty()) {
            Some(home) => std::path::absolute(home)?,
            None => dirs::state_dir()
                .or_else(dirs::data_local_dir)
                .context(Problem::new("you have no home folder", "set TESTBED_HOME"))?
                .join("testbed"),
        };
        Ok(Self { home, local })
    }

    /// `TESTBED_HOME`, made private on first use.
    pub fn home(&self) -> Result<&Path> {
        if !self.home.is_dir() {
            let mut folder = fs::DirBuilder::new();
            let made = folder.recursive(true).mode(0o700).create(&self.home);
            // Should it lie inside a worktree, it must not become part of the snapshots.
            made.and_then(|()| fs::write(self.home.join(".gitignore"), "*\n")).with_context(
                || {
                    let message = format!("cannot create {}", self.home.display());
                    Problem::new(message, "set TESTBED_HOME to a folder that you can write")
                },
            )?;
        }
        Ok(&self.home)
    }

    pub fn target(&self, config: &Config) -> Result<Target, Problem> {
        if self.local {
            return Ok(Target::Local);
        }
        let endpoint = variable("TESTBED_ENDPOINT").or_else(|| config.endpoint.clone());
        endpoint.map(Target::Stack).ok_or_else(|| {
            Problem::new(
                "no endpoint is configured",
                "set `endpoint` in testbed.toml or TESTBED_ENDPOINT, or run on this machine with --local",
            )
        })
    }

    /// The fleet, for the verbs that work outside a worktree too.
    pub async fn fleet(&self) -> Result<Fleet> {
        let target = self.target(&Config::default()).or_else(|unset| {
            let worktree = current_worktree().map_err(|_| unset)?;
            anyhow::Ok(self.target(&Config::load(worktree.root())?)?)
        })?;
        Fleet::connect(self.home()?, &target).await
    }
}

impl Checkout {
    pub fn here() -> Result<Self> {
        let worktree = current_worktree()?;
        let config = Config::load(worktree.root())?;
        Ok(Self { worktree, config })
    }

    pub fn scan(&self, home: &Path) -> Result<Snapshot> {
        let options =
            ScanOptions { include: self.config.include.clone(), history: self.config.history };
        self.worktree.scan(home, &options)
    }
}
