//! The box's side: verified content, and the folders that workspaces are made from.
//!
//! All of it is a cache of what callers sent. Nothing that a job wrote ever enters it. Everything
//! appears by a rename, so a crash leaves nothing half made. Nothing is flushed to disk, so the agent
//! empties the store after a reboot.

mod checkout;
mod content;
mod forest;
mod histories;
mod index;
mod receive;
mod repository;
mod seeds;
mod shelf;
mod stage;
mod tree;

use std::collections::HashMap;
use std::fs::{self, DirBuilder};
use std::io::{Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use anyhow::{Context, Result};
use tempfile::TempDir;
use testbed_protocol::Project;

use crate::FORMAT;
use crate::folders::children;
use shelf::Shelf;
pub use stage::Staged;
pub use tree::Tree;

/// The user and group that a job runs as.
type Owner = Option<(u32, u32)>;

/// Something that the disk guard may remove.
#[derive(Clone, Debug, PartialEq)]
pub struct Evictable {
    pub path: PathBuf,
    pub kind: EvictableKind,
    pub last_used: SystemTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EvictableKind {
    /// Made on the box: a seed or a layer.
    Built,
    /// Came over the network: stored content or the pnpm store.
    Fetched,
    /// One entry of a turbo cache.
    TaskCache,
}

pub struct Store {
    projects: PathBuf,
    scratch: Scratch,
    owner: Owner,
    shelves: Mutex<HashMap<PathBuf, Arc<Shelf>>>,
}

impl Store {
    /// Opens the store in `folder`, for this process alone. Workspaces will belong to `owner`.
    pub fn open(folder: &Path, owner: Option<(u32, u32)>) -> Result<Self> {
        let open = || -> Result<Self> {
            let folder = std::path::absolute(folder)?;
            let (projects, scratch) = (folder.join("projects"), Scratch(folder.join("scratch")));
            let stamp = format!("{FORMAT} {owner:?}\n");
            let current =
                fs::read_to_string(folder.join("format")).is_ok_and(|found| found == stamp);
            for (part, keep) in [(&scratch.0, false), (&projects, current)] {
                if !keep && part.exists() {
                    fs::remove_dir_all(part)?;
                }
                DirBuilder::new().recursive(true).mode(0o700).create(part)?;
            }
            fs::write(folder.join("format"), stamp)?;
            Ok(Self { projects, scratch, owner, shelves: Mutex::default() })
        };
        open().with_context(|| format!("opening the store in {}", folder.display()))
    }

    /// Takes a snapshot from the caller at the other end of `pipe`, and checks every hash of it.
    pub fn receive(&self, project: &Project, pipe: impl Read + Write) -> Result<Tree> {
        receive::receive(self.shelf(&self.projects.join(project.folder()))?, pipe)
    }

    fn shelf(&self, folder: &Path) -> Result<Arc<Shelf>> {
        let mut shelves = lock(&self.shelves);
        if let Some(shelf) = shelves.get(folder) {
            return Ok(shelf.clone());
        }
        let shelf = Arc::new(Shelf::open(folder, self.scratch.clone(), self.owner)?);
        shelves.insert(folder.to_owned(), shelf.clone());
        Ok(shelf)
    }

    /// The seeds that no job uses, and each project as a whole.
    pub fn evictable(&self) -> Result<Vec<Evictable>> {
        let mut found = Vec::new();
        for folder in children(&self.projects)? {
            let open = lock(&self.shelves).get(&folder).cloned();
            let last_used = Shelf::last_used(&folder);
            let seeds = match &open {
                Some(shelf) => shelf.seeds.idle(),
                None => seeds::on_disk(&folder).into_iter().map(|seed| (seed, last_used)).collect(),
            };
            for (path, last_used) in seeds {
                found.push(Evictable { path, kind: EvictableKind::Built, last_used });
            }
            found.push(Evictable { path: folder, kind: EvictableKind::Fetched, last_used });
        }
        Ok(found)
    }

    /// Whether anything was removed. Of a project in use, only what no [`Tree`] needs is.
    pub fn evict(&self, item: &Evictable) -> Result<bool> {
        let project = item.path.ancestors().find(|folder| folder.parent() == Some(&self.projects));
        let Some(project) = project.filter(|_| item.path.exists()) else {
            return Ok(false);
        };
        let whole = item.path == project;
        let mut shelves = lock(&self.shelves);
        let open = shelves.get(project).filter(|shelf| !whole || Arc::strong_count(shelf) > 1);
        if let Some(shelf) = open.cloned() {
            drop(shelves);
            return if whole {
                shelf.shrink()
            } else {
                shelf.seeds.evict(&item.path, &self.scratch)
            };
        }
        shelves.remove(project);
        let doomed = self.scratch.take(&item.path)?;
        drop(shelves);
        doomed.close()?;
        Ok(true)
    }
}

/// Where things are built before they are renamed into place, and moved before they are removed.
#[derive(Clone)]
struct Scratch(PathBuf);

impl Scratch {
    fn folder(&self) -> Result<TempDir> {
        Ok(TempDir::new_in(&self.0)?)
    }

    /// Makes `target` a folder that `fill` has filled, unless another thread was quicker.
    fn build(&self, target: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let holder = self.folder()?;
        let folder = holder.path().join("new");
        fs::create_dir(&folder)?;
        fill(&folder)?;
        match fs::rename(&folder, target) {
            Err(_) if target.exists() => Ok(()),
            renamed => Ok(renamed?),
        }
    }

    /// Moves `path` away at once. It is removed when the result is dropped.
    fn take(&self, path: &Path) -> Result<TempDir> {
        let holder = self.folder()?;
        fs::rename(path, holder.path().join("old"))?;
        Ok(holder)
    }
}

/// No lock here guards a change that a panic could leave half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_two_builds_the_first_stays_and_nothing_is_left_over() {
        let folder = TempDir::new().unwrap();
        let scratch = Scratch(folder.path().into());
        let build = |target, text| {
            scratch.build(&folder.path().join(target), |new| Ok(fs::write(new.join("a"), text)?))
        };
        build("target", "first").unwrap();
        build("target", "second").unwrap();
        assert!(build("no/place", "third").is_err());
        assert_eq!(fs::read(folder.path().join("target/a")).unwrap(), b"first");
        assert_eq!(children(folder.path()).unwrap().len(), 1);
    }
}
