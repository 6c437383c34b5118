//! The states of an attempt, and the moves between them.

use serde::{Deserialize, Serialize};
use testbed_protocol::SandboxId;
use testbed_protocol::api::Ending;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// The lease is this box's, and its caller has not brought the job yet.
    Admitted,
    Preparing,
    /// The command may or may not have been started: only its supervisor knows.
    Starting,
    Running,
    /// The ending is fixed. It is still to be reported, and what the attempt made to be removed.
    Cleaning,
    Done,
    /// Clean-up kept failing. What is left stays as evidence, and the box is replaced.
    Quarantined,
}

/// A step to the state of that name, with what is learnt there.
#[derive(Clone, Debug)]
pub enum Move {
    Prepare,
    Start(Box<Run>),
    Run,
    Clean(Ending),
    Finish,
    Quarantine,
}

impl Move {
    /// Where this move leads from `state`, if it may be made there.
    pub fn leads_from(&self, state: State) -> Option<State> {
        use State::*;
        match (state, self) {
            (Admitted, Self::Prepare) => Some(Preparing),
            (Preparing, Self::Start(_)) => Some(Starting),
            (Starting, Self::Run) => Some(Running),
            (Admitted | Preparing | Starting | Running, Self::Clean(_)) => Some(Cleaning),
            (Cleaning, Self::Finish) => Some(Done),
            (Cleaning, Self::Quarantine) => Some(Quarantined),
            _ => None,
        }
    }
}

/// All that a restarted agent needs to see a started command through.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub sandbox: SandboxId,
    pub artifacts: Vec<String>,
    pub pull: bool,
    pub layer: Option<String>,
    /// The layer's folders under the workspace.
    pub lowers: Vec<std::path::PathBuf>,
    /// The layers and stores that its mounts use.
    pub pins: Vec<String>,
    pub bytes_sent: u64,
    pub phases_ms: Vec<(String, u64)>,
}
