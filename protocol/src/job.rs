//! What a caller asks a box to run. None of it passes through the API.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The size of a slot and of the jobs that it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Heavy,
    Light,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Heavy => "heavy",
            Self::Light => "light",
        })
    }
}

/// All of a job but its variables and its tree.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobSpec {
    /// Empty for `testbed sync`: the box takes the tree, builds its layer and runs nothing.
    pub argv: Vec<OsString>,
    /// Where the command starts, relative to the worktree's root.
    pub folder: OsString,
    #[serde(with = "crate::duration")]
    pub timeout: Duration,
    /// `None` is the box's own job image, or the host runtime if it has none.
    pub image: Option<String>,
    /// A shell command that runs first, in the worktree's root.
    pub before: Option<String>,
    pub setup: Setup,
    pub postgres: bool,
    pub docker: bool,
    /// The grants whose secrets the command gets. The claim names these and set-up's.
    pub secrets: Vec<String>,
    pub artifacts: Vec<String>,
    pub pull: bool,
    pub terminal: Option<TerminalSize>,
}

/// The `[setup]` table of `testbed.toml`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    /// `false` installs nothing, whatever the tree holds.
    pub enabled: bool,
    /// A shell command. `None` is detected from a lockfile.
    pub run: Option<String>,
    /// Globs of all that `run` can see; for a detected set-up, of what it sees besides.
    pub inputs: Vec<String>,
    /// The grants whose secrets set-up gets.
    pub secrets: Vec<String>,
    #[serde(with = "crate::duration")]
    pub timeout: Duration,
    /// Which of Playwright's browsers to install. `None` is its default set.
    pub browsers: Option<Vec<String>>,
    /// Whether the project's own lifecycle scripts run before each command.
    pub lifecycle_scripts: bool,
    /// Whether the project's jobs share a turbo cache.
    pub turbo_cache: bool,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            enabled: true,
            run: None,
            inputs: Vec::new(),
            secrets: Vec::new(),
            timeout: crate::limits::SETUP_TIMEOUT,
            browsers: None,
            lifecycle_scripts: true,
            turbo_cache: true,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

/// A job's variables. They may be secret, so they are never stored or printed.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobEnv {
    /// Those that the caller named.
    pub named: BTreeMap<String, OsString>,
    /// Those that `[setup]` names: all that set-up gets, and part of its layer's key.
    pub setup: BTreeMap<String, OsString>,
    /// The caller's whole environment: sent in local mode only, used by the host runtime only.
    pub inherited: BTreeMap<String, OsString>,
}

impl fmt::Debug for JobEnv {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.named.keys()).finish_non_exhaustive()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    Stdout,
    Stderr,
}

/// One piece of a job's output.
///
/// A cursor counts the bytes of both streams together, in the order they were spooled. A reader
/// that starts at a cursor and adds each piece's [`len`](Self::len) can resume where it stopped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    Data(Stream, bytes::Bytes),
    /// So many bytes are gone from the middle of a log that passed its cap.
    Cut(u64),
}

impl Output {
    #[expect(clippy::len_without_is_empty, reason = "a piece is never empty")]
    pub fn len(&self) -> u64 {
        match self {
            Self::Data(_, bytes) => bytes.len() as u64,
            Self::Cut(bytes) => *bytes,
        }
    }
}
