//! One sandbox, as the agent uses it: mount its folders, start it, follow it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use testbed_protocol::{JobId, Outcome, SandboxId, TerminalSize};

use super::files::{copy_under, give, ignore_missing, make_folder};
use super::folder::{Folder, Manifest, Phase, Runtime};
use super::link::{self, Link};
use super::supervisor::{Command, Request};
use super::{
    Container, Ended, HOME, Launch, Reader, SandboxSpec, Sandboxes, WORKSPACE, docker, mounts,
};

/// Dropping it changes nothing: a sandbox lives until [`Sandboxes::destroy`].
#[derive(Clone)]
pub struct Sandbox {
    pub(super) sandboxes: Sandboxes,
    pub(super) id: SandboxId,
    pub(super) folder: Folder,
    pub(super) manifest: Arc<Manifest>,
    pub(super) link: Link,
}

impl Sandbox {
    pub fn id(&self) -> &SandboxId {
        &self.id
    }

    pub fn spec(&self) -> &SandboxSpec {
        &self.manifest.spec
    }

    /// `None` on the host runtime.
    pub fn container(&self) -> Option<&Container> {
        match &self.manifest.runtime {
            Runtime::Docker(container) => Some(container),
            Runtime::Host { .. } => None,
        }
    }

    pub fn image_digest(&self) -> Option<&str> {
        self.container().map(|container| container.image.digest.as_str())
    }

    /// The value that the image gives the variable `name`.
    pub fn image_var(&self, name: &str) -> Option<&str> {
        self.container()?
            .image
            .env
            .iter()
            .find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }

    /// Puts the job's id in the container's name, for people who look at the box.
    pub async fn adopt(&self, job: &JobId) -> Result<()> {
        let _turn = self.sandboxes.turn(&self.id).await;
        match self.container() {
            Some(container) => self.sandboxes.0.engine.rename(container, job).await,
            None => Ok(()),
        }
    }

    /// Where the job sees the folder `name`.
    pub fn inside(&self, name: &str) -> PathBuf {
        match &self.manifest.runtime {
            Runtime::Docker(_) => Path::new(docker::VIEW).join(name),
            Runtime::Host { fixed_path: Some(path) } => path.join(name),
            Runtime::Host { fixed_path: None } => self.outside(name),
        }
    }

    /// Where the agent sees it.
    pub fn outside(&self, name: &str) -> PathBuf {
        self.folder.view().join(name)
    }

    /// The folder that takes what the job writes to `name`. What is put there before [`Self::mount`] lies on top.
    pub fn upper(&self, name: &str) -> Result<PathBuf> {
        let upper = self.upper_path(name);
        make_folder(&upper)
            .and_then(|()| give(&upper, self.user()))
            .with_context(|| format!("cannot make {}", upper.display()))?;
        Ok(upper)
    }

    /// Shows the upper folder over `lowers`, the topmost first: by an overlay, or else by copying them.
    pub async fn mount(&self, name: &str, lowers: &[PathBuf]) -> Result<()> {
        let turn = self.sandboxes.turn(&self.id).await;
        let (sandbox, owned_name, lowers) = (self.clone(), name.to_owned(), lowers.to_vec());
        let assemble = move || {
            let _turn = turn;
            sandbox.assemble(&owned_name, &lowers)
        };
        tokio::task::spawn_blocking(assemble)
            .await?
            .with_context(|| format!("cannot set up the job's {name}"))
    }

    fn assemble(&self, name: &str, lowers: &[PathBuf]) -> Result<()> {
        let (upper, target) = (self.upper(name)?, self.outside(name));
        if self.sandboxes.can_mount() {
            make_folder(&target)?;
            mounts::overlay(
                lowers,
                &upper,
                &self.folder.scratch().join(format!("{name}.work")),
                &target,
            )?;
        } else {
            lowers.iter().try_for_each(|lower| copy_under(lower, &upper, self.user()))?;
        }
        // git distrusts another user's repository, and a root agent's host job is not the files' owner.
        let stranger = self.user().filter(|_| self.container().is_none());
        Ok(ignore_missing(give(&target.join(".git"), stranger))?)
    }

