//! Ending a job from outside: `cancel` asks its box, and `unlock` does not.

use anyhow::{Context, Result};
use testbed_protocol::api::{Cancel, JobView, Unlock};
use testbed_protocol::{JobId, Outcome, Problem};

use super::{Caller, Handle};
use crate::Control;
use crate::leases::Tries;
use crate::model::{BoxRecord, Release, Stage, Waiter};
use crate::table::{Record, Write};

impl Handle for Cancel {
    type From = Caller;

    async fn handle(self, control: &Control, caller: Caller) -> Result<JobView> {
        let outcome = self.problem.map_or(Outcome::Cancelled, |problem| Outcome::Lost { problem });
        let mut tries = Tries::default();
        loop {
            let job = control.job(&self.job).await?;
            match &job.stage {
                Stage::Queued => {
                    let leave = Write::remove::<Waiter>(job.key());
                    control.end_unleased(&job, leave, outcome.clone()).await?;
                }
                Stage::Away { .. } => {
                    control.end_away(&self.job, outcome.clone()).await?;
                }
                Stage::Offered { lease, .. } => {
                    let why = Release::Withdrawn(outcome.clone());
                    if control.evict(&lease.box_id, &lease.hold, &why).await? {
                        control.hand_over().await;
                    }
                }
                Stage::Running { lease } if job.stop.is_none() => {
                    if let Some(host) = control.table.get::<BoxRecord>(&lease.box_id).await?
                        && let mut told = (*host).clone()
                        && let Some(holder) = told.holder_mut(&lease.hold)
                    {
                        holder.assignment.cancel = true;
                        let stopping = job.stopping(outcome.clone());
                        let writes = [job.replace(&stopping), host.replace(&told)];
                        if control.table.commit(&writes).await?.applied() {
                            return Ok(control.view(&stopping, None, &caller));
                        }
                    }
                }
                Stage::Running { .. } | Stage::Ended { .. } => {
                    return Ok(control.view(&job, None, &caller));
                }
            }
            tries.next().await?;
        }
    }
}

/// The box stops the old job when it next hears of the slot: by its heartbeat, or by the next
/// lease's higher generation.
impl Handle for Unlock {
    type From = Caller;

    async fn handle(self, control: &Control, Caller(by): Caller) -> Result<Vec<JobId>> {
        let id = &self.box_id;
        let host = control.table.get::<BoxRecord>(id).await?;
        let host = host.with_context(|| {
            Problem::new(format!("there is no box {id}"), "`testbed status` lists them")
        })?;
        let (why, mut ended) = (Release::Unlocked { by }, Vec::new());
        for holder in host.holders() {
            let hold = &holder.assignment.hold;
            if self.jobs.contains(&hold.job) && control.evict(id, hold, &why).await? {
                ended.push(hold.job.clone());
            }
        }
        control.hand_over().await;
        Ok(ended)
    }
}
