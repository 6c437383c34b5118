//! A job's life: queued, leased and perhaps queued again, then ended. Nothing changes an ended job.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use testbed_protocol::api::{Assignment, Claim, Ending, Grant, Hold, JobSummary, Lease};
use testbed_protocol::{BoxId, Generation, Kind, Outcome, Problem, Ticket, Verdict, limits};

use super::{BoxRecord, Holder, Mark, Waiter, clip};
use crate::Policy;
use crate::table::Record;

/// A job that boxes keep refusing must end some time.
const MOST_LEASES: u32 = 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub claim: Claim,
    pub caller: String,
    pub grants: Vec<Grant>,
    pub stage: Stage,
    pub claimed_at: Timestamp,
    pub started_at: Option<Timestamp>,
    /// The box of its latest lease.
    pub box_id: Option<BoxId>,
    pub leases: u32,
    /// How many boxes began it.
    pub attempts: u32,
    /// The outcome that a cancel asked for, once a box had the job.
    pub stop: Option<Outcome>,
    /// The leases whose reports were accepted, so that a repeated one gets the same answer.
    pub reported: Vec<(BoxId, Hold)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "stage", rename_all = "snake_case")]
pub enum Stage {
    Queued,
    /// Leased, and waiting for its caller to connect.
    Offered {
        lease: Lease,
        expires: Timestamp,
    },
    /// Leased, and pulled by the box.
    Running {
        lease: Lease,
    },
    /// With the fallback, which must be heard from by the deadline.
    Away {
        url: Option<String>,
        deadline: Timestamp,
    },
    Ended {
        verdict: Verdict,
        at: Timestamp,
        kept_until: Timestamp,
    },
}

/// Why a lease ends.
#[derive(Clone, Debug)]
pub enum Release {
    Reported(Ending),
    /// Cancelled before a box pulled it.
    Withdrawn(Outcome),
    Expired,
    Unlocked {
        by: String,
    },
    BoxLost {
        reason: String,
    },
}

impl Record for Job {
    const PARTITION: &'static str = "job";

    fn key(&self) -> String {
        self.claim.job.to_string()
    }

    fn expires(&self) -> Option<Timestamp> {
        match self.stage {
            Stage::Ended { kept_until, .. } => Some(kept_until),
            _ => None,
        }
    }

    fn created(&self) -> Option<Timestamp> {
        Some(self.claimed_at)
    }
}

impl Job {
    pub fn new(mut claim: Claim, caller: String, grants: Vec<Grant>, now: Timestamp) -> Self {
        clip(&mut claim.command, limits::COMMAND_SHOWN_BYTES);
        claim.grants = grants.iter().map(|grant| grant.name.clone()).collect();
        claim.layer.take_if(|key| key.len() > 200);
        Self {
            claim,
            caller,
            grants,
            stage: Stage::Queued,
            claimed_at: now,
            started_at: None,
            box_id: None,
            leases: 0,
            attempts: 0,
            stop: None,
            reported: Vec::new(),
        }
    }

    pub fn lease(&self) -> Option<&Lease> {
        match &self.stage {
            Stage::Offered { lease, .. } | Stage::Running { lease } => Some(lease),
            Stage::Queued | Stage::Away { .. } | Stage::Ended { .. } => None,
        }
    }

    pub fn holds(&self, box_id: &BoxId, hold: &Hold) -> bool {
        self.lease().is_some_and(|lease| lease.box_id == *box_id && lease.hold == *hold)
    }

    pub fn expired(&self, now: Timestamp) -> bool {
        matches!(self.stage, Stage::Offered { expires, .. } if expires <= now)
    }

    pub fn waiter(&self, seen: Timestamp) -> Waiter {
        Waiter {
            job: self.claim.job.clone(),
            kind: self.claim.kind,
            worktree: Mark::of(self.claim.worktree.as_str()),
            project: Mark::of(self.claim.project.as_str()),
            layer: self.claim.layer.as_deref().map(Mark::of),
            since: self.claimed_at,
            seen,
            place: None,
        }
    }