    /// After the job's end, moves the upper folder of `name` to `to`, on the same file system.
    pub async fn take(&self, name: &str, to: &Path) -> Result<()> {
        let _turn = self.sandboxes.turn(&self.id).await;
        mounts::unmount(&self.outside(name))?;
        fs::rename(self.upper_path(name), to)
            .with_context(|| format!("cannot move the job's {name} to {}", to.display()))
    }

    /// Shows a folder of the box as `name`; see [`Sandboxes::can_bind`]. Where the agent may not mount, a host
    /// job gets a link.
    pub fn bind(&self, name: &str, source: &Path) -> Result<()> {
        let target = self.outside(name);
        if self.sandboxes.can_mount() {
            make_folder(&target)?;
            mounts::bind(source, &target)
                .with_context(|| format!("cannot mount {}", source.display()))
        } else if self.container().is_none() {
            Ok(symlink(source, target)?)
        } else {
            bail!("this agent may not mount {} in a container", source.display())
        }
    }

    fn upper_path(&self, name: &str) -> PathBuf {
        match self.sandboxes.can_mount() {
            true => self.folder.scratch().join(name),
            false => self.outside(name),
        }
    }

    fn user(&self) -> Option<(u32, u32)> {
        self.sandboxes.user(self.spec())
    }

    /// Starts the steps, unless they have been started or stopped before. An error means that they never will be.
    pub async fn start(&self, mut launch: Launch) -> Result<()> {
        if self.container().is_some() {
            let defaults = [
                ("CI", "1".into()),
                ("HOME", self.inside(HOME).into()),
                ("USER", docker::USER.into()),
            ];
            launch.env.splice(..0, defaults.map(|(name, value)| (name.to_owned(), value)));
            if self.is_alive() && !self.outside(HOME).exists() {
                self.mount(HOME, &[]).await?;
            }
        }
        if launch.tty.is_some() {
            launch.env.insert(0, ("TERM".into(), "xterm-256color".into()));
        }
        for step in &mut launch.steps {
            step.cwd =
                self.inside(WORKSPACE).join(&step.cwd).components().collect::<PathBuf>().into();
        }
        if let Err(error) = self.link.command(Command::Start(launch)).await
            && !self.started()
        {
            // The launch may have arrived all the same. Only a stop settles whether it ever runs.
            link::kill(&self.folder).await?;
            return if self.link.until(Phase::started).await.started() {
                Ok(())
            } else {
                Err(error)
            };
        }
        match self.link.until(Phase::started).await {
            Phase::Ended {
                started: false,
                ended: Ended { outcome: Outcome::Lost { problem }, .. },
            } => Err(problem.into()),
            _ => Ok(()),
        }
    }

    /// Whether the steps have been started, or may have been.
    pub fn started(&self) -> bool {
        self.link.status().borrow().phase.started()
    }

    /// Whether it waits for a job or runs one.
    pub fn is_alive(&self) -> bool {
        self.link.status().borrow().phase.ended().is_none()
    }

    /// Gives the command the bytes at `offset` of its input, less any that it has had. Waits while it does not
    /// read. Cancel-safe.
    pub async fn stdin(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.link.ask(&Request::Stdin { offset }, Some(Bytes::copy_from_slice(bytes))).await
    }

    pub async fn close_stdin(&self) -> Result<()> {
        self.link.ask(&Request::CloseStdin, None).await
    }

    /// An offset from which stdin can carry on.
    pub fn stdin_offset(&self) -> u64 {
        self.link.status().borrow().stdin
    }

    pub async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.link.command(Command::Resize(size)).await
    }

    /// Cancels the job: `signal`, the grace period, then the kill. One that has not started never will.
    pub async fn stop(&self, signal: i32) -> Result<()> {
        self.link.command(Command::Stop(signal)).await
    }

    /// Returns when the job's processes are dead and its output is spooled. Cancel-safe.
    pub async fn wait(&self) -> Ended {
        self.link.ended().await
    }

    pub fn output(&self, cursor: u64) -> Reader {
        Reader::new(self.folder.spool(), self.link.status().clone(), cursor)
    }

    /// The cursor at the end of the output so far.
    pub fn output_end(&self) -> u64 {
        self.link.status().borrow().written
    }

    /// Lets the spool drop the output before `cursor`, but for the head and tail of the stored log.
    pub async fn acknowledge(&self, cursor: u64) -> Result<()> {
        self.link.command(Command::Acknowledge(cursor)).await
    }
}
