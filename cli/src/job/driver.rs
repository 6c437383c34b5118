//! Takes one job from its claim to its end: through the queue, over broken connections, and from
//! one box to another.
//!
//! The API says where the job stands, and the box is asked first, so an outage of the control plane
//! ends no job. Whenever the driver gives up, it gives the slot back and the outcome is `lost`.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use testbed_protocol::api::{JobState, JobView, Lease, Poll};
use testbed_protocol::{Kind, Outcome, Problem, Verdict, limits};
use tokio::time::sleep;

use super::ending::Ended;
use super::input::Input;
use super::output::Sink;
use super::plan::Part;
use super::session::{self, Attempt, Parting, Stage};
use super::{Run, stored, tree};
use crate::backoff::Backoff;
use crate::fallback::Liaison;
use crate::fleet::Target;
use crate::interrupt::{self, unless_signalled};
use crate::ui::{self, Meter, text};

/// How long a box that has never answered is tried: enough for its agent to restart.
const FIRST_CONTACT: Duration = Duration::from_secs(8);
/// How often a box is tried again for a job that has ended. It still has all of the output, where
/// the bucket has only a head and a tail.
const TRIES_AFTER_THE_END: u32 = 3;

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
        let (box_id, results) = self
            .attempt
            .map(|last| (last.lease.box_id, last.results))
            .unzip();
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
        while let JobState::Queued {
            position,
            reason,
            poll_after,
            stranded,
        } = &self.view.state
        {
            self.queued = before + since.elapsed();
            let Some(left) = limit.checked_sub(self.queued) else {
                bail!(no_slot(kind, limit, reason, &self.run.fleet.target));
            };
            let part = &self.part;
            meter.show(
                &format!("{kind} {part} is number {position} in the queue ({reason})"),
                None,
            );
            let Run { fleet, plan, .. } = self.run;
            if *stranded && fleet.target != Target::Local {
                liaison
                    .offer(&fleet.client, &part.job, &plan.fallback)
                    .await;
            }
            tokio::select! {
                () = sleep(left.min(*poll_after)) => self.poll().await?,
                Err(problem) = self.run.scan.clone() => bail!(problem),
            }
        }
        self.queued = before + since.elapsed();
        Ok(())
    }

    /// A job that had started and needs a new slot has lost its box.
    fn check_retry(&mut self) -> Result<()> {
        let Some(lost) = self
            .attempt
            .as_mut()
            .filter(|last| last.stage == Stage::Started)
        else {
            return Ok(());
        };
        let (part, box_id) = (&self.part, &lost.lease.box_id);
        if self.view.attempts <= self.attempts_before {
            bail!("{box_id} gave the job back after it had started");
        }
        if self.input.is_consumed() {
            bail!(Problem::new(
                format!("{box_id} was lost after the job had read from stdin"),
                "its input cannot be given twice, so run it again",
            ));
        }
        lost.sink.flush();
        ui::warn(format!(
            "{part} lost its box {box_id}, and starts again on another"
        ));
        self.attempt = None;
        Ok(())
    }

    /// `None` once the job stands somewhere else.
    async fn use_lease(&mut self, lease: Lease) -> Result<Option<Done>> {
        self.check_retry()?;
        if self.attempts == 0 || self.view.attempts > self.attempts_before {
            self.attempts += 1;
        }
        self.attempts_before = self.view.attempts;
        ui::note(format!(
            "{} {} on {}",
            self.view.kind, self.part, lease.box_id
        ));
        self.attempt = Some(Attempt {
            lease: lease.clone(),
            stage: Stage::Unmet,
            sink: Sink::new(&self.part),
            results: None,
        });

        let (mut backoff, mut tries_left) = (Backoff::new(), TRIES_AFTER_THE_END);
        loop {
            let attempt = self.attempt.as_mut().expect("it was just made");
            let parting = session::attend(self.run, &self.part, attempt, &mut self.input).await?;
            let (problem, patience) = match parting {
                Parting::Ended(verdict) => return Ok(Some(Done::Ended(verdict))),
                Parting::Left => return Ok(Some(Done::Left)),
                Parting::Interrupted => return Ok(Some(Done::Interrupted)),
                Parting::Released(reason) => return self.await_release(&lease, &reason).await,
                Parting::Rejected(problem) => (problem, Duration::ZERO),
                Parting::Unreachable(problem) if attempt.stage == Stage::Unmet => {
                    (problem, FIRST_CONTACT)
                }
                Parting::Unanswered(problem) if attempt.stage == Stage::Unmet => {
                    (problem, limits::CHANNEL_SILENCE)
                }
                Parting::Unreachable(problem) | Parting::Unanswered(problem) => {
                    (problem, limits::REATTACH)
                }
                Parting::Broken(problem) => {
                    ui::note(format!("{problem}; reconnecting"));
                    (backoff, tries_left) = (Backoff::new(), TRIES_AFTER_THE_END);
                    backoff.pause().await;
                    continue;
                }
            };
            let is_hopeless = backoff.elapsed() >= patience;
            if self.still_holds(&lease, &backoff).await? {
                ensure!(!is_hopeless, problem);
                continue;
            }
            let has_ended = matches!(&self.view.state, JobState::Ended { verdict, .. } if stored::has_log(verdict));
            if !has_ended || is_hopeless || tries_left == 0 {
                return Ok(None);
            }
            tries_left -= 1;
        }
    }

    /// The box's word can arrive before the API has its report.
    async fn await_release(&mut self, lease: &Lease, reason: &str) -> Result<Option<Done>> {
        ui::note(format!("{} gave up {}: {reason}", lease.box_id, self.part));
        let backoff = Backoff::new();
        while self.still_holds(lease, &backoff).await? {
            if backoff.elapsed() > limits::REATTACH {
                bail!("{} gave up the job: {reason}", lease.box_id);
            }
        }
        Ok(None)
    }

    /// Pauses, and asks whether the lease is still the job's. A signal makes it a no.
    async fn still_holds(&mut self, lease: &Lease, backoff: &Backoff) -> Result<bool> {
        let asked = unless_signalled(async {
            backoff.pause().await;
            self.poll().await
        });
        if asked.await.transpose()?.is_none() {
            return Ok(false);
        }
        let JobState::Leased(now) = &self.view.state else {
            return Ok(false);
        };
        let is_same = (&now.box_id, &now.hold) == (&lease.box_id, &lease.hold);
        if let Some(attempt) = self.attempt.as_mut().filter(|_| is_same) {
            // An agent that restarts may listen on another port.
            attempt.lease = now.clone();
        }
        Ok(is_same)
    }

    /// The job ended while we were away from its box: the rest of its output is in the bucket.
    async fn catch_up(&mut self, verdict: &Verdict) -> Result<()> {
        match &mut self.attempt {
            Some(attempt) if !self.run.plan.detached && stored::has_log(verdict) => {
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
        format!(
            "no {kind} slot became free in {} ({reason})",
            text::duration(waited)
        ),
        format!("see who holds them with `testbed status`, or {more}"),
    )
}