    /// This job and `host` once the one has leased a slot of the other. `None` if the job is not
    /// queued, or the box has no slot for it.
    pub fn leased(
        &self,
        host: &BoxRecord,
        policy: &Policy,
        now: Timestamp,
    ) -> Option<(Self, BoxRecord)> {
        if self.stage != Stage::Queued || host.state.leaving().is_some() {
            return None;
        }
        let (agent, slot) = (host.agent.as_ref()?, host.free_slot(self.claim.kind)?);
        let generation = Generation(slot.generation.0 + 1);
        let hold = Hold { job: self.claim.job.clone(), slot: slot.id, generation };
        let (ticket, expires) = (Ticket::random(), now + policy.connect_within);
        let assignment = Assignment {
            hold: hold.clone(),
            ticket: ticket.digest(),
            project: self.claim.project.clone(),
            detached: self.claim.detached,
            grants: self.grants.clone(),
            pulled: false,
            cancel: false,
        };
        let lease = Lease {
            box_id: host.id.clone(),
            hold,
            address: agent.address,
            certificate: agent.certificate,
            ticket: Some(ticket),
        };
        let (mut host, waiter) = (host.clone(), self.waiter(now));
        host.fill(Holder { assignment, worktree: waiter.worktree, expires }, &waiter, now);
        let job = Self {
            stage: Stage::Offered { lease, expires },
            box_id: Some(host.id.clone()),
            leases: self.leases + 1,
            ..self.clone()
        };
        Some((job, host))
    }

    /// The job once its lease has ended, and its waiter if it is to be placed again.
    /// `None` if `why` cannot end the lease that it has.
    pub fn released(
        &self,
        why: &Release,
        policy: &Policy,
        now: Timestamp,
    ) -> Option<(Self, Option<Waiter>)> {
        let lease = self.lease()?;
        let (box_id, running) = (&lease.box_id, matches!(self.stage, Stage::Running { .. }));
        let mut job = self.clone();
        if let Release::Reported(_) = why {
            job.reported.push((box_id.clone(), lease.hold.clone()));
        }
        // A silent waiter is passed over until its caller shows, by a poll, that it is still there.
        let silent = now - policy.waiter_silent_after;
        let (trouble, wait_again) = match why {
            Release::Withdrawn(_) if running => return None,
            Release::Expired if !self.expired(now) => return None,
            Release::Withdrawn(outcome) => {
                return Some((job.ended(outcome.clone().into(), policy, now), None));
            }
            Release::Reported(Ending::Verdict(verdict)) => {
                let mut verdict = verdict.clone();
                if let (Outcome::Cancelled, Some(asked)) = (&verdict.outcome, &self.stop) {
                    verdict.outcome = asked.clone();
                }
                return Some((job.ended(verdict, policy, now), None));
            }
            Release::Reported(Ending::Refused { reason, .. }) => {
                job.attempts -= u32::from(running);
                (format!("box {box_id} refused the job: {reason}"), Some(now))
            }
            Release::Expired => (format!("nobody connected to box {box_id} in time"), Some(silent)),
            Release::Unlocked { by } => {
                (format!("{by} unlocked the job's slot on box {box_id}"), None)
            }
            Release::BoxLost { reason } => {
                let retry =
                    self.claim.kind == Kind::Light && !self.claim.detached && self.attempts < 2;
                (format!("box {box_id} was lost: {reason}"), (retry || !running).then_some(silent))
            }
        };
        let may_wait = self.stop.is_none() && self.leases < MOST_LEASES;
        if may_wait && let Some(seen) = wait_again {
            let job = Self { stage: Stage::Queued, started_at: None, ..job };
            let waiter = job.waiter(seen);
            return Some((job, Some(waiter)));
        }
        let problem = Problem::new(trouble, "run it again; `testbed status` shows the fleet");
        let outcome = self.stop.clone().unwrap_or(Outcome::Lost { problem });
        Some((job.ended(outcome.into(), policy, now), None))
    }

    pub fn ended(self, mut verdict: Verdict, policy: &Policy, now: Timestamp) -> Self {
        bound(&mut verdict.outcome);
        verdict.phases_ms.truncate(32);
        Self { stage: Stage::Ended { verdict, at: now, kept_until: now + policy.history }, ..self }
    }

    /// The job once somebody has asked its box to stop it.
    pub fn stopping(&self, mut outcome: Outcome) -> Self {
        bound(&mut outcome);
        Self { stop: Some(outcome), ..self.clone() }
    }

    pub fn summary(&self) -> JobSummary {
        let ended = match &self.stage {
            Stage::Ended { verdict, at, .. } => Some((*at, verdict.outcome.clone())),
            _ => None,
        };
        let (ended_at, outcome) = ended.unzip();
        JobSummary {
            job: self.claim.job.clone(),
            kind: self.claim.kind,
            project: self.claim.project.clone(),
            caller: self.caller.clone(),
            command: self.claim.command.clone(),
            box_id: self.box_id.clone(),
            claimed_at: self.claimed_at,
            started_at: self.started_at,
            ended_at,
            outcome,
        }
    }
}

fn bound(outcome: &mut Outcome) {
    if let Outcome::Lost { problem } | Outcome::SetupFailed { problem } = outcome {
        clip(&mut problem.message, 4000);
        problem.hint.iter_mut().for_each(|hint| clip(hint, 1000));
    }
}
