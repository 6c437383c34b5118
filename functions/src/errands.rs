//! Jobs that run away from the fleet, on the fallback's runners. Such a job has no slot and no place
//! in the queue, only a deadline by which it must be heard of.

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use testbed_protocol::api::Grant;
use testbed_protocol::{JobId, Outcome, Problem};

use crate::Control;
use crate::api::Caller;
use crate::leases::Tries;
use crate::model::{Job, Stage, Waiter};
use crate::table::{Record, Write};

/// Lets the scaler find the jobs that are away.
#[derive(Serialize, Deserialize)]
pub(crate) struct Errand {
    job: JobId,
}

impl Record for Errand {
    const PARTITION: &'static str = "errand";

    fn key(&self) -> String {
        self.job.to_string()
    }
}

impl Control {
    /// Takes a job of `caller`'s out of the queue, if no box for it is up or comes up. Only the one
    /// call that moves it gets an answer: the job's grants.
    pub async fn send_away(
        &self,
        id: &JobId,
        caller: &Caller,
        deadline: Timestamp,
    ) -> Result<Option<Vec<Grant>>> {
        let job = self.job(id).await?;
        let (fleet, outlook) = tokio::try_join!(self.fleet(), self.outlook(job.claim.kind))?;
        if job.stage != Stage::Queued
            || job.caller != caller.0
            || !fleet.stranded(job.claim.kind, outlook)
        {
            return Ok(None);
        }
        let stage = Stage::Away { url: None, deadline };
        let away = Job {
            stage,
            started_at: Some(fleet.now),
            attempts: job.attempts + 1,
            ..(*job).clone()
        };
        let errand = Errand { job: id.clone() };
        let writes =
            [job.replace(&away), Write::remove::<Waiter>(job.key()), Write::overwrite(&errand)];
        Ok(self.table.commit(&writes).await?.applied().then_some(away.grants))
    }

    /// Sets the deadline of a job that is away, and its `url` if given. `false` if it is not away.
    pub async fn keep_away(
        &self,
        id: &JobId,
        url: Option<String>,
        deadline: Timestamp,
    ) -> Result<bool> {
        let mut tries = Tries::default();
        loop {
            tries.next().await?;
            let job = self.job(id).await?;
            let Stage::Away { url: known, .. } = &job.stage else {
                return Ok(false);
            };
            let stage = Stage::Away { url: url.clone().or(known.clone()), deadline };
            let kept = Job { stage, ..(*job).clone() };
            if self.table.commit(&[job.replace(&kept)]).await?.applied() {
                return Ok(true);
            }
        }
    }

    /// Ends a job that is away. `false` if it is not.
    pub async fn end_away(&self, id: &JobId, outcome: Outcome) -> Result<bool> {
        let mut tries = Tries::default();
        loop {
            tries.next().await?;
            let job = self.job(id).await?;
            let Stage::Away { .. } = job.stage else {
                return Ok(false);
            };
            if self.end_unleased(&job, Write::remove::<Errand>(job.key()), outcome.clone()).await? {
                return Ok(true);
            }
        }
    }

    pub(crate) async fn end_overdue_errands(&self) -> Result<()> {
        for errand in self.table.list::<Errand>().await? {
            let job = self.job(&errand.job).await?;
            if let Stage::Away { url, deadline } = &job.stage
                && *deadline <= self.now()
            {
                let hint =
                    format!("see {}", url.as_deref().unwrap_or("the repository's Actions tab"));
                let problem = Problem::new("the fallback workflow never reported", hint);
                self.end_unleased(&job, errand.delete(), Outcome::Lost { problem }).await?;
            }
        }
        Ok(())
    }
}
