//! The disk guard: makes room before a disk fills, and says when a box has too little to work.
//!
//! It deletes no file itself. Each cache names what it can spare, and checks again under its own
//! lock before it removes it, so nothing in use is ever touched.

mod docker;
mod measure;
mod plan;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use anyhow::{Context, Result};
use testbed_protocol::api::DiskUse;
use testbed_snapshot::Store;
pub use testbed_snapshot::{Evictable, EvictableKind};
use tokio::sync::Mutex;

pub use self::docker::OwnDocker;
use self::plan::Reason;

/// A removal can unpin others, as a seed does its content, so a sweep looks again.
const PASSES: usize = 3;

/// Whatever keeps files that the box could do without. Both calls block.
pub trait Cache: Send + Sync {
    fn evictable(&self) -> Result<Vec<Evictable>>;
    /// `false` if the item came into use meanwhile.
    fn evict(&self, item: &Evictable) -> Result<bool>;
}

impl Cache for Store {
    fn evictable(&self) -> Result<Vec<Evictable>> {
        Store::evictable(self)
    }

    fn evict(&self, item: &Evictable) -> Result<bool> {
        Store::evict(self, item)
    }
}

/// Whose disk it is.
#[derive(Clone, Debug)]
pub enum Scope {
    /// The box's own: the volumes that hold these two folders.
    Volumes { data: PathBuf, system: PathBuf },
    /// The user's. Only `folder` is testbed's, and a full disk is no reason to refuse a job.
    Budget { folder: PathBuf, bytes: u64 },
}

pub struct Guard {
    scope: Scope,
    caches: Vec<Arc<dyn Cache>>,
    docker: Option<Arc<OwnDocker>>,
    /// The size of a budgeted folder. Walking it is too slow to do before each job.
    spent: AtomicU64,
    sweeping: Mutex<()>,
}

impl Guard {
    pub fn new(
        scope: Scope,
        mut caches: Vec<Arc<dyn Cache>>,
        docker: Option<OwnDocker>,
    ) -> Arc<Self> {
        let docker = docker.map(Arc::new);
        caches.extend(docker.clone().map(|images| images as Arc<dyn Cache>));
        Arc::new(Self { scope, caches, docker, spent: AtomicU64::new(0), sweeping: Mutex::new(()) })
    }

    /// Whether the machine is testbed's alone.
    pub fn is_dedicated(&self) -> bool {
        matches!(self.scope, Scope::Volumes { .. })
    }

    /// The disk of the caches comes first. This takes microseconds.
    pub fn usage(&self) -> Result<Vec<DiskUse>> {
        Ok(match &self.scope {
            Scope::Volumes { data, system } => {
                vec![measure::volume("data", data)?, measure::volume("system", system)?]
            }
            Scope::Budget { bytes, .. } => vec![DiskUse {
                name: "budget".into(),
                bytes_used: self.spent.load(Ordering::Relaxed).min(*bytes),
                bytes_total: *bytes,
                ..DiskUse::default()
            }],
        })
    }

    /// Why the box must take no job as its disks stand.
    pub fn refusal(&self) -> Option<String> {
        match self.usage().as_deref() {
            Ok([data, system]) => plan::refusal(data, system),
            Ok(_) => None,
            Err(error) => Some(format!("{error:#}")),
        }
    }

    pub fn needs_cleaning(&self) -> bool {
        self.usage().is_ok_and(|disks| plan::needs_cleaning(&disks[0]))
    }

    /// Measures, and makes room if it must. A step that fails does not stop the others.
    pub async fn sweep(self: &Arc<Self>) {
        let _alone = self.sweeping.lock().await;
        if let Some(docker) = &self.docker
            && self.usage().is_ok_and(|disks| disks.iter().any(plan::needs_cleaning))
        {
            docker.prune().await.inspect_err(warn).ok();
        }
        let guard = self.clone();
        let shrunk = tokio::task::spawn_blocking(move || guard.shrink_caches()).await;
        shrunk.context("the sweep failed").inspect_err(warn).ok();
    }

    fn shrink_caches(&self) {
        if let Scope::Budget { folder, .. } = &self.scope {
            self.spent.store(measure::folder(folder), Ordering::Relaxed);
        }
        for _ in 0..PASSES {
            if !self.needs_cleaning() || !self.pass() {
                break;
            }
        }
    }

    /// Returns whether it removed anything.
    fn pass(&self) -> bool {
        let listed = self.caches.iter().flat_map(|cache| {
            cache.evictable().inspect_err(warn).into_iter().flatten().map(move |item| (cache, item))
        });
        let (owners, items): (Vec<_>, Vec<_>) = listed.unzip();
        let size = |item: &Evictable| measure::folder(&item.path);
        let mut removed = false;
        for (index, reason) in plan::removals(&items, size, SystemTime::now()) {
            if reason == Reason::LeastRecentlyUsed && !self.needs_cleaning() {
                break;
            }
            let item = &items[index];
            // A cache may give up only a part of an item.
            let counted = || if self.is_dedicated() { 0 } else { size(item) };
            let before = counted();
            if owners[index].evict(item).inspect_err(warn).unwrap_or(false) {
                tracing::info!(path = %item.path.display(), ?reason, "removed to make room");
                let spent = self.spent.load(Ordering::Relaxed) + counted();
                self.spent.store(spent.saturating_sub(before), Ordering::Relaxed);
                removed = true;
            }
        }
        removed
    }
}

fn warn(error: &anyhow::Error) {
    tracing::warn!("disk guard: {error:#}");
}

#[cfg(test)]
mod tests;
