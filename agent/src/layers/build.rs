//! Runs a recipe in fresh sandboxes. What it made is kept only after its last process has died and every
//! check has passed.

use anyhow::{Context, Result, ensure};
use testbed_protocol::limits::MIB;
use testbed_protocol::{Outcome, Output, Problem};
use tokio::task::{block_in_place, spawn_blocking};

use super::builder::{Builder, Secrets, homes};
use super::recipe::{Recipe, variable};
use super::shelf::Pin;
use super::{Layers, Requester, inspect, store};
use crate::sandbox::{HOME, Launch, Role, Sandbox, Step, WORKSPACE, remove_tree};

impl<R: Requester> Builder<'_, R> {
    pub async fn build(&self, recipe: &Recipe<'_>, key: &str) -> Result<Pin> {
        let Layers { shelf, store, sandboxes, .. } = self.layers;
        self.requester.note(&recipe.title);
        let secrets = match recipe.uses_secrets {
            true => self.secrets.get_or_try_init(|| self.requester.secrets()).await?.clone(),
            false => Vec::new(),
        };
        if recipe.uses_store {
            self.fetch(recipe, &secrets).await?;
        }
        let scope = store::scope(&self.request);
        let generations = if recipe.uses_store { store.current(&scope) } else { Vec::new() };
        let sandbox = self.sandbox(recipe, &generations).await?;
        let step = recipe.step(&self.request, Role::Command);
        let outcome = self.run(&sandbox, recipe, step, &secrets).await?;
        if outcome != (Outcome::Exited { code: 0 }) {
            self.discard(sandbox).await;
            return Err(failure(recipe, outcome).into());
        }

        let draft = shelf.draft()?;
        let made = draft.path().to_owned();
        sandbox.take(WORKSPACE, &made.join(WORKSPACE)).await?;
        if sandbox.container().is_some() {
            sandbox.take(HOME, &made.join(HOME)).await?;
        }
        if recipe.uses_store {
            let written = shelf.draft()?;
            let written = written.path().join(store::MOUNT);
            sandbox.take(store::MOUNT, &written).await?;
            store::move_links(&written, &made.join(store::MOUNT), sandboxes.owner())?;
        }
        self.discard(sandbox).await;

        // Hooks that an install script wrote there would show through the job's own repository.
        remove_tree(&made.join(WORKSPACE).join(".git")).await?;
        let inputs = recipe.inputs.iter().flat_map(|inputs| inputs.iter());
        let inputs = inputs.map(|(path, input)| (path.to_owned(), input.hash)).collect();
        let inspect = move || {
            inspect::remove_inputs(&made.join(WORKSPACE), inputs)?;
            inspect::refuse_secrets(&made, &secrets)
        };
        spawn_blocking(inspect).await??;
        shelf.commit(draft, key)
    }

    /// Adds the recipe's packages to the shared store. This sandbox runs no package's code.
    async fn fetch(&self, recipe: &Recipe<'_>, secrets: &Secrets) -> Result<()> {
        let Layers { store, sandboxes, .. } = self.layers;
        if store.is_busy() {
            self.requester.note("waiting for another job that is filling the pnpm store");
        }
        let scope = store::scope(&self.request);
        let writer = store.writer(&scope).await;
        let below = store.current(&scope);
        let sandbox = self.sandbox(recipe, &below).await?;
        let mut step = recipe.step(&self.request, Role::Command);
        step.argv.push("fetch".into());
        let outcome = self.run(&sandbox, recipe, step, secrets).await?;

        let (draft, dropped) = (store.shelf().draft()?, store.shelf().draft()?);
        let fetched = draft.path().join(store::MOUNT);
        sandbox.take(store::MOUNT, &fetched).await?;
        self.discard(sandbox).await;
        match outcome {
            Outcome::Exited { code: 0 } => {}
            // Perhaps it needed the project's pnpmfile. The install has that, and the last word.
            Outcome::Exited { .. } => {
                self.requester.note("could not fill the shared pnpm store; installing without it");
                return Ok(());
            }
            other => return Err(failure(recipe, other).into()),
        }
        store::move_links(&fetched, &dropped.path().join(store::MOUNT), sandboxes.owner())?;
        let secrets = secrets.clone();
        spawn_blocking(move || inspect::refuse_secrets(&fetched, &secrets)).await??;
        writer.commit(draft, below, !sandboxes.can_mount()).await
    }

    /// Its processes are dead already, and what is left goes with the attempt.
    async fn discard(&self, sandbox: Sandbox) {
        if let Err(error) = self.requester.discard(sandbox).await {
            tracing::warn!("{error:#}");
        }
    }

    /// A sandbox like the job's that holds the recipe's inputs and nothing else of the tree.
    async fn sandbox(&self, recipe: &Recipe<'_>, generations: &[Pin]) -> Result<Sandbox> {
        let job = self.request.sandbox;
        let sandbox = self.requester.fresh(job.spec()).await?;
        ensure!(
            sandbox.image_digest() == job.image_digest(),
            Problem::new("the image was replaced while the job was being set up", "run it again")
        );
        if let Some(inputs) = recipe.inputs {
            let workspace = sandbox.upper(WORKSPACE)?;
            let owner = sandbox.container().and(self.layers.sandboxes.owner());
            block_in_place(|| inputs.write(self.request.tree, &workspace, owner))
                .context("cannot give set-up its inputs")?;
        }
        sandbox.mount(WORKSPACE, &[]).await?;
        if sandbox.container().is_some() {
            sandbox.mount(HOME, &homes(&recipe.below)).await?;
        }
        if recipe.uses_store {
            sandbox.mount(store::MOUNT, &store::lowers(generations)).await?;
        }
        Ok(sandbox)
    }

    async fn run(
        &self,
        sandbox: &Sandbox,
        recipe: &Recipe<'_>,
        step: Step,
        secrets: &Secrets,
    ) -> Result<Outcome> {
        let given = self.request.env;
        let on_host = sandbox.container().is_none();
        let inherited = given.inherited.iter().filter(|_| on_host);
        let mut env: Vec<_> =
            inherited.chain(&given.setup).map(|(name, value)| variable(name, value)).collect();
        env.extend(recipe.env.iter().cloned());
        let launch =
            Launch { steps: vec![step], env, secrets: secrets.clone(), ..Launch::default() };
        sandbox.start(launch).await?;
        // If it has ended already, its outcome says how.
        sandbox.close_stdin().await.ok();
        let mut output = sandbox.output(0);
        while let Some(piece) = output.next().await? {
            if let Output::Data(_, bytes) = piece {
                self.requester.show(bytes);
            }
        }
        Ok(sandbox.wait().await.outcome)
    }
}

fn failure(Recipe { title, hint, .. }: &Recipe, outcome: Outcome) -> Problem {
    match outcome {
        Outcome::Exited { code } => {
            Problem::new(format!("{title} failed with exit status {code}"), hint)
        }
        Outcome::TimedOut { limit } => Problem::new(
            format!("{title} took longer than {}", humantime::format_duration(limit)),
            "if it does not hang, raise `[setup] timeout` in testbed.toml",
        ),
        Outcome::OutOfMemory { limit } => Problem::new(
            format!("{title} passed the slot's memory limit of {} MiB", limit / MIB),
            "a heavy slot has more: run once with `--heavy`",
        ),
        Outcome::Cancelled => Problem::plain(format!("{title} was stopped")),
        Outcome::SetupFailed { problem } | Outcome::Lost { problem } => {
            Problem { message: format!("{title} failed: {problem}"), ..problem }
        }
    }
}
