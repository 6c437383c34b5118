//! How a job ends.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Problem;

/// The exit status of any failure of testbed itself.
pub const FAILURE: u8 = 125;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "outcome", rename_all = "snake_case")]
pub enum Outcome {
    /// The command was seen to end. Signal N is 128+N; 126 and 127 mean that it could not run.
    Exited {
        code: u8,
    },
    Cancelled,
    TimedOut {
        #[serde(with = "crate::duration")]
        limit: Duration,
    },
    /// The kernel killed one of its processes at the limit, in bytes, and the command failed.
    OutOfMemory {
        limit: u64,
    },
    /// Something that comes before the command failed: set-up, `before`, a service, a secret.
    SetupFailed {
        problem: Problem,
    },
    /// testbed cannot say how the command ended, or never got to run it.
    Lost {
        problem: Problem,
    },
}

impl Outcome {
    pub fn setup_failed(error: &anyhow::Error) -> Self {
        Self::SetupFailed { problem: Problem::of(error) }
    }

    pub fn lost(error: &anyhow::Error) -> Self {
        Self::Lost { problem: Problem::of(error) }
    }

    /// Zero only for a command that was seen to exit 0.
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Exited { code } => *code,
            Self::Cancelled => 130,
            Self::TimedOut { .. } => 124,
            Self::OutOfMemory { .. } => 137,
            Self::SetupFailed { .. } | Self::Lost { .. } => FAILURE,
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Exited { .. } => "exited",
            Self::Cancelled => "cancelled",
            Self::TimedOut { .. } => "timed_out",
            Self::OutOfMemory { .. } => "out_of_memory",
            Self::SetupFailed { .. } => "setup_failed",
            Self::Lost { .. } => "lost",
        }
    }
}

/// An outcome, with what the box knows about the run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    pub outcome: Outcome,
    /// The id of the tree that the box verified, if the sync got that far.
    #[serde(default)]
    pub tree: Option<String>,
    /// What the sync took.
    #[serde(default)]
    pub bytes_sent: u64,
    /// Milliseconds in each phase on the box, in order.
    #[serde(default)]
    pub phases_ms: Vec<(String, u64)>,
    /// Whether the job has results (artifacts, changed sources) to bring home.
    #[serde(default)]
    pub results: bool,
    /// The key of the layer that it used, which placement remembers.
    #[serde(default)]
    pub layer: Option<String>,
}

impl From<Outcome> for Verdict {
    fn from(outcome: Outcome) -> Self {
        Self {
            outcome,
            tree: None,
            bytes_sent: 0,
            phases_ms: Vec::new(),
            results: false,
            layer: None,
        }
    }
}
