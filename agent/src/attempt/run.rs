//! Drives an attempt from its admission, or from a restart, to its ending.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use testbed_protocol::api::Ending;
use testbed_protocol::{Outcome, Problem, Verdict};

use super::Attempt;
use super::finish::finish;
use super::prepare::{Failure, Preparation, Ready};
use crate::agent::Agent;
use crate::journal::{Move, Row, Run, State};
use crate::sandbox::{Sandbox, WORKSPACE};

const LIVE: [State; 4] = [State::Admitted, State::Preparing, State::Starting, State::Running];
/// How long the next spare leaves the processor to a job that has just started.
const HEAD_START: Duration = Duration::from_millis(100);

/// Sees a new attempt through.
pub async fn drive(agent: Arc<Agent>, attempt: Arc<Attempt>) {
    let mut ready = None;
    let life = async {
        match start(&agent, &attempt).await {
            Ok(Begun::Running(started)) => watch(&agent, &attempt, ready.insert(*started)).await,
            Ok(Begun::Over(ending)) => ending,
            Err(error) => blame(&agent, &attempt, error).await,
        }
    };
    live(&agent, &attempt, life).await;
    wind_up(&agent, &attempt, ready).await;
}

/// Takes over an attempt of an earlier agent. Once this returns, the attempt's cells say how it
/// stands and it has pinned what it uses; the returned future sees it through.
pub async fn resume(
    agent: Arc<Agent>,
    attempt: Arc<Attempt>,
    row: Row,
) -> impl Future<Output = ()> + Send + use<> {
    if attempt.served_mark().exists() {
        attempt.audience.mark_served();
    }
    if let Some(ending) = row.ending {
        attempt.ending.set(ending).ok();
    }
    let ready = match reattach(&agent, &attempt, row.state, row.run).await {
        Ok(Begun::Running(ready)) => Ok(*ready),
        Ok(Begun::Over(ending)) => Err(ending),
        Err(error) => {
            Err(Ending::Verdict(Outcome::lost(&error.context("the agent restarted")).into()))
        }
    };
    let ready = ready.map_err(|ending| attempt.end(&agent, &LIVE, ending)).ok();
    async move {
        if let Some(ready) = &ready {
            live(&agent, &attempt, watch(&agent, &attempt, ready)).await;
        }
        wind_up(&agent, &attempt, ready).await;
    }
}

enum Begun {
    Running(Box<Ready>),
    /// No command runs for it.
    Over(Ending),
}

fn refused(reason: impl Into<String>, unhealthy: bool) -> Ending {
    Ending::Refused { reason: reason.into(), unhealthy }
}

/// Runs `life` until it gives an ending, or somebody else does.
async fn live(agent: &Agent, attempt: &Attempt, life: impl Future<Output = Ending>) {
    let abandoned = async {
        attempt.audience.abandoned(agent.reattach()).await;
        if !attempt.assignment.detached || attempt.wants_start() {
            attempt.stop(agent, Outcome::Cancelled, libc::SIGTERM);
        }
        std::future::pending().await
    };
    tokio::select! {
        biased;
        _ = attempt.ending.wait() => {}
        ending = life => attempt.end(agent, &LIVE, ending),
        () = abandoned => {}
    }
}

/// `ready` holds the pins, so it goes only after the mounts that need them.
async fn wind_up(agent: &Arc<Agent>, attempt: &Attempt, ready: Option<Ready>) {
    finish(agent, attempt).await;
    agent.attempts.remove(attempt.hold());
    drop(ready);
    if let Some(Ok(tree)) = attempt.tree.get().cloned() {
        let maintained = tokio::task::spawn_blocking(move || tree.maintain()).await;
        if let Ok(Err(error)) = maintained {
            tracing::warn!("cannot renew the seed: {error:#}");
        }
    }
}

async fn start(agent: &Arc<Agent>, attempt: &Attempt) -> Result<Begun> {
    fs::create_dir_all(&attempt.folder)?;
    // The control plane has given their slot to this job, so they are stopped, and waited for.
    for earlier in agent.attempts.before(attempt.hold()) {
        earlier.stop(agent, Outcome::Cancelled, libc::SIGKILL);
        earlier.vacated.wait().await;
    }
    agent.recovered.wait().await;
    if let Some(fault) = agent.fault().await {
        return Ok(Begun::Over(refused(fault, true)));
    }
    let job = attempt.job.wait().await;
    attempt.advance(agent, State::Admitted, Move::Prepare).await?;
    let (ready, launch) = Preparation { agent, attempt, job }.make().await?;
    if job.spec.argv.is_empty() {
        let verdict = verdict(&ready, Outcome::Exited { code: 0 });
        return Ok(Begun::Over(Ending::Verdict(verdict)));
    }
    attempt.advance(agent, State::Preparing, Move::Start(Box::new(ready.run.clone()))).await?;
    ready.sandbox.start(launch).await?;
    // The command runs, so no failure from here on may have the job placed again.
    if let Err(error) = attempt.advance(agent, State::Starting, Move::Run).await {
        tracing::error!("cannot journal a start: {error:#}");
    }
    attempt.running.set(ready.sandbox.clone()).ok();
    Ok(Begun::Running(Box::new(ready)))
}

