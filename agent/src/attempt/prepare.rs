//! Turns what the caller brought into a sandbox that is ready to start.

use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use anyhow::{Context, Result};
use bytes::Bytes;
use secrecy::SecretString;
use testbed_protocol::{FLEET_VARIABLE, Problem, limits};
use testbed_snapshot::Tree;
use tokio::time::timeout;

use super::{Attempt, Job};
use crate::agent::Agent;
use crate::journal::{Answer, Run};
use crate::layers::{Pins, Prepared, Request, Requester};
use crate::sandbox::{Launch, Role, Sandbox, SandboxSpec, Step, WORKSPACE};

/// A job up to its start, or after a restart, a job that has been started.
pub struct Ready {
    pub sandbox: Sandbox,
    pub run: Run,
    pub tree: Arc<Tree>,
    pub _pins: Pins,
}

/// What gives `setup_failed`. Any other error is testbed's own.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Setup(anyhow::Error),
    /// An image, a service or a secret cannot be had.
    #[error(transparent)]
    Need(anyhow::Error),
}

pub struct Preparation<'a> {
    pub agent: &'a Arc<Agent>,
    pub attempt: &'a Attempt,
    pub job: &'a Job,
}

impl Preparation<'_> {
    pub async fn make(&self) -> Result<(Ready, Launch)> {
        let Self { agent, attempt, job } = *self;
        let mut phases = Phases::start();
        let secrets = async { Ok(self.fetch(&job.spec.secrets).await.map_err(Failure::Need)?) };
        let sandbox = async {
            let sandbox = self.sandbox().await?;
            let postgres = &agent.settings.postgres_image;
            let services = attempt.services.start(&agent.sandboxes, &sandbox, &job.spec, postgres);
            let services = services.await.map_err(Failure::Need)?;
            Ok((sandbox, services))
        };
        let (tree, (sandbox, services), mut secrets) =
            tokio::try_join!(self.tree(), sandbox, secrets)?;
        // A grant's DATABASE_URL must not lead a job away from the database that it asked for.
        secrets.retain(|(name, _)| {
            !job.env.named.contains_key(name) && services.iter().all(|(taken, _)| taken != name)
        });
        phases.end("sandbox_and_sync");

        let project = &attempt.assignment.project;
        let request =
            Request { project, tree: &tree, spec: &job.spec, env: &job.env, sandbox: &sandbox };
        let layer = agent.layers.prepare(request, self).await.map_err(Failure::Setup)?;
        phases.end("setup");
        self.lay_out(&sandbox, &tree, &layer).await?;
        phases.end("workspace");

        let Prepared { key, env, steps, pins, lowers } = layer;
        let launch = Launch {
            steps: self.steps(steps),
            env: self.env(&sandbox, env.into_iter().chain(services)),
            secrets,
            tty: job.spec.terminal,
            attached: !attempt.assignment.detached,
        };
        let run = Run {
            sandbox: sandbox.id().clone(),
            artifacts: job.spec.artifacts.clone(),
            pull: job.spec.pull,
            layer: key,
            lowers,
            pins: pins.names(),
            bytes_sent: attempt.bytes_sent.load(Ordering::Relaxed),
            phases_ms: phases.ms,
        };
        Ok((Ready { sandbox, run, tree, _pins: pins }, launch))
    }

    async fn tree(&self) -> Result<Arc<Tree>> {
        let synced = timeout(limits::SYNC_TIMEOUT, self.attempt.tree.wait()).await;
        let too_slow = |_| {
            let limit = humantime::format_duration(limits::SYNC_TIMEOUT);
            Problem::new(
                format!("the worktree did not reach the box in {limit}"),
                "check your network, and see what is sent with `testbed sync --dry-run`",
            )
        };
        Ok(synced.map_err(too_slow)?.clone()?)
    }

    /// The slot's spare if it fits, and else a new one.
    async fn sandbox(&self) -> Result<Sandbox> {
        let Self { agent, attempt, job } = *self;
        let image = match job.spec.image.as_ref().or(agent.settings.image.as_ref()) {
            // By digest, or a spare could be of what the name meant earlier.
            Some(name) => Some(agent.sandboxes.image_digest(name).await.map_err(Failure::Need)?),
            None => None,
        };
        let spec = SandboxSpec { image, memory: agent.slot(attempt.hold().slot)?.memory };
        match agent.spares.take(attempt.hold(), &spec).await? {
            Some(spare) => Ok(spare),
            None => self.fresh(&spec).await,
        }
    }

    async fn lay_out(&self, sandbox: &Sandbox, tree: &Arc<Tree>, layer: &Prepared) -> Result<()> {
        let (tree, upper, lowers) = (tree.clone(), sandbox.upper(WORKSPACE)?, layer.lowers.clone());
        let (overlay, file) = (self.agent.sandboxes.can_mount(), self.attempt.tree_file());
        let staged = self.attempt.chores.spawn_blocking(move || {
            let lowers = match overlay {
                true => tree.stage(&upper, &lowers)?.lowers,
                false => tree.copy_to(&upper).map(|()| lowers)?,
            };
            tree.save(&file).map(|()| lowers)
        });
        sandbox.mount(WORKSPACE, &staged.await?.context("cannot build the workspace")?).await
    }

    fn steps(&self, mut steps: Vec<Step>) -> Vec<Step> {
        let spec = &self.job.spec;
        let before =
            spec.before.iter().map(|script| Step::shell(script, spec.setup.timeout, Role::Prepare));
        steps.extend(before);
        steps.push(Step {
            name: "the command".into(),
            argv: spec.argv.clone(),
            cwd: spec.folder.clone(),
            timeout: spec.timeout.min(limits::LONGEST_TIMEOUT),
            role: Role::Command,
        });
        steps
    }

    /// A later value wins, so what the caller named overrides what testbed provides.
    fn env(
        &self,
        sandbox: &Sandbox,
        provided: impl Iterator<Item = (String, OsString)>,
    ) -> Vec<(String, OsString)> {
        let env = &self.job.env;
        let inherited = env.inherited.clone().into_iter().filter(|_| sandbox.container().is_none());
        let ours = [
            (FLEET_VARIABLE.to_owned(), self.agent.client.endpoint().into()),
            ("TESTBED_JOB".to_owned(), self.attempt.hold().job.as_str().into()),
        ];
        inherited.chain(provided).chain(env.named.clone()).chain(ours).collect()
    }

    async fn fetch(&self, grants: &[String]) -> Result<Vec<(String, SecretString)>> {
        self.agent.secrets.fetch(grants, &self.attempt.assignment.grants).await
    }
}

