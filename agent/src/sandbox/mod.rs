//! Sandboxes: where jobs run, in a container or on the host.
//!
//! ```text
//! agent ──socket──> supervisor ──socket──> init ──> the job's processes
//!   ^                   │
//!   └─── spool, status <┘
//! ```
//!
//! A sandbox is made before its job is known, runs one launch, and is never reused. All that it consists of
//! lies in its folder or carries its label, so any later agent can take it over or remove it.

mod abilities;
mod cgroup;
mod docker;
mod files;
mod folder;
mod handle;
mod init;
mod launch;
mod link;
mod mounts;
mod process;
mod removal;
mod spool;
mod supervisor;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod wire;

use std::fs::{self, DirBuilder};
use std::net::Ipv4Addr;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use testbed_protocol::{BoxId, Outcome, SandboxId};
use tokio::sync::{OwnedMutexGuard, RwLock};

use self::abilities::Abilities;
use self::docker::Engine;
pub use self::docker::{
    BOX_LABEL, Container, Pulled, bridge_options, change, has_status, is_image, is_name,
};
pub use self::files::{give, remove_tree};
use self::folder::{Folder, Manifest, Phase, Runtime};
pub use self::handle::Sandbox;
pub use self::launch::{Ended, Launch, Role, Step};
use self::link::Link;
pub use self::process::helper_main;
pub use self::spool::Reader;
use crate::turns::Turns;

/// The names of the two folders that every job has.
pub const WORKSPACE: &str = "workspace";
pub const HOME: &str = "home";

/// The user and group of a container's job when the agent is root.
const JOB_USER: (u32, u32) = (1000, 1000);

#[derive(Clone, Debug)]
pub struct Settings {
    /// Holds a folder for each sandbox.
    pub dir: PathBuf,
    pub box_id: BoxId,
    /// An empty folder, at which every host job sees its own files.
    pub host_path: PathBuf,
    /// As in `DOCKER_HOST`. `None` is Docker's own default.
    pub docker_host: Option<String>,
    /// Addresses that no container of a job may reach. With any, nor may it reach the box but at its own gateway.
    pub blocked: Vec<Ipv4Addr>,
    /// Between the signal that stops a job and the kill.
    pub grace: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SandboxSpec {
    /// `None` is the host runtime.
    pub image: Option<String>,
    /// In bytes. The host runtime sets no limit.
    pub memory: u64,
}

/// The sandboxes of one box.
#[derive(Clone)]
pub struct Sandboxes(Arc<Shared>);

struct Shared {
    settings: Settings,
    abilities: Abilities,
    engine: Engine,
    turns: Turns,
    /// Each creation holds a share.
    open: Arc<RwLock<()>>,
}

impl Sandboxes {
    /// Needs no Docker: that is first called for the first job with an image.
    pub async fn open(mut settings: Settings) -> Result<Self> {
        for folder in [&mut settings.dir, &mut settings.host_path] {
            fs::create_dir_all(&folder)
                .with_context(|| format!("cannot make {}", folder.display()))?;
            *folder = folder.canonicalize()?;
        }
        let abilities = Abilities::probe(&settings).await?;
        Ok(Self::with(settings, abilities))
    }

    fn with(settings: Settings, abilities: Abilities) -> Self {
        Self(Arc::new(Shared {
            engine: Engine::new(settings.clone()),
            settings,
            abilities,
            turns: Turns::default(),
            open: Arc::default(),
        }))
    }

    /// Whether workspaces are overlays. If not, they are copies.
    pub fn can_mount(&self) -> bool {
        self.0.abilities.mount
    }

    /// Whether [`Sandbox::bind`] works in such a sandbox.
    pub fn can_bind(&self, spec: &SandboxSpec) -> bool {
        self.can_mount() || spec.image.is_none()
    }

    /// Whether [`Sandbox::inside`] is the same in all such sandboxes.
    pub fn has_fixed_path(&self, spec: &SandboxSpec) -> bool {
        self.0.abilities.namespaces || spec.image.is_some()
    }

    /// Who must own a job's files, if not the agent's own user.
    pub fn owner(&self) -> Option<(u32, u32)> {
        rustix::process::geteuid().is_root().then_some(JOB_USER)
    }

