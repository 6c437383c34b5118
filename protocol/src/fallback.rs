//! What callers ask of the `fallback` Lambda: `POST /fallback/<verb>`, as in [`crate::api`].

use serde::{Deserialize, Serialize};

use crate::JobId;
use crate::api::Call;

/// The workflow's file under `.github/workflows`.
pub const WORKFLOW_FILE: &str = "testbed-fallback.yml";

/// Sends a stranded job to GitHub's runners, to run a preset of that commit's `testbed.toml`.
/// A refusal says why not, and leaves the job in the queue. A poll tells where it went.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dispatch {
    pub job: JobId,
    pub preset: String,
    pub commit: String,
}

impl Call for Dispatch {
    const PATH: &'static str = "/fallback/dispatch";
    type Reply = ();
}

/// Brings a job and its workflow run into line: whichever has ended ends the other.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reconcile {
    pub job: JobId,
}

impl Call for Reconcile {
    const PATH: &'static str = "/fallback/reconcile";
    type Reply = ();
}
