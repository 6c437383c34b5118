//! Finding and removing sandboxes. Nothing here needs to know how far their making got.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result};
use futures::future::join_all;
use testbed_protocol::SandboxId;

use super::folder::Runtime;
use super::{BOX_LABEL, Sandboxes, link, mounts, remove_tree};
use crate::retry;

impl Sandboxes {
    /// Removes a sandbox's processes, containers, networks, volumes, mounts and files, but for its output and
    /// outcome. Works on any part of one, works twice, and tries every part even if one fails.
    /// Worth repeating: Docker refuses a removal while it works on another request for the same object.
    pub async fn destroy(&self, id: &SandboxId) -> Result<()> {
        let _turn = self.turn(id).await;
        let folder = self.folder(id);
        let killed = link::kill(&folder).await;
        let contained = async {
            match folder.manifest().map(|manifest| manifest.runtime) {
                Some(Runtime::Host { .. }) => Ok(()),
                _ => self.0.engine.remove(id).await,
            }
        };
        let files = async {
            // Never through a mount: a cache that other jobs share may be bound there.
            mounts::unmount(&folder.view())?;
            remove_tree(&folder.view()).await?;
            remove_tree(&folder.scratch()).await
        };
        let (contained, files) = tokio::join!(contained, files);
        killed.and(contained).and(files).with_context(|| format!("cannot remove sandbox {id}"))
    }

    /// Removes the output and outcome of a sandbox that has been destroyed.
    pub async fn forget(&self, id: &SandboxId) -> Result<()> {
        let _turn = self.turn(id).await;
        let folder = self.folder(id);
        mounts::unmount(&folder.view())?;
        remove_tree(&folder.0).await
    }

    /// Every sandbox of this box of which any part exists. An error if it has used Docker and Docker does not answer.
    pub async fn list(&self) -> Result<BTreeSet<SandboxId>> {
        Ok(&self.0.engine.list().await? | &self.folders()?)
    }

    /// Before the agent exits: waits for the creations under way, whose results might otherwise appear after the
    /// next clean-up has looked. Later ones never start.
    pub async fn close(&self) {
        std::mem::forget(self.0.open.write().await);
    }

    /// Removes every sandbox of a box that has ended. If Docker does not answer, it keeps its part of them.
    pub async fn purge(&self) -> Result<()> {
        let listed = self.list().await;
        if let Err(error) = &listed {
            tracing::warn!(
                "leaving what has the label {BOX_LABEL}={}: {error:#}",
                self.0.settings.box_id
            );
        }
        let whole = listed.is_ok();
        let remove = async |id| {
            if whole {
                retry::briefly("remove a sandbox", || self.destroy(id)).await?;
            } else {
                self.destroy(id).await.ok();
            }
            self.forget(id).await
        };
        let ids = listed.or_else(|_| self.folders())?;
        join_all(ids.iter().map(remove)).await.into_iter().collect::<Result<()>>()?;
        if whole {
            retry::briefly("remove what the box left", || self.0.engine.purge()).await?;
        }
        Ok(())
    }

    fn folders(&self) -> Result<BTreeSet<SandboxId>> {
        let mut ids = BTreeSet::new();
        for entry in fs::read_dir(&self.0.settings.dir)? {
            ids.extend(entry?.file_name().to_str().and_then(|name| name.parse().ok()));
        }
        Ok(ids)
    }
}
