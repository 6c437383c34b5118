//! The commits that begin and end a lease or a wait. Each names the revisions of the job and the box
//! that it was decided on, so a slot has one holder and a job one outcome, whoever races whom.

use anyhow::{Result, bail};
use testbed_protocol::api::{Ending, Hold};
use testbed_protocol::{BoxId, Outcome};

use crate::Control;
use crate::events::Event;
use crate::model::{BoxRecord, Job, Mark, Release, Stage, Waiter};
use crate::table::{Record, Stored, Write, pause};

/// Each refusal means that a rival succeeded, so a few are normal and this many are not.
const MOST_TRIES: u32 = 12;

/// Counts the rounds of a loop that reads, decides and commits.
#[derive(Default)]
pub struct Tries(u32);

impl Tries {
    /// Returns at once the first time, and after that pauses or gives up.
    pub async fn next(&mut self) -> Result<()> {
        match self.0 {
            0 => {}
            MOST_TRIES => bail!("the records changed under {MOST_TRIES} tries in a row"),
            tries => pause(tries - 1).await,
        }
        self.0 += 1;
        Ok(())
    }
}

impl Control {
    pub(crate) async fn job_and_box(
        &self,
        box_id: &BoxId,
        hold: &Hold,
    ) -> Result<(Option<Stored<Job>>, Option<Stored<BoxRecord>>)> {
        tokio::try_join!(self.table.get(&hold.job), self.table.get(box_id))
    }

    /// Ends the lease `hold`, if its job still has it and `why` applies. The answer is the job as it
    /// is afterwards, and whether this call released it.
    pub(crate) async fn release(
        &self,
        box_id: &BoxId,
        hold: &Hold,
        why: &Release,
    ) -> Result<Option<(Job, bool)>> {
        let mut tries = Tries::default();
        loop {
            tries.next().await?;
            let (Some(job), host) = self.job_and_box(box_id, hold).await? else {
                return Ok(None);
            };
            let now = self.now();
            let next = job.released(why, &self.policy, now).filter(|_| job.holds(box_id, hold));
            let (Some((next_job, waiter)), Some(host)) = (next, host) else {
                return Ok(Some((job.into_inner(), false)));
            };
            let mut next_host = (*host).clone();
            // The two reads can fall on either side of a commit.
            let Some(slot) = next_host.free(hold, now) else {
                continue;
            };
            match why {
                Release::Reported(Ending::Verdict(verdict)) => {
                    slot.layer = verdict.layer.as_deref().map(Mark::of).or(slot.layer);
                }
                Release::Reported(Ending::Refused { unhealthy: true, .. }) => {
                    next_host.sick_at = Some(now)
                }
                _ => {}
            }
            let mut writes = vec![job.replace(&next_job), host.replace(&next_host)];
            writes.extend(waiter.as_ref().map(Write::overwrite));
            if self.table.commit(&writes).await?.applied() {
                return Ok(Some((next_job, true)));
            }
        }
    }

    /// Like [`Self::release`], and says so. The answer is whether this call released it.
    pub(crate) async fn evict(&self, box_id: &BoxId, hold: &Hold, why: &Release) -> Result<bool> {
        let Some((job, true)) = self.release(box_id, hold, why).await? else {
            return Ok(false);
        };
        self.announce(&job).await;
        Ok(true)
    }

    /// Ends a job that is queued or away, together with `leave`: the removal of its waiter or errand.
    pub(crate) async fn end_unleased(
        &self,
        job: &Stored<Job>,
        leave: Write,
        outcome: Outcome,
    ) -> Result<bool> {
        let ended = (**job).clone().ended(outcome.into(), &self.policy, self.now());
        let applied = self.table.commit(&[job.replace(&ended), leave]).await?.applied();
        if applied {
            self.announce(&ended).await;
        }
        Ok(applied)
    }

    /// Leases a slot of `host` to a queued job. The answer is the box as it is stored afterwards.
    pub(crate) async fn grant(
        &self,
        job: &Stored<Job>,
        host: &Stored<BoxRecord>,
    ) -> Result<Option<Stored<BoxRecord>>> {
        let Some((next_job, next_host)) = job.leased(host, &self.policy, self.now()) else {
            return Ok(None);
        };
        let (fill, next_host) = host.succeed(next_host);
        let writes = [job.replace(&next_job), fill, Write::remove::<Waiter>(job.key())];
        Ok(self.table.commit(&writes).await?.applied().then_some(next_host))
    }

    pub(crate) async fn announce(&self, job: &Job) {
        match job.stage {
            Stage::Queued => self.publish(Event::JobQueued(job.summary())).await,
            Stage::Ended { .. } => self.publish(Event::JobEnded(job.summary())).await,
            Stage::Offered { .. } | Stage::Running { .. } | Stage::Away { .. } => {}
        }
    }
}
