//! The attempts that are not done yet.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use testbed_protocol::api::{Assignment, Ending, Hold, Report};

use super::{Attempt, run};
use crate::agent::Agent;
use crate::journal::{Answer, Row};

#[derive(Default)]
pub struct Attempts(Mutex<HashMap<Hold, Arc<Attempt>>>);

impl Attempts {
    /// The attempt for a lease that has been pulled. `None` if the journal has seen it end, or has
    /// seen a later one on its slot.
    pub fn admit(
        &self,
        agent: &Arc<Agent>,
        assignment: Assignment,
    ) -> Result<Option<Arc<Attempt>>> {
        let mut attempts = self.0.lock();
        if let Some(known) = attempts.get(&assignment.hold) {
            return Ok(Some(known.clone()));
        }
        let give_back = |error: &anyhow::Error| {
            let ending = Ending::Refused { reason: format!("{error:#}"), unhealthy: true };
            let (client, hold) = (agent.client.clone(), assignment.hold.clone());
            tokio::spawn(async move { client.call(&Report { hold, ending }).await });
        };
        if agent.journal.admit(&assignment).inspect_err(give_back)? != Answer::Applied {
            return Ok(None);
        }
        let attempt = Attempt::new(agent, assignment);
        attempts.insert(attempt.hold().clone(), attempt.clone());
        tokio::spawn(run::drive(agent.clone(), attempt.clone()));
        Ok(Some(attempt))
    }

    /// Takes over an attempt that an earlier agent left unfinished.
    pub async fn resume(&self, agent: &Arc<Agent>, row: Row) {
        let attempt = Attempt::new(agent, row.assignment.clone());
        self.0.lock().insert(attempt.hold().clone(), attempt.clone());
        tokio::spawn(run::resume(agent.clone(), attempt, row).await);
    }

    pub fn get(&self, hold: &Hold) -> Option<Arc<Attempt>> {
        self.0.lock().get(hold).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Attempt>> {
        self.0.lock().values().cloned().collect()
    }

    /// Those that had the slot before `hold`.
    pub(super) fn before(&self, hold: &Hold) -> Vec<Arc<Attempt>> {
        let mut all = self.all();
        all.retain(|other| {
            other.hold().slot == hold.slot && other.hold().generation < hold.generation
        });
        all
    }

    pub(super) fn remove(&self, hold: &Hold) {
        self.0.lock().remove(hold);
    }
}
