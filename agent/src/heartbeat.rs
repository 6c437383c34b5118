//! Tells the control plane how the box is, and obeys its answer.
//!
//! A job is stopped only on an explicit word. While the control plane is silent, jobs run on.

use std::sync::Arc;

use anyhow::Result;
use testbed_protocol::Outcome;
use testbed_protocol::api::{Heartbeat, Orders};
use testbed_protocol::client::CallError;

use crate::agent::Agent;

const LAYERS_NAMED: usize = 32;

pub async fn beat_forever(agent: Arc<Agent>) -> std::convert::Infallible {
    loop {
        if let Err(error) = beat(&agent).await {
            tracing::warn!("a heartbeat failed: {error:#}");
        }
        tokio::time::sleep(agent.registered.heartbeat).await;
    }
}

async fn beat(agent: &Arc<Agent>) -> Result<()> {
    let attempts = agent.attempts.all();
    let unreported = attempts.iter().filter(|attempt| !attempt.reported.initialized());
    let heartbeat = Heartbeat {
        vitals: agent.vitals(),
        holds: unreported.map(|attempt| attempt.hold().clone()).collect(),
        layers: agent.layers.keys().into_iter().take(LAYERS_NAMED).collect(),
    };
    drop(attempts);
    match agent.client.call(&heartbeat).await {
        Ok(orders) => obey(agent, orders),
        // The table does not know this box, as after a restore.
        Err(CallError::Refused(_)) => Ok(agent.client.call(&agent.registration).await.map(drop)?),
        Err(silent) => Err(silent.into()),
    }
}

fn obey(agent: &Arc<Agent>, Orders { assignments, refused }: Orders) -> Result<()> {
    for attempt in refused.iter().filter_map(|hold| agent.attempts.get(hold)) {
        attempt.stop(agent, Outcome::Cancelled, libc::SIGKILL);
    }
    agent.door.expect(assignments.clone());
    // A pulled lease never expires, so one whose reply was lost needs an attempt to end it.
    for assignment in assignments.into_iter().filter(|assignment| assignment.pulled) {
        let cancel = assignment.cancel;
        if let Some(attempt) = agent.attempts.admit(agent, assignment)?.filter(|_| cancel) {
            attempt.stop(agent, Outcome::Cancelled, libc::SIGTERM);
        }
    }
    Ok(())
}
