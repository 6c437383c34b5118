//! The workflow's two calls, which it makes by invoking the function directly.
//!
//! A job belongs to one run: the one that GitHub named at the dispatch, or else the first to take
//! it. No other gets its assignment or can report on it.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use testbed_protocol::api::Infisical;
use testbed_protocol::{JobId, Outcome};

use super::github::RunId;
use super::recipe::Recipe;
use super::{Fallback, Handover, RUNNER_OVERHEAD};
use crate::table::Stored;

/// Of these calls and their answers. The workflow lives in the team's repository, where an upgrade
/// of the stack does not reach.
const VERSION: u32 = 1;

#[derive(Deserialize)]
struct Envelope {
    job: JobId,
    run: RunId,
    #[serde(flatten)]
    call: Call,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Call {
    Take { commit: String, attempt: u32 },
    Report(Outcome),
}

#[derive(Serialize)]
struct Assignment<'a> {
    #[serde(flatten)]
    recipe: &'a Recipe,
    infisical: &'a Option<Infisical>,
}

impl Fallback {
    pub(super) async fn answer_workflow(&self, event: Value) -> Result<Value> {
        ensure!(
            event["version"] == VERSION,
            "this stack speaks version {VERSION} of the workflow's calls: delete the workflow and run `testbed init --fallback`"
        );
        let Envelope { job, run, call } = serde_json::from_value(event).context("bad call")?;
        let handover = self.control.table.get::<Handover>(&job).await?;
        let handover =
            handover.with_context(|| format!("job {job} was not sent to the fallback"))?;
        match call {
            Call::Take { commit, attempt } => {
                ensure!(attempt == 1, "a job runs once: ask testbed for a new one");
                ensure!(commit == handover.commit, "job {job} is for another commit");
                self.take(&handover, run).await
            }
            Call::Report(outcome) => {
                ensure!(handover.run == Some(run), "job {job} belongs to another run");
                // Not an error if it has ended: this may be a repeat, or it was cancelled.
                Ok(self.control.end_away(&job, outcome).await?.into())
            }
        }
    }

    async fn take(&self, handover: &Stored<Handover>, run: RunId) -> Result<Value> {
        let job = &handover.job;
        ensure!(self.bind(handover, run).await?, "job {job} belongs to another run");
        let deadline = self.control.now() + handover.recipe.longest() + RUNNER_OVERHEAD;
        let away = self.control.keep_away(job, Some(self.repository.url(run)), deadline).await?;
        ensure!(away, "job {job} has ended");
        Ok(serde_json::to_value(Assignment {
            recipe: &handover.recipe,
            infisical: &self.infisical,
        })?)
    }
}
