//! Layers: what set-up made, kept so that later jobs need not make it again.
//!
//! Set-up runs in a sandbox of its own that holds only its inputs. Its layer's key covers those and all
//! else that it was given, so a layer is what a fresh set-up from the job's own tree would have made. A
//! layer never changes, lies below the source, and exists only if its set-up passed every check.

mod build;
mod builder;
mod host;
mod inputs;
mod inspect;
mod node;
mod plan;
mod recipe;
mod shelf;
mod store;
#[cfg(test)]
mod tests;
mod turbo;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use bytes::Bytes;
use parking_lot::Mutex;
use secrecy::SecretString;
use testbed_protocol::{JobEnv, JobSpec, Project};
use testbed_snapshot::Tree;

use self::builder::Builder;
use self::plan::{Install, Plans};
use self::recipe::{Env, Recipe, variable};
use self::shelf::{Pin, Shelf};
use self::store::Store;
use self::turbo::TurboCache;
use crate::disk::{Cache, Evictable, EvictableKind};
use crate::sandbox::{Sandbox, SandboxSpec, Sandboxes, Step};
use crate::turns::Turns;

/// The layers, the pnpm store and the turbo cache of one box.
pub struct Layers {
    sandboxes: Sandboxes,
    shelf: Shelf,
    store: Store,
    turbo: TurboCache,
    plans: Plans,
    /// A lock for each key that is being built.
    turns: Turns,
    /// When each optional layer last failed.
    failures: Mutex<HashMap<String, Instant>>,
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub project: &'a Project,
    pub tree: &'a Tree,
    pub spec: &'a JobSpec,
    pub env: &'a JobEnv,
    /// The job's own, not yet started.
    pub sandbox: &'a Sandbox,
}

/// The attempt that wants a layer. It answers for the sandboxes that set-up uses.
pub trait Requester: Sync {
    /// Makes a sandbox that goes with the attempt at the latest.
    fn fresh(&self, spec: &SandboxSpec) -> impl Future<Output = Result<Sandbox>> + Send;
    /// Removes one now.
    fn discard(&self, sandbox: Sandbox) -> impl Future<Output = Result<()>> + Send;
    /// The secrets of set-up's grants.
    fn secrets(&self) -> impl Future<Output = Result<Vec<(String, SecretString)>>> + Send;
    /// Passes on set-up's output.
    fn show(&self, output: Bytes);
    /// Tells the caller one line in testbed's own words.
    fn note(&self, text: &str);
}

/// What a job takes from its set-up.
#[derive(Default)]
pub struct Prepared {
    pub key: Option<String>,
    /// What lies below the source in the workspace.
    pub lowers: Vec<PathBuf>,
    pub env: Env,
    /// To run before the command.
    pub steps: Vec<Step>,
    pub pins: Pins,
}

/// Keeps the layers and the store that a sandbox has mounted from being evicted.
#[derive(Default)]
pub struct Pins(Vec<Pin>);

impl Pins {
    /// For [`Layers::pin`].
    pub fn names(&self) -> Vec<String> {
        self.0.iter().map(Pin::name).collect()
    }
}

impl Layers {
    /// `data` must be on the file system of the sandboxes, and no other agent's.
    pub fn open(data: &Path, sandboxes: Sandboxes) -> Result<Self> {
        let owner = sandboxes.owner();
        Ok(Self {
            shelf: Shelf::open(data.join("layers"))?,
            store: Store::open(data.join(store::MOUNT), owner)?,
            turbo: TurboCache { folder: data.join("turbo"), owner },
            sandboxes,
            plans: Plans::default(),
            turns: Turns::default(),
            failures: Mutex::default(),
        })
    }

    /// Finds or builds the job's layers, and mounts all but the workspace in its sandbox. Cancel-safe.
    pub async fn prepare(
        &self,
        request: Request<'_>,
        requester: &impl Requester,
    ) -> Result<Prepared> {
        let Request { tree, spec, sandbox, .. } = request;
        let mut prepared = match spec.setup.enabled {
            true => self.install(request, requester).await?,
            false => Prepared::default(),
        };
        let uses_turbo = ["turbo.json", "turbo.jsonc"].iter().any(|file| tree.get(file).is_some());
        // turbo stores a task's log unmasked, and the cache outlives the job.
        let may_share = spec.setup.turbo_cache && spec.secrets.is_empty();
        if uses_turbo && may_share && self.sandboxes.can_bind(sandbox.spec()) {
            prepared.env.push(variable("TURBO_CACHE_DIR", self.turbo.attach(&request)?));
        }
        Ok(prepared)
    }

    async fn install(&self, request: Request<'_>, requester: &impl Requester) -> Result<Prepared> {
        let plan = self.plans.get(request.project, &request.spec.setup, request.tree)?;
        let builder = Builder { layers: self, request, requester, secrets: Default::default() };
        match &plan.install {
            Install::Nothing => Ok(Prepared::default()),
            Install::Node(project) => project.prepare(&plan.inputs, &builder).await,
            Install::Explicit(command) => {
                let recipe = Recipe {
                    title: "running set-up".into(),
                    hint: "set-up sees only the files that `[setup] inputs` names; to run without it, use `testbed run --no-setup`".into(),
                    script: command,
                    inputs: Some(&plan.inputs),
                    programs: host::programs(command),
                    uses_secrets: true,
                    ..Recipe::default()
                };
                builder.layer_or_step(&recipe).await
            }
        }
    }

    /// Pins again what a job of an earlier agent still uses.
    pub fn pin(&self, names: &[String]) -> Pins {
        let pin = |name: &String| self.shelf.get(name).or_else(|| self.store.shelf().get(name));
        Pins(names.iter().filter_map(pin).collect())
    }

    /// The keys of the layers, the latest used first.
    pub fn keys(&self) -> Vec<String> {
        self.shelf.names_by_use()
    }
}

impl Cache for Layers {
    fn evictable(&self) -> Result<Vec<Evictable>> {
        let of = |kind| move |(path, last_used)| Evictable { path, kind, last_used };
        let store =
            self.store.idle_since().map(|since| (self.store.shelf().folder().to_owned(), since));
        let layers = self.shelf.idle().into_iter().map(of(EvictableKind::Built));
        let turbo = self.turbo.entries().map(of(EvictableKind::TaskCache));
        Ok(layers.chain(store.map(of(EvictableKind::Fetched))).chain(turbo).collect())
    }

    fn evict(&self, item: &Evictable) -> Result<bool> {
        let name = item.path.file_name().unwrap_or_default();
        match item.kind {
            EvictableKind::Built => self.shelf.evict(&[name.to_string_lossy().into_owned()]),
            EvictableKind::Fetched => self.store.evict(),
            EvictableKind::TaskCache => self.turbo.evict(&item.path),
        }
    }
}
