//! `testbed cancel`: asks for the stop, and returns when the job has ended.

use std::time::Duration;

use anyhow::{Result, bail};
use futures::future::try_join_all;
use testbed_protocol::api::{Cancel, JobState, JobView, Lease};
use testbed_protocol::channel::{Role, ToBox};
use testbed_protocol::{JobId, Outcome, Problem, limits};

use crate::context::Context;
use crate::fleet::Fleet;
use crate::job::link::Link;
use crate::job::record::{JobArg, Named};
use crate::{fallback, ui};

/// A box hears of a cancel with its next heartbeat at the latest, and then grants the grace period.
const PATIENCE: Duration = limits::STOP_GRACE.saturating_mul(6);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job: JobArg,
}

pub async fn run(context: &Context, args: Args) -> Result<u8> {
    let run = Named::find(context, &args.job).await?;
    let stops = run.parts.iter().map(|part| stop(&run.fleet, &part.job, PATIENCE));
    for JobView { job, state, .. } in try_join_all(stops).await? {
        match state {
            JobState::Ended { verdict, .. } => ui::note(match verdict.outcome {
                Outcome::Cancelled => format!("job {job} is cancelled"),
                other => format!("job {job} had already ended ({})", other.name()),
            }),
            _ => bail!(Problem::new(
                format!("job {job} has been told to stop, and its box has not answered"),
                "`testbed status` shows its slot, and `testbed unlock BOX SLOT` frees it",
            )),
        }
    }
    Ok(0)
}

/// Cancels a job, and says where it stands once it has ended or `patience` has run out.
pub async fn stop(fleet: &Fleet, job: &JobId, patience: Duration) -> Result<JobView> {
    let (job, problem) = (job.clone(), None);
    let mut view = fleet.call(&Cancel { job, problem }).await?;
    fallback::stop(&fleet.client, &view).await;
    let state = view.state.clone();
    let stopping = async { tokio::join!(nudge(&state), fleet.until_ended(&mut view)).1 };
    tokio::time::timeout(patience, stopping).await.unwrap_or(Ok(()))?;
    Ok(view)
}

/// The job's own caller can tell the box directly, which spares the wait for a heartbeat.
async fn nudge(state: &JobState) {
    if let JobState::Leased(lease @ Lease { ticket: Some(ticket), .. }) = state
        && let Ok(link) = Link::open(lease, ticket, Role::Watcher, 0).await
    {
        link.close_with(ToBox::Cancel { signal: libc::SIGTERM }).await;
    }
}
