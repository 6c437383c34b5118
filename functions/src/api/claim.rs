//! Asking for a slot, and waiting for one.

use anyhow::{Context, Result, ensure};
use testbed_protocol::api::{Claim, JobState, JobView, Poll};
use testbed_protocol::{JobId, Problem, limits};

use super::{Caller, Handle};
use crate::leases::Tries;
use crate::model::{Job, Place, Release, Stage, Waiter, age};
use crate::table::{Stored, Write};
use crate::{Control, grants};

/// Claims that race all want the same box. After losing this often, one lets the queue sort it out.
const DIRECT_TRIES: u32 = 2;

impl Handle for Claim {
    type From = Caller;

    async fn handle(self, control: &Control, caller: Caller) -> Result<JobView> {
        let grants = grants::resolve(control.secrets.as_ref(), &self, &caller.0)?;
        let job = Job::new(self, caller.0.clone(), grants, control.now());
        let (id, kind) = (&job.claim.job, job.claim.kind);
        let (mut tries, mut lost) = (Tries::default(), 0);
        loop {
            tries.next().await?;
            let (known, fleet) = tokio::try_join!(control.table.get::<Job>(id), control.fleet())?;
            if let Some(known) = known {
                let same = known.caller == job.caller && known.claim == job.claim;
                ensure!(same, Problem::new(format!("another job has the id {id}"), "run it again"));
                return control.poll(id, &caller).await;
            }
            let (waiter, ahead) = (job.waiter(fleet.now), fleet.waiting(kind).count());
            // A newcomer never overtakes.
            let host = fleet.place(&waiter).filter(|_| ahead == 0 && lost < DIRECT_TRIES);
            if let Some(host) = host.map(|index| &fleet.boxes[index])
                && let Some((leased, filled)) = job.leased(host, &control.policy, fleet.now)
            {
                let writes = [Write::create(&leased), host.replace(&filled)];
                if control.table.commit(&writes).await?.applied() {
                    return Ok(control.view(&leased, None, &caller));
                }
                lost += 1;
                continue;
            }
            ensure!(
                ahead < limits::QUEUE,
                Problem::new(
                    format!("the queue is full: {} {kind} jobs wait", limits::QUEUE),
                    "see who fills it with `testbed status`",
                )
            );
            if control.table.commit(&[Write::create(&job), Write::create(&waiter)]).await?.applied()
            {
                let (view, ()) = tokio::join!(control.poll(id, &caller), control.announce(&job));
                return view;
            }
        }
    }
}

impl Handle for Poll {
    type From = Caller;

    async fn handle(self, control: &Control, caller: Caller) -> Result<JobView> {
        control.poll(&self.job, &caller).await
    }
}

impl Control {
    pub(crate) async fn job(&self, id: &JobId) -> Result<Stored<Job>> {
        self.table.get(id).await?.with_context(|| no_such_job(id.as_str()))
    }

    async fn poll(&self, id: &JobId, caller: &Caller) -> Result<JobView> {
        let mut tries = Tries::default();
        loop {
            let (job, waiter) = tokio::try_join!(self.job(id), self.table.get::<Waiter>(id))?;
            match (&job.stage, waiter) {
                (Stage::Offered { lease, .. }, _) if job.expired(self.now()) => {
                    self.evict(&lease.box_id, &lease.hold, &Release::Expired).await?;
                }
                (Stage::Queued, Some(waiter)) => {
                    if let Some(place) = self.keep_waiting(waiter).await? {
                        return Ok(self.view(&job, Some(place), caller));
                    }
                }
                // The two reads fell on either side of a commit.
                (Stage::Queued, None) => {}
                _ => return Ok(self.view(&job, None, caller)),
            }
            tries.next().await?;
        }
    }

    /// Notes that the waiter's caller is there, and finds its place. `None` if it has moved on.
    async fn keep_waiting(&self, mut waiter: Stored<Waiter>) -> Result<Option<Place>> {
        let (now, patience) = (self.now(), self.policy.waiter_silent_after);
        let silence = age(waiter.seen, now);
        let place = waiter.place.clone().filter(|place| now < place.stale_at && silence < patience);
        if silence >= patience / 4 {
            let (touch, touched) = waiter.succeed(Waiter { seen: now, ..(*waiter).clone() });
            if !self.table.commit(&[touch]).await?.applied() {
                return Ok(None);
            }
            waiter = touched;
        }
        if place.is_some() {
            return Ok(place);
        }
        let (fleet, outlook) = tokio::try_join!(self.fleet(), self.outlook(waiter.kind))?;
        let fleet = self.dispatch(fleet).await?;
        if fleet.waiters.iter().all(|other| other.job != waiter.job) {
            return Ok(None);
        }
        let place = fleet.place_in_line(&waiter.job, waiter.kind, outlook);
        self.wake_for(&waiter, &fleet).await?;
        let placed = Waiter { place: Some(place.clone()), ..(*waiter).clone() };
        Ok(self.table.commit(&[waiter.replace(&placed)]).await?.applied().then_some(place))
    }

    pub(super) fn view(&self, job: &Job, place: Option<Place>, caller: &Caller) -> JobView {
        let state = match (&job.stage, place) {
            (Stage::Queued, Some(Place { position, reason, poll_after, stranded, .. })) => {
                JobState::Queued { position, reason, poll_after, stranded }
            }
            (Stage::Queued, None) => JobState::Queued {
                position: 1,
                reason: "waiting for its caller".into(),
                poll_after: self.policy.poll,
                stranded: false,
            },
            (Stage::Away { url, .. }, _) => JobState::Away { url: url.clone() },
            (Stage::Offered { lease, .. } | Stage::Running { lease }, _) => {
                let mut lease = lease.clone();
                lease.ticket.take_if(|_| job.caller != caller.0);
                JobState::Leased(lease)
            }
            (Stage::Ended { verdict, .. }, _) => {
                JobState::Ended { verdict: verdict.clone(), box_id: job.box_id.clone() }
            }
        };
        JobView {
            job: job.claim.job.clone(),
            kind: job.claim.kind,
            attempts: job.attempts,
            state,
            bucket: self.bucket.clone(),
        }
    }
}

pub(super) fn no_such_job(name: &str) -> Problem {
    Problem::new(format!("there is no job {name:?}"), "`testbed jobs` lists the latest")
}