/// Whose fault it is that a job could not be started.
async fn blame(agent: &Agent, attempt: &Attempt, error: anyhow::Error) -> Ending {
    let outcome = match error.downcast() {
        // Even if it left the box sick: it would do the same to the next.
        Ok(Failure::Setup(error)) => return Ending::Verdict(Outcome::setup_failed(&error).into()),
        Ok(Failure::Need(error)) => Outcome::setup_failed(&error),
        Err(error) => Outcome::lost(&error),
    };
    if attempt.job.get().is_some_and(|job| job.spec.postgres) {
        agent.health.probe_postgres().await;
    }
    match agent.fault().await {
        Some(fault) => refused(fault, true),
        None => Ending::Verdict(outcome.into()),
    }
}

async fn reattach(
    agent: &Agent,
    attempt: &Attempt,
    state: State,
    run: Option<Run>,
) -> Result<Begun> {
    // Its variables were in the old agent's memory alone, so the caller must bring it again.
    let never_started = Begun::Over(refused("the agent restarted", false));
    let Some(run) = run else {
        return Ok(never_started);
    };
    let sandbox = agent.sandboxes.attach(&run.sandbox).await?.context("its sandbox is gone")?;
    if state == State::Starting {
        if !sandbox.started() {
            // The old agent's order may still be on its way: shut the door, then look again.
            sandbox.stop(libc::SIGKILL).await.ok();
            sandbox.wait().await;
            return if sandbox.started() {
                Err(anyhow!("it was cut short"))
            } else {
                Ok(never_started)
            };
        }
        attempt.advance(agent, state, Move::Run).await?;
    }
    attempt.running.set(sandbox.clone()).ok();
    if let Some(ending) = attempt.ending.get() {
        return Ok(Begun::Over(ending.clone()));
    }
    let tree = Arc::new(agent.store.load(&attempt.tree_file())?);
    let _pins = agent.layers.pin(&run.pins);
    if let Err(error) = attempt.services.resume(&agent.sandboxes, &sandbox).await {
        tracing::warn!("cannot serve a running job's Docker socket again: {error:#}");
    }
    Ok(Begun::Running(Box::new(Ready { sandbox, run, tree, _pins })))
}

/// Waits for the command. Its supervisor keeps the deadline, and knows how it ended.
async fn watch(agent: &Agent, attempt: &Attempt, ready: &Ready) -> Ending {
    let sandbox = &ready.sandbox;
    let aside = async {
        tokio::time::sleep(HEAD_START).await;
        agent.spares.renew(attempt.hold().slot, sandbox.spec());
        sandbox.adopt(&attempt.hold().job).await.ok();
        std::future::pending().await
    };
    let ended = tokio::select! {
        ended = sandbox.wait() => ended,
        never = pass_signals(attempt, sandbox) => never,
        never = aside => never,
    };
    // A job's own containers hold the slot's memory until the clean-up.
    if attempt.job.get().is_some_and(|job| !job.spec.postgres && !job.spec.docker) {
        attempt.vacated.set(()).ok();
    }
    agent.spares.renew(attempt.hold().slot, sandbox.spec());
    let mut verdict = verdict(ready, ended.outcome);
    let phases = [("before", ended.prepare), ("command", ended.command)];
    verdict.phases_ms.extend(phases.map(|(name, took)| (name.into(), took.as_millis() as u64)));
    if (ready.run.pull || !ready.run.artifacts.is_empty())
        && !matches!(verdict.outcome, Outcome::Lost { .. })
    {
        match pack_results(attempt, ready).await {
            Ok(()) => verdict.results = true,
            Err(error) => {
                let ended = verdict.outcome.exit_code();
                let error = error.context(format!(
                    "the job ended with status {ended}, but its results cannot be sent"
                ));
                verdict.outcome = Outcome::Lost { problem: Problem::of(&error) };
            }
        }
    }
    Ending::Verdict(verdict)
}

async fn pass_signals<Never>(attempt: &Attempt, sandbox: &Sandbox) -> Never {
    let mut wanted = attempt.signal.subscribe();
    loop {
        let signal = *wanted.borrow_and_update();
        if let Some(signal) = signal {
            sandbox.stop(signal).await.ok();
        }
        wanted.changed().await.expect("the attempt holds the sender");
    }
}

fn verdict(ready: &Ready, outcome: Outcome) -> Verdict {
    Verdict {
        tree: Some(ready.tree.id().to_string()),
        phases_ms: ready.run.phases_ms.clone(),
        layer: ready.run.layer.clone(),
        bytes_sent: ready.run.bytes_sent,
        ..outcome.into()
    }
}

async fn pack_results(attempt: &Attempt, ready: &Ready) -> Result<()> {
    let (tree, run, file) = (ready.tree.clone(), ready.run.clone(), attempt.results_file());
    let workspace = ready.sandbox.outside(WORKSPACE);
    let packed = attempt.chores.spawn_blocking(move || {
        let mut file = BufWriter::new(File::create(file)?);
        tree.pack_results(&workspace, &run.lowers, &run.artifacts, run.pull, &mut file)?;
        Ok(file.flush()?)
    });
    packed.await?
}
