//! What follows an attempt's ending: the report, the bucket, and the clean-up.
//!
//! Each step may be repeated, so a restarted agent simply does them all again.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, stream};
use testbed_protocol::api::{Ending, Report, Reported};
use testbed_protocol::channel::ToCaller;
use testbed_protocol::{Outcome, Output, Stream, Verdict};
use tokio::time::{sleep, timeout};

use super::Attempt;
use crate::agent::Agent;
use crate::journal::{Move, State};
use crate::retry;
use crate::sandbox::remove_tree;

/// How long the caller waits for a silent control plane before it gets the box's own word.
const REPORT_PATIENCE: Duration = Duration::from_secs(3);
/// How long the clean-up leaves the processor to a caller who is about to exit.
const COURTESY: Duration = Duration::from_millis(50);
/// How long a log and results stay on the box while the bucket does not take them.
const STORE_PATIENCE: Duration = Duration::from_mins(60);

pub async fn finish(agent: &Arc<Agent>, attempt: &Attempt) {
    let ending = attempt.ending.wait().await;
    let cleared = async {
        if attempt.vacated.initialized() {
            let farewell = async {
                attempt.last_word.wait().await;
                timeout(COURTESY, attempt.audience.served()).await
            };
            timeout(REPORT_PATIENCE, farewell).await.ok();
        }
        attempt.services.close().await;
        attempt.chores.close();
        attempt.chores.wait().await;
        let cleared = retry::briefly("clean up", || destroy(agent, attempt)).await;
        if cleared.is_err() {
            agent.soiled.set(()).ok();
        }
        attempt.vacated.set(()).ok();
        cleared
    };
    let delivered = async {
        // The report frees the slot, where a service, or a set-up that was cut short, may still run.
        timeout(REPORT_PATIENCE, attempt.vacated.wait()).await.ok();
        deliver(agent, attempt, ending).await;
    };
    let (cleared, ()) = tokio::join!(cleared, delivered);
    let cleared = match cleared {
        Ok(()) => retry::briefly("clean up", || forget(agent, attempt)).await,
        failed => failed,
    };
    let last = cleared.map_or(Move::Quarantine, |()| Move::Finish);
    // If this write fails, the row still owes a clean-up, which the next start makes.
    let written = agent.journal.advance(attempt.hold(), State::Cleaning, last);
    if let Err(error) = written.and_then(|_| agent.journal.prune(attempt.hold())) {
        tracing::error!("cannot journal a clean-up: {error:#}");
    }
}

/// Returns when the control plane, the bucket and the caller have all that they are owed.
async fn deliver(agent: &Agent, attempt: &Attempt, ending: &Ending) {
    let detached = attempt.assignment.detached;
    let verdict = match ending {
        Ending::Verdict(verdict) => Some(verdict),
        Ending::Refused { .. } => None,
    };
    // Nobody is on the clock, and whoever learns the outcome will ask for the log next.
    if let Some(verdict) = verdict.filter(|_| detached) {
        retry::briefly("store the log", || store(agent, attempt, verdict)).await.ok();
    }
    let reported = report(agent, attempt, ending).await;
    // A superseded job may have another attempt, whose log must stand.
    let verdict = verdict.filter(|_| reported == Reported::Accepted);
    if let Some(verdict) = verdict {
        let stored = retry::forever("store the log", || store(agent, attempt, verdict));
        timeout(STORE_PATIENCE, stored).await.ok();
    }
    let awaited = !detached && verdict.is_some_and(|verdict| verdict.outcome != Outcome::Cancelled);
    tokio::select! {
        () = attempt.audience.served() => {}
        () = attempt.audience.abandoned(if awaited { agent.reattach() } else { Duration::ZERO }) => {}
    }
    timeout(agent.reattach(), attempt.audience.unwatched()).await.ok();
    attempt.delivered.set(()).ok();
}

/// Repeats the report until it is answered, and gives the caller its last word on the way.
async fn report(agent: &Agent, attempt: &Attempt, ending: &Ending) -> Reported {
    let own_word = match ending {
        Ending::Verdict(verdict) => ToCaller::Ended(verdict.clone()),
        Ending::Refused { reason, .. } => ToCaller::Released { reason: reason.clone() },
    };
    let call = Report { hold: attempt.hold().clone(), ending: ending.clone() };
    let answered = retry::forever("report", || async { Ok(agent.client.call_once(&call).await?) });
    let impatient = async {
        sleep(REPORT_PATIENCE).await;
        attempt.last_word.set(own_word.clone()).ok();
        std::future::pending().await
    };
    let reported = tokio::select! { reported = answered => reported, never = impatient => never };
    let superseded = ToCaller::Released { reason: "its lease had already ended".into() };
    attempt.last_word.set(if reported == Reported::Accepted { own_word } else { superseded }).ok();
    attempt.reported.set(()).ok();
    reported
}

/// Puts the log and the results in the bucket.
async fn store(agent: &Agent, attempt: &Attempt, verdict: &Verdict) -> Result<()> {
    // The spool goes only after the mark is made, and the mark only with the folder.
    if attempt.stored_mark().exists() || !attempt.folder.exists() {
        return Ok(());
    }
    let job = &attempt.hold().job;
    if verdict.results {
        let packed = tokio::fs::File::open(attempt.results_file()).await?;
        agent.bucket.put_results(job, packed).await?;
    }
    let log = match attempt.running.get() {
        Some(sandbox) => stream::try_unfold(sandbox.output(0), |mut output| async {
            let piece = output.next().await.map_err(std::io::Error::other)?;
            Ok(piece.map(|piece| (piece, output)))
        })
        .left_stream(),
        None => {
            let tail = Some(attempt.news.setup_tail()).filter(|tail| !tail.is_empty());
            stream::iter(tail.map(|tail| Ok(Output::Data(Stream::Stderr, tail)))).right_stream()
        }
    };
    agent.bucket.put_log(job, log).await?;
    std::fs::write(attempt.stored_mark(), "").ok();
    Ok(())
}

/// Removes all but the spool. One sandbox's failure does not spare another.
async fn destroy(agent: &Agent, attempt: &Attempt) -> Result<()> {
    let ids = agent.journal.sandboxes_of(attempt.hold())?;
    let destroyed = futures::future::join_all(ids.iter().map(|id| agent.sandboxes.destroy(id)));
    destroyed.await.into_iter().collect()
}

async fn forget(agent: &Agent, attempt: &Attempt) -> Result<()> {
    for id in agent.journal.sandboxes_of(attempt.hold())? {
        agent.sandboxes.forget(&id).await?;
        agent.journal.drop_sandbox(&id)?;
    }
    remove_tree(&attempt.folder).await
}
