//! The calls that only read.

use std::collections::HashMap;

use anyhow::{Result, bail};
use futures::{StreamExt, TryStreamExt, stream};
use testbed_protocol::api::{
    BoxStatus, Find, FleetStatus, JobSummary, JobView, Jobs, SlotStatus, Status,
};
use testbed_protocol::{JobId, Kind, Problem};

use super::claim::no_such_job;
use super::{Caller, Handle};
use crate::Control;
use crate::fleet::Fleet;
use crate::model::{BoxRecord, Job, Stage, Waiter};
use crate::scaler::Decided;

/// Keeps a reply well under the 6 MB that Lambda can send.
const MOST_LISTED: u16 = 1000;
const DECISIONS_SHOWN: u16 = 20;
const READS_AT_ONCE: usize = 32;

impl Handle for Find {
    type From = Caller;

    async fn handle(self, control: &Control, caller: Caller) -> Result<JobView> {
        let Ok(prefix) = self.prefix.parse::<JobId>() else {
            bail!(no_such_job(&self.prefix));
        };
        let job = match &control.table.find::<Job>(prefix.as_str(), 2).await?[..] {
            [] => bail!(no_such_job(&self.prefix)),
            [one, other] if one.claim.job != prefix => bail!(Problem::new(
                format!("{prefix} could be job {} or job {}", one.claim.job, other.claim.job),
                "type more of the id",
            )),
            [job, ..] => job.clone(),
        };
        let mut place = None;
        if job.stage == Stage::Queued {
            let waiter = control.table.get::<Waiter>(&job.claim.job).await?;
            place = waiter.and_then(|waiter| waiter.into_inner().place);
        }
        Ok(control.view(&job, place, &caller))
    }
}

impl Handle for Jobs {
    type From = Caller;

    async fn handle(self, control: &Control, _: Caller) -> Result<Vec<JobSummary>> {
        let jobs = control.table.recent(self.limit.min(MOST_LISTED.into()) as u16).await?;
        Ok(jobs.iter().map(Job::summary).collect())
    }
}

impl Handle for Status {
    type From = Caller;

    async fn handle(self, control: &Control, _: Caller) -> Result<FleetStatus> {
        let decisions = control.table.recent::<Decided>(DECISIONS_SHOWN);
        let (fleet, decisions) = tokio::try_join!(control.fleet(), decisions)?;
        let (mut queue, mut named) = (Vec::new(), Vec::new());
        for kind in [Kind::Heavy, Kind::Light] {
            let line = fleet.line(kind).into_iter().take(MOST_LISTED.into());
            queue.extend(line.map(|turn| turn.waiter.job.clone()));
        }
        for host in &fleet.boxes {
            named.extend(host.holders().map(|holder| holder.assignment.hold.job.clone()));
        }
        named.extend(queue.clone());
        let reads = stream::iter(named).map(|id| control.table.get::<Job>(id));
        let jobs: Vec<_> = reads.buffered(READS_AT_ONCE).try_collect().await?;
        let jobs =
            jobs.iter().flatten().map(|job| (job.claim.job.clone(), job.summary())).collect();
        Ok(FleetStatus {
            now: fleet.now,
            boxes: fleet.boxes.iter().filter_map(|host| box_status(&fleet, host, &jobs)).collect(),
            queue: queue.iter().filter_map(|id| jobs.get(id).cloned()).collect(),
            decisions: decisions.into_iter().map(|decided| decided.decision).collect(),
        })
    }
}

fn box_status(
    fleet: &Fleet,
    host: &BoxRecord,
    jobs: &HashMap<JobId, JobSummary>,
) -> Option<BoxStatus> {
    let agent = host.agent.as_ref()?;
    let slots = host.slots.iter().map(|slot| {
        let job = slot.holder.as_ref().and_then(|holder| jobs.get(&holder.assignment.hold.job));
        SlotStatus { slot: slot.id, kind: slot.kind, job: job.cloned() }
    });
    Some(BoxStatus {
        box_id: host.id.clone(),
        group: host.group,
        address: agent.address,
        certificate: agent.certificate,
        ami: agent.ami.clone(),
        registered_at: host.registered_at,
        seen_at: fleet.seen_at(host),
        draining: host.state.leaving().map(str::to_owned),
        vitals: fleet.beats.get(&host.id).map(|beat| beat.vitals.clone()).unwrap_or_default(),
        slots: slots.collect(),
    })
}
