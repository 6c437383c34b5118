//! What a sandbox is asked to run, and how that ended.

use std::ffi::OsString;
use std::time::Duration;

use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize, Serializer};
use testbed_protocol::{Outcome, TerminalSize};

/// Travels over sockets only: it is never stored or printed.
#[derive(Default, Serialize, Deserialize)]
pub struct Launch {
    /// Run in order until one fails. What a step leaves running lives until the last one ends.
    pub steps: Vec<Step>,
    /// A later value wins over an earlier one, and any over the image's.
    pub env: Vec<(String, OsString)>,
    /// Variables whose values are masked in the output.
    #[serde(serialize_with = "expose")]
    pub secrets: Vec<(String, SecretString)>,
    pub tty: Option<TerminalSize>,
    /// Whether someone feeds the input and acknowledges the output. A full spool holds back such a job, and cuts
    /// another's log.
    pub attached: bool,
}

fn expose<S: Serializer>(
    secrets: &[(String, SecretString)],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(secrets.iter().map(|(name, value)| (name, value.expose_secret())))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// What a message about its failure calls it.
    pub name: String,
    pub argv: Vec<OsString>,
    /// Relative to the workspace, or absolute inside the sandbox.
    pub cwd: OsString,
    pub timeout: Duration,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Role {
    /// Has no input, prints to stderr, and fails as set-up.
    Prepare,
    Command,
}

impl Step {
    /// Runs `script` in the workspace's root.
    pub fn shell(script: &str, timeout: Duration, role: Role) -> Self {
        Self {
            name: format!("`{}`", first_line(script)),
            argv: ["sh", "-c", script].map(OsString::from).into(),
            cwd: OsString::new(),
            timeout,
            role,
        }
    }
}

fn first_line(script: &str) -> String {
    let line: String =
        script.chars().take_while(|character| !character.is_control()).take(120).collect();
    if line.len() < script.len() { line + "..." } else { line }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ended {
    pub outcome: Outcome,
    /// The time spent in steps of each role.
    pub prepare: Duration,
    pub command: Duration,
}

impl From<Outcome> for Ended {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, prepare: Duration::ZERO, command: Duration::ZERO }
    }
}
