//! Takes one job from its claim to its end: through the queue, over broken connections, and from
//! one box to another.
//!
//! The API says where the job stands, and the box is asked first, so an outage of the control plane
//! ends no job. Whenever the driver gives up, it gives the slot back and the outcome is `lost`.

mod lease;

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use testbed_protocol::api::{JobState, JobView, Poll};
use testbed_protocol::{BoxId, Kind, Outcome, Problem, Verdict};
use tokio::time::sleep;

use super::ending::Ended;
use super::input::Input;
use super::plan::Part;
use super::session::Attempt;
use super::{Run, stored, tree};
use crate::fallback::Liaison;
use crate::fleet::Target;
use crate::interrupt::{self, unless_signalled};
use crate::ui::{Meter, text};

pub struct Driver<'a> {
    run: &'a Run,
    part: Part,
    view: JobView,
    input: Input,
    attempt: Option<Attempt>,
    /// The API's count of attempts when the present lease was new.
    attempts_before: u32,
    attempts: u32,
    queued: Duration,
    /// The last box that never answered while others did.
    unreachable: Option<BoxId>,
}

/// How the driver is done with a job.
enum Done {
    Ended(Verdict),
    Left,
    Interrupted,
}

impl<'a> Driver<'a> {
    pub fn new(run: &'a Run, part: Part, view: JobView) -> Self {
        let plan = &run.plan;
        Self {
            input: Input::new(!plan.detached && part.shard.is_none()),
            run,
            part,
            view,
            attempt: None,
            attempts_before: 0,
            attempts: 0,
            queued: Duration::ZERO,
            unreachable: None,
        }
    }

    /// `None` for a detached job that has started.
    pub async fn drive(mut self) -> Option<Ended> {
        let claimed = self.run.began.elapsed();
        let verdict = match self.pursue().await {
            Ok(Done::Ended(verdict)) => verdict,
            Ok(Done::Left) => return None,
            Ok(Done::Interrupted) => {
                self.run.withdraw(&self.part.job, None).await;
                Outcome::Cancelled.into()
            }
            Err(error) => {
                let problem = Problem::of(&error);
                self.run.withdraw(&self.part.job, Some(problem)).await;
                Outcome::lost(&error).into()
            }
        };
        let (box_id, results) = self.attempt.map(|last| (last.lease.box_id, last.results)).unzip();
        let scan = tree::scanned(&self.run.scan).map(|scanned| scanned.took);
        Some(Ended {
            part: self.part,
            kind: self.view.kind,
            box_id,
            attempts: self.attempts,
            verdict,
            results: results.flatten(),
            bucket: self.view.bucket,
            phases: vec![
                ("scan", scan.unwrap_or_default()),
                ("claim", claimed),
                ("queue", self.queued),
                ("total", self.run.began.elapsed()),
            ],
        })
    }

    async fn pursue(&mut self) -> Result<Done> {
        loop {
            let done = match self.view.state.clone() {
                _ if interrupt::signal().is_some() => Some(Done::Interrupted),
                JobState::Queued { .. } => {
                    self.check_retry()?;
                    let waited = unless_signalled(self.wait_in_queue()).await;
                    waited.transpose()?;
                    None
                }
                JobState::Away { .. } if self.run.plan.detached => Some(Done::Left),
                JobState::Away { .. } => {
                    self.attempts = self.view.attempts;
                    let followed =
                        unless_signalled(self.run.fleet.until_ended(&mut self.view)).await;
                    followed.transpose()?;
                    None
                }
                JobState::Leased(lease) => self.use_lease(lease).await?,
                JobState::Ended { verdict, .. } => {
                    let caught_up = unless_signalled(self.catch_up(&verdict)).await;
                    caught_up.transpose()?.map(|()| Done::Ended(verdict))
                }
            };
            if let Some(done) = done {
                return Ok(done);
            }
        }
    }

    /// Asks where the job stands. While the API is silent, its last answer stands.
    async fn poll(&mut self) -> Result<()> {
        let job = self.part.job.clone();
        if let Some(view) = self.run.fleet.ask_again(&Poll { job }).await? {
            self.view = view;
        }
        Ok(())
    }

    async fn wait_in_queue(&mut self) -> Result<()> {
        let (since, before) = (Instant::now(), self.queued);
        let (kind, limit) = (self.view.kind, self.run.plan.queue_timeout);
        let (mut meter, mut liaison) = (Meter::after(Duration::ZERO), Liaison::default());
        while let JobState::Queued { position, reason, poll_after, stranded } = &self.view.state {
            self.queued = before + since.elapsed();
            let Some(left) = limit.checked_sub(self.queued) else {
                bail!(no_slot(kind, limit, reason, &self.run.fleet.target));
            };
            let part = &self.part;
            meter
                .show(&format!("{kind} {part} is number {position} in the queue ({reason})"), None);
            let Run { fleet, plan, .. } = self.run;
            if *stranded && fleet.target != Target::Local {
                liaison.offer(&fleet.client, &part.job, &plan.fallback).await;
            }
            tokio::select! {
                () = sleep(left.min(*poll_after)) => self.poll().await?,
                Err(problem) = self.run.scan.clone() => bail!(problem),
            }
        }
        self.queued = before + since.elapsed();
        Ok(())
    }

    /// The job ended while we were away from its box: the rest of its output is in the bucket.
    async fn catch_up(&mut self, verdict: &Verdict) -> Result<()> {
        match &mut self.attempt {
            // The log of a job that never started holds set-up's output, which has been shown.
            Some(attempt) if !self.run.plan.detached && verdict.tree.is_some() => {
                let bucket = self.run.fleet.bucket(&self.view.bucket)?;
                stored::replay(&bucket, &self.part.job, &mut attempt.sink).await
            }
            _ => Ok(()),
        }
    }
}

fn no_slot(kind: Kind, waited: Duration, reason: &str, target: &Target) -> Problem {
    let more = match (target, kind) {
        (Target::Local, _) => format!("add boxes with `testbed local up --{kind} MIN:MAX`"),
        (Target::Stack(_), Kind::Heavy) => "raise HeavyMax".to_owned(),
        (Target::Stack(_), Kind::Light) => "raise LightMax".to_owned(),
    };
    Problem::new(
        format!("no {kind} slot became free in {} ({reason})", text::duration(waited)),
        format!("see who holds them with `testbed status`, or {more}"),
    )
}
