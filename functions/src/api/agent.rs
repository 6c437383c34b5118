//! The calls of a box, each about that box alone.

use anyhow::{Context, Result, bail, ensure};
use testbed_protocol::api::{
    Assignment, Ending, Heartbeat, Orders, Pull, Register, Registered, Report, Reported,
};
use testbed_protocol::{BoxId, Problem};

use super::Handle;
use crate::Control;
use crate::events::Change;
use crate::grants::Secrets;
use crate::leases::Tries;
use crate::model::{Agent, Beat, BoxRecord, BoxState, Job, Release, Stage};
use crate::table::Write;

impl Handle for Register {
    type From = BoxId;

    async fn handle(self, control: &Control, id: BoxId) -> Result<Registered> {
        let agent = Agent { address: self.address, certificate: self.certificate, ami: self.ami };
        let mut tries = Tries::default();
        let (host, new) = loop {
            tries.next().await?;
            let known = control.table.get::<BoxRecord>(&id).await?;
            let (mut writes, host) = match &known {
                Some(known) => {
                    if let BoxState::Terminating { reason, .. } = &known.state {
                        bail!(Problem::plain(format!("box {id} is being terminated: {reason}")));
                    }
                    let host = BoxRecord { agent: Some(agent.clone()), ..(**known).clone() };
                    let mut writes = vec![known.replace(&host)];
                    if known.agent.as_ref() != Some(&agent) {
                        writes.extend(control.redirect_leases(known, &agent).await?);
                    }
                    (writes, host)
                }
                None => {
                    let groups = control.groups.describe().await?;
                    let group = groups.iter().find(|group| group.live.contains(&id));
                    let group = group.with_context(|| {
                        Problem::plain(format!("box {id} is in neither of this fleet's groups"))
                    })?;
                    let host =
                        BoxRecord::new(id.clone(), group.group, Some(agent.clone()), control.now());
                    (vec![Write::create(&host)], host)
                }
            };
            let beat = Beat::new(id.clone(), self.vitals.clone(), &[], control.now());
            writes.push(Write::overwrite(&beat));
            if control.table.commit(&writes).await?.applied() {
                break (host, known.is_none());
            }
        };
        control.hand_over().await;
        if new {
            control.box_changed(&id, Change::Registered, "it has booted").await;
        }
        Ok(Registered {
            slots: host.slots.iter().map(|slot| control.policy.slot(slot.id, slot.kind)).collect(),
            bucket: control.bucket.clone(),
            infisical: control.secrets.as_ref().map(Secrets::infisical),
            heartbeat: control.policy.heartbeat,
        })
    }
}

impl Control {
    /// The writes that send the callers of a box's jobs to where its restarted agent listens.
    /// They go with a write of `host`, which is refused if a job has left the box meanwhile.
    async fn redirect_leases(&self, host: &BoxRecord, agent: &Agent) -> Result<Vec<Write>> {
        let mut writes = Vec::new();
        for holder in host.holders() {
            let job = self.job(&holder.assignment.hold.job).await?;
            let mut redirected = (*job).clone();
            if let Stage::Offered { lease, .. } | Stage::Running { lease } = &mut redirected.stage {
                (lease.address, lease.certificate) = (agent.address, agent.certificate);
            }
            writes.push(job.replace(&redirected));
        }
        Ok(writes)
    }
}

impl Handle for Heartbeat {
    type From = BoxId;

    async fn handle(self, control: &Control, id: BoxId) -> Result<Orders> {
        let host = control.table.get::<BoxRecord>(&id).await?;
        let host = host.with_context(|| Problem::plain(format!("box {id} is not registered")))?;
        let beat = Beat::new(id, self.vitals, &self.layers, control.now());
        control.table.commit(&[Write::overwrite(&beat)]).await?.applied();
        let assignments: Vec<_> = host.holders().map(|holder| holder.assignment.clone()).collect();
        let mut refused = self.holds;
        refused.retain(|hold| assignments.iter().all(|assignment| assignment.hold != *hold));
        Ok(Orders { assignments, refused })
    }
}

impl Handle for Pull {
    type From = BoxId;

    async fn handle(self, control: &Control, id: BoxId) -> Result<Assignment> {
        let Self { hold, ticket } = self;
        let refusal = |why| Problem::new(format!("job {} {why}", hold.job), "run it again");
        let mut tries = Tries::default();
        loop {
            tries.next().await?;
            let (job, host) = control.job_and_box(&id, &hold).await?;
            let found = job.filter(|job| job.holds(&id, &hold)).zip(host);
            let (job, host) = found.with_context(|| refusal("has no such lease on this box"))?;
            let mut next_host = (*host).clone();
            // The two reads can fall on either side of a commit.
            let Some(holder) = next_host.holder_mut(&hold) else {
                continue;
            };
            ensure!(holder.assignment.ticket == ticket, refusal("has another ticket"));
            holder.assignment.pulled = true;
            let (assignment, now) = (holder.assignment.clone(), control.now());
            let Stage::Offered { lease, .. } = &job.stage else {
                return Ok(assignment);
            };
            ensure!(!job.expired(now), refusal("let its lease expire"));
            let running = Job {
                stage: Stage::Running { lease: lease.clone() },
                started_at: Some(now),
                attempts: job.attempts + 1,
                ..(*job).clone()
            };
            let writes = [job.replace(&running), host.replace(&next_host)];
            if control.table.commit(&writes).await?.applied() {
                return Ok(assignment);
            }
        }
    }
}

impl Handle for Report {
    type From = BoxId;

    async fn handle(self, control: &Control, id: BoxId) -> Result<Reported> {
        let sick = matches!(self.ending, Ending::Refused { unhealthy: true, .. });
        let why = Release::Reported(self.ending);
        let Some((job, released)) = control.release(&id, &self.hold, &why).await? else {
            return Ok(Reported::Superseded);
        };
        if released {
            tokio::join!(control.announce(&job), control.hand_over());
            if sick {
                control.wake_scaler(format!("box {id} refused a job")).await;
            }
        }
        let accepted = job.reported.contains(&(id, self.hold));
        Ok(if accepted { Reported::Accepted } else { Reported::Superseded })
    }
}
