//! A job under one lease: when to connect again, when to ask the API, and when to give up.
//!
//! A command that has started is started again only if the control plane counts that as a retry.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use testbed_protocol::api::{JobState, Lease};
use testbed_protocol::backoff::Backoff;
use testbed_protocol::{Problem, limits};

use super::{Done, Driver};
use crate::fleet::Target;
use crate::interrupt::unless_signalled;
use crate::job::output::Sink;
use crate::job::session::{self, Attempt, Parting, Stage};
use crate::job::stored;
use crate::ui;

/// How long a box that has never answered is tried: enough for its agent to restart.
const FIRST_CONTACT: Duration = Duration::from_secs(8);
/// How often a box is tried again for a job that has ended. It still has all of the output, where
/// the bucket has only a head and a tail.
const TRIES_AFTER_THE_END: u32 = 5;

impl Driver<'_> {
    /// A job that had started and needs a new slot has lost its box.
    pub(super) fn check_retry(&mut self) -> Result<()> {
        let Some(lost) = self.attempt.as_mut().filter(|last| last.stage == Stage::Started) else {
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
        ui::warn(format!("{part} lost its box {box_id}, and starts again on another"));
        self.attempt = None;
        Ok(())
    }

    /// `None` once the job stands somewhere else.
    pub(super) async fn use_lease(&mut self, lease: Lease) -> Result<Option<Done>> {
        self.check_retry()?;
        if self.attempts == 0 || self.view.attempts > self.attempts_before {
            self.attempts += 1;
        }
        self.attempts_before = self.view.attempts;
        ui::note(format!("{} {} on {}", self.view.kind, self.part, lease.box_id));
        self.attempt = Some(Attempt {
            lease: lease.clone(),
            stage: Stage::Unmet,
            sink: Sink::new(&self.part),
            results: None,
        });

        let (mut backoff, mut tries_left) = (Backoff::polling(), TRIES_AFTER_THE_END);
        let mut awaits_expiry = false;
        loop {
            let attempt = self.attempt.as_mut().expect("it was just made");
            let (before, opened) = ((attempt.stage, attempt.sink.cursor), Instant::now());
            let parting = session::attend(self.run, &self.part, attempt, &mut self.input).await?;
            // Only a connection that was of use renews our patience, or a fault could repeat for ever.
            let was_useful = before != (attempt.stage, attempt.sink.cursor)
                || opened.elapsed() > limits::CHANNEL_PING;
            let is_first_contact = attempt.stage == Stage::Unmet && !awaits_expiry;
            let is_rejected = matches!(parting, Parting::Rejected(_));
            let (problem, patience) = match parting {
                Parting::Ended(verdict) => return Ok(Some(Done::Ended(verdict))),
                Parting::Left => return Ok(Some(Done::Left)),
                Parting::Interrupted => return Ok(Some(Done::Interrupted)),
                Parting::Released(reason) => return self.await_release(&lease, &reason).await,
                Parting::Rejected(problem) => (problem, Duration::ZERO),
                Parting::Unreachable(problem) if is_first_contact => (problem, FIRST_CONTACT),
                Parting::Unanswered(problem) if is_first_contact => {
                    (problem, limits::CHANNEL_SILENCE)
                }
                Parting::Broken(problem) if was_useful => {
                    ui::note(format!("{problem}; reconnecting"));
                    (backoff, tries_left) = (Backoff::polling(), TRIES_AFTER_THE_END);
                    backoff.pause().await;
                    continue;
                }
                Parting::Unreachable(problem)
                | Parting::Unanswered(problem)
                | Parting::Broken(problem) => (problem, limits::REATTACH),
            };
            let is_hopeless = backoff.elapsed() >= patience;
            if self.still_holds(&lease, &mut backoff).await? {
                if is_hopeless {
                    awaits_expiry = is_first_contact && !is_rejected && self.blames(&lease).await;
                    ensure!(awaits_expiry, problem);
                }
                continue;
            }
            let has_ended = matches!(&self.view.state, JobState::Ended { verdict, .. } if stored::has_log(verdict));
            if !has_ended || is_hopeless || tries_left == 0 {
                return Ok(None);
            }
            tries_left -= 1;
        }
    }

    /// Whether a box that has never answered is at fault, and not our path to the fleet. The job is
    /// then placed again when its lease expires. If that brings the same box, waiting did not help.
    async fn blames(&mut self, lease: &Lease) -> bool {
        let box_id = &lease.box_id;
        if self.unreachable.replace(box_id.clone()).as_ref() == Some(box_id) {
            return false;
        }
        let reached = unless_signalled(self.run.fleet.reaches_another_box(box_id)).await;
        if reached == Some(true) {
            let part = &self.part;
            ui::note(format!(
                "{box_id} does not answer; {part} moves when its lease there expires"
            ));
        }
        // After a signal the job ends as cancelled, and not for this.
        reached.unwrap_or(true)
    }

    /// The box's word can arrive before the API has its report.
    async fn await_release(&mut self, lease: &Lease, reason: &str) -> Result<Option<Done>> {
        ui::note(format!("{} gave up {}: {reason}", lease.box_id, self.part));
        let mut backoff = Backoff::polling();
        while self.still_holds(lease, &mut backoff).await? {
            if backoff.elapsed() > limits::REATTACH {
                bail!("{} gave up the job: {reason}", lease.box_id);
            }
        }
        Ok(None)
    }

    /// Pauses, and asks whether the lease is still the job's. A signal makes it a no.
    async fn still_holds(&mut self, lease: &Lease, backoff: &mut Backoff) -> Result<bool> {
        let ask = async {
            backoff.pause().await;
            self.poll().await
        };
        let asked = unless_signalled(ask).await;
        let has_started = self.attempt.as_ref().is_some_and(|last| last.stage == Stage::Started);
        match asked {
            None => return Ok(false),
            // Credentials can expire while a laptop sleeps, and the box asks only for the ticket.
            Some(Err(_)) if has_started && self.run.fleet.target != Target::Local => {}
            Some(polled) => polled?,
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
}
