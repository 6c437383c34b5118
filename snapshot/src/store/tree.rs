//! A snapshot that a box has verified. Nothing that it uses is evicted while it lives.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use blake3::Hash;
use serde::{Deserialize, Serialize};

use super::histories::Stored;
use super::repository::Repository;
use super::seeds::Seed;
use super::shelf::Shelf;
use super::{Store, lock};
use crate::git::Git;
use crate::node::{Entry, Node};
use crate::record;

pub struct Tree {
    pub(super) shelf: Arc<Shelf>,
    pub(super) root: Arc<Node>,
    pub(super) history: Arc<Stored>,
    /// The seed under its workspace, once it is staged.
    pub(super) seed: Mutex<Option<Arc<Seed>>>,
    /// The mtime of the changed files in its workspace.
    pub(super) changed_at: Mutex<Duration>,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    project: PathBuf,
    root: Hash,
    history: Hash,
    seed: Option<String>,
    changed_at: Duration,
}

impl Tree {
    pub(super) fn new(shelf: Arc<Shelf>, root: Arc<Node>, history: Arc<Stored>) -> Self {
        Self { shelf, root, history, seed: Mutex::default(), changed_at: Mutex::default() }
    }

    /// The same as the id of the caller's snapshot.
    pub fn id(&self) -> Hash {
        self.root.id
    }

    /// In the order of their paths, name by name.
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.root.entries()
    }

    pub fn get(&self, path: impl AsRef<Path>) -> Option<&Entry> {
        self.root.get(path.as_ref().as_os_str().as_bytes())
    }

    /// The entries at any depth under `folder`. An empty path is the root.
    pub fn under<P: AsRef<Path>>(&self, folder: P) -> impl Iterator<Item = &Entry> + use<'_, P> {
        let folder = folder.as_ref().as_os_str().as_bytes();
        self.root.under(folder.strip_suffix(b"/").unwrap_or(folder))
    }

    /// A file's content or a link's target, whole: see its size first.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Option<Vec<u8>>> {
        self.get(path).map(|entry| self.shelf.content.reader().read(&entry.hash)).transpose()
    }

    /// Writes what [`Store::load`] needs to hold this tree, and its seed if it is staged, again.
    pub fn save(&self, file: &Path) -> Result<()> {
        let saved = Saved {
            project: self.shelf.folder.file_name().unwrap_or_default().into(),
            root: self.id(),
            history: self.history.key,
            seed: lock(&self.seed).as_ref().map(|seed| seed.name()),
            changed_at: *lock(&self.changed_at),
        };
        record::store(file, &saved)
    }

    /// Git in the box's own repository, which has no index and nothing that a job wrote.
    pub(crate) fn trusted_git(&self) -> Git {
        Repository::of(&self.shelf.folder, self.history.history.format).git()
    }
}

impl Store {
    /// The tree that [`Tree::save`] wrote to `file`.
    pub fn load(&self, file: &Path) -> Result<Tree> {
        let gone = || format!("the store no longer holds the tree of {}", file.display());
        let saved: Saved = record::load(file).with_context(gone)?;
        let shelf = self.shelf(&self.projects.join(saved.project))?;
        let gathering = shelf.gather();
        let root = shelf.forest.complete(&shelf.content, saved.root).with_context(gone)?;
        drop(gathering);
        let history = shelf.histories.get(&saved.history).with_context(gone)?;
        let seed = saved.seed.and_then(|name| shelf.seeds.named(&name));
        Ok(Tree {
            shelf,
            root,
            history,
            seed: Mutex::new(seed),
            changed_at: Mutex::new(saved.changed_at),
        })
    }
}