    /// Whom a job runs as, where a root agent has to give it its files.
    fn user(&self, spec: &SandboxSpec) -> Option<(u32, u32)> {
        self.owner().map(|owner| if spec.image.is_some() { owner } else { (0, 0) })
    }

    pub async fn docker(&self) -> Result<bollard::Docker> {
        self.0.engine.client().await.cloned()
    }

    pub fn docker_socket(&self) -> Result<PathBuf> {
        self.0.engine.socket()
    }

    pub fn pulled(&self) -> &Pulled {
        &self.0.engine.pulled
    }

    /// The id of an image's content. Pulls the image if the box lacks it.
    pub async fn image_digest(&self, image: &str) -> Result<String> {
        Ok(self.0.engine.image(image).await?.digest)
    }

    /// Makes a sandbox that is ready to start. After an error or a drop, [`Self::destroy`] removes what was made.
    pub async fn create(&self, id: &SandboxId, spec: &SandboxSpec) -> Result<Sandbox> {
        // Docker finishes a request whose sender has gone. So the build runs to its end, and `destroy` waits for it.
        let held = (self.0.open.clone().read_owned().await, self.turn(id).await);
        let settings = &self.0.settings;
        let runtime = match &spec.image {
            Some(image) => Runtime::Docker(self.0.engine.plan(id, image).await?),
            None => Runtime::Host {
                fixed_path: self.0.abilities.namespaces.then(|| settings.host_path.clone()),
            },
        };
        let manifest = Manifest { spec: spec.clone(), runtime, grace: settings.grace };
        let (sandboxes, id) = (self.clone(), id.clone());
        let build = tokio::spawn(async move {
            let _held = held;
            sandboxes.build(id, manifest).await
        });
        build.await?.context("cannot make a sandbox")
    }

    async fn build(self, id: SandboxId, manifest: Manifest) -> Result<Sandbox> {
        let folder = self.folder(&id);
        DirBuilder::new().mode(0o700).create(&folder.0)?;
        folder.write_manifest(&manifest)?;
        [folder.view(), folder.scratch(), folder.spool()]
            .iter()
            .try_for_each(|path| files::make_folder(path))?;
        if self.can_mount() {
            mounts::share(&folder.view()).context("cannot mount its folder")?;
        } else {
            for path in [WORKSPACE, HOME].map(|name| folder.view().join(name)) {
                files::make_folder(&path)?;
                give(&path, self.user(&manifest.spec))?;
            }
        }
        let link = Link::spawn(&folder, &id).await.context("cannot start its supervisor")?;
        let booted = link.until(|phase| *phase != Phase::Booting);
        let phase = match &manifest.runtime {
            Runtime::Host { .. } => booted.await,
            Runtime::Docker(container) => {
                let plan = docker::Start {
                    view: &folder.view(),
                    slave: self.can_mount(),
                    memory: manifest.spec.memory,
                };
                self.0.engine.start(container, plan, booted).await?
            }
        };
        if let Some(Ended { outcome: Outcome::Lost { problem }, .. }) = phase.ended() {
            return Err(problem.clone().into());
        }
        Ok(Sandbox { sandboxes: self, id, folder, manifest: manifest.into(), link })
    }

    /// Takes over a sandbox that an earlier agent made, running or ended. `None` if it was never made.
    pub async fn attach(&self, id: &SandboxId) -> Result<Option<Sandbox>> {
        let folder = self.folder(id);
        let Some(manifest) = folder.manifest() else {
            return Ok(None);
        };
        let link = Link::open(&folder).await?;
        Ok(Some(Sandbox {
            sandboxes: self.clone(),
            id: id.clone(),
            folder,
            manifest: manifest.into(),
            link,
        }))
    }

    fn folder(&self, id: &SandboxId) -> Folder {
        Folder(self.0.settings.dir.join(id.as_str()))
    }

    /// Held while adding to a sandbox or removing it, so that nothing is added after the removal has looked.
    async fn turn(&self, id: &SandboxId) -> OwnedMutexGuard<()> {
        self.0.turns.of(id.as_str()).lock_owned().await
    }
}
