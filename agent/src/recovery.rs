//! Reconciles the journal with what really exists, after a start.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use testbed_protocol::SandboxId;

use crate::agent::Agent;
use crate::journal::State;
use crate::retry;
use crate::sandbox::remove_tree;

/// Takes over every unfinished attempt, which needs no Docker, so callers can come back at once.
/// New jobs wait for the sweep that follows.
pub async fn recover(agent: &Arc<Agent>) -> Result<()> {
    let (rows, old_spares) = (agent.journal.unfinished()?, agent.journal.spares()?);
    let owed: Vec<_> = rows.iter().map(|row| agent.folders.attempt(&row.assignment.hold)).collect();
    for entry in fs::read_dir(agent.folders.attempts())? {
        let folder = entry?.path();
        if !owed.contains(&folder) {
            remove_tree(&folder).await?;
        }
    }
    for row in rows.into_iter().filter(|row| row.state != State::Quarantined) {
        agent.attempts.resume(agent, row).await;
    }
    let agent = agent.clone();
    tokio::spawn(async move {
        // While Docker does not answer, this concludes nothing, and the health check decides on jobs.
        retry::forever("remove leftovers", || async {
            let swept = sweep(&agent, &old_spares).await;
            agent.recovered.set(()).ok();
            swept
        })
        .await;
        // Docker finishes a request whose sender has died, perhaps after that sweep has looked.
        for seconds in [2, 10, 30, 120] {
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            sweep(&agent, &[]).await.ok();
        }
    });
    Ok(())
}

/// Removes the earlier agent's spares, and whatever carries the box's label without a row.
async fn sweep(agent: &Agent, old_spares: &[SandboxId]) -> Result<()> {
    // Listed before the journal is read: a row always comes before its sandbox.
    let mut leftovers = agent.sandboxes.list().await?;
    let recorded = agent.journal.all_sandboxes()?;
    leftovers.retain(|id| !recorded.contains(id));
    let removed = join_all(leftovers.iter().chain(old_spares).map(|id| agent.spares.remove(id)));
    removed.await.into_iter().collect()
}
