//! Finds the layers that a job needs, has each missing one built once, and mounts them in the job's sandbox.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use secrecy::SecretString;
use testbed_protocol::Problem;
use testbed_snapshot::Mode;
use tokio::sync::OnceCell;

use super::recipe::Recipe;
use super::shelf::Pin;
use super::{Layers, Pins, Prepared, Request, Requester, store};
use crate::sandbox::{HOME, Role, WORKSPACE};

/// How long jobs go without an optional layer that failed, before one tries again.
const RETRY_OPTIONAL: Duration = Duration::from_secs(15 * 60);

pub type Secrets = Vec<(String, SecretString)>;

pub struct Builder<'a, R> {
    pub layers: &'a Layers,
    pub request: Request<'a>,
    pub requester: &'a R,
    /// Read when the first layer that needs them is built.
    pub secrets: OnceCell<Secrets>,
}

impl<R: Requester> Builder<'_, R> {
    /// The recipe's layer. Of the jobs that lack it, one builds it and the others wait; if that one
    /// fails or is cancelled, the next tries for itself.
    pub async fn layer(&self, recipe: &Recipe<'_>) -> Result<Pin> {
        let (shelf, key) = (&self.layers.shelf, recipe.key(&self.request));
        if let Some(layer) = shelf.get(&key) {
            return Ok(layer);
        }
        let turn = self.layers.turns.of(&key);
        if turn.try_lock().is_err() {
            self.requester.note(&format!("waiting for another job that is {}", recipe.title));
        }
        let _turn = turn.lock().await;
        match shelf.get(&key) {
            Some(layer) => Ok(layer),
            None => Box::pin(self.build(recipe, &key)).await,
        }
    }

    /// As [`Self::layer`], for one that a job can do without.
    pub async fn optional_layer(&self, recipe: &Recipe<'_>) -> Option<Pin> {
        let key = recipe.key(&self.request);
        let failed =
            self.layers.failures.lock().get(&key).is_some_and(|at| at.elapsed() < RETRY_OPTIONAL);
        let problem = match failed {
            true => format!("{} failed a moment ago", recipe.title),
            false => match self.layer(recipe).await {
                Ok(layer) => return Some(layer),
                Err(error) => {
                    let mut failures = self.layers.failures.lock();
                    failures.retain(|_, at| at.elapsed() < RETRY_OPTIONAL);
                    failures.insert(key, Instant::now());
                    format!("{error:#}")
                }
            },
        };
        self.requester.note(&format!("{problem}; going on without them ({})", recipe.hint));
        None
    }

    /// The recipe as the job's only layer. What set-up makes records its own path, so where that differs
    /// from job to job, the recipe is a step of the job instead.
    pub async fn layer_or_step(&self, recipe: &Recipe<'_>) -> Result<Prepared> {
        let Request { spec, sandbox, .. } = self.request;
        if self.layers.sandboxes.has_fixed_path(sandbox.spec()) {
            return self.attach(self.layer(recipe).await?, Vec::new(), false).await;
        }
        ensure!(
            spec.setup.secrets.is_empty(),
            Problem::new(
                "set-up cannot have secrets of its own here: without namespaces it runs inside each job",
                "name an `image`, or export the variables and remove `[setup] secrets`",
            )
        );
        self.requester.note(&format!(
            "{}, in every job since this machine allows no namespaces",
            recipe.title
        ));
        Ok(Prepared {
            steps: vec![recipe.step(&self.request, Role::Prepare)],
            ..Prepared::default()
        })
    }

    /// Worktrees often share one `node_modules` by a link, which an ignore rule for folders does not match.
    fn refuse_links_over(&self, workspace: &Path) -> Result<()> {
        for made in workspace.read_dir()? {
            let made = made?;
            let source = self.request.tree.get(made.file_name());
            if let Some(link) = source.filter(|entry| entry.mode == Mode::Symlink) {
                ensure!(
                    !made.file_type()?.is_dir(),
                    Problem::new(
                        format!(
                            "{} is a link in your worktree, and would hide what set-up put there",
                            link.path
                        ),
                        format!("have git ignore `{}` with no slash after it", link.path),
                    )
                );
            }
        }
        Ok(())
    }

    /// Mounts `layer` and those `below` it in the job's sandbox, but for the workspace.
    pub async fn attach(&self, layer: Pin, below: Vec<Pin>, with_store: bool) -> Result<Prepared> {
        let sandbox = self.request.sandbox;
        let (key, lowers) = (layer.name(), vec![layer.path().join(WORKSPACE)]);
        self.refuse_links_over(&lowers[0])?;
        let links = layer.path().join(store::MOUNT);
        let mut pins: Vec<Pin> = [layer].into_iter().chain(below).collect();
        if sandbox.container().is_some() {
            sandbox.mount(HOME, &homes(&pins)).await?;
        }
        if with_store {
            // Few jobs add a package, so none waits for a copy of the store.
            let shared = if self.layers.sandboxes.can_mount() {
                self.layers.store.current(&store::scope(&self.request))
            } else {
                Vec::new()
            };
            sandbox.mount(store::MOUNT, &[vec![links], store::lowers(&shared)].concat()).await?;
            pins.extend(shared);
        }
        Ok(Prepared { key: Some(key), lowers, pins: Pins(pins), ..Prepared::default() })
    }
}

pub fn homes(layers: &[Pin]) -> Vec<PathBuf> {
    layers.iter().map(|layer| layer.path().join(HOME)).collect()
}