impl Requester for Preparation<'_> {
    async fn fresh(&self, spec: &SandboxSpec) -> Result<Sandbox> {
        let (journal, hold) = (&self.agent.journal, self.attempt.hold());
        let id = testbed_protocol::SandboxId::random();
        journal.add_sandbox(&id, hold.slot)?;
        if journal.take_sandbox(&id, hold)? != Answer::Applied {
            journal.drop_sandbox(&id)?;
            anyhow::bail!("the job has been stopped");
        }
        self.agent.sandboxes.create(&id, spec).await
    }

    async fn discard(&self, sandbox: Sandbox) -> Result<()> {
        self.agent.spares.remove(sandbox.id()).await
    }

    async fn secrets(&self) -> Result<Vec<(String, SecretString)>> {
        self.fetch(&self.job.spec.setup.secrets).await
    }

    fn show(&self, bytes: Bytes) {
        self.attempt.news.setup_output(bytes);
    }

    fn note(&self, text: &str) {
        self.attempt.news.notice(text);
    }
}

struct Phases {
    since: Instant,
    ms: Vec<(String, u64)>,
}

impl Phases {
    fn start() -> Self {
        Self { since: Instant::now(), ms: Vec::new() }
    }

    fn end(&mut self, name: &str) {
        let since = std::mem::replace(&mut self.since, Instant::now());
        self.ms.push((name.into(), since.elapsed().as_millis() as u64));
    }
}
