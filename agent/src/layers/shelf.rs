//! A folder of immutable entries.
//!
//! An entry is made in a [`Draft`] and appears by one rename, so a crash or a cancel never leaves
//! half of one. It goes by one rename too, and only while no [`Pin`] on it lives. Nothing is flushed
//! to the disk: the agent drops what an earlier boot wrote.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::sandbox::remove_tree;

/// The folder of the entries, named for the version of their format.
const ENTRIES: &str = "v1";
/// Drafts, and entries on their way out. Nothing here outlives a restart.
const SCRATCH: &str = "scratch";

pub struct Shelf {
    folder: PathBuf,
    entries: Mutex<BTreeMap<String, Pin>>,
    runtime: Handle,
}

/// Keeps an entry on its shelf.
#[derive(Clone, Debug)]
pub struct Pin(Arc<PathBuf>);

impl Pin {
    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn name(&self) -> String {
        let name = self.0.file_name().unwrap_or_default();
        name.to_string_lossy().into_owned()
    }

    /// Only meaningful for the shelf's own pin, under its lock.
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    fn last_used(&self) -> SystemTime {
        let modified = self.0.metadata().and_then(|entry| entry.modified());
        modified.unwrap_or(SystemTime::UNIX_EPOCH)
    }
}

/// A folder that is removed unless it becomes an entry.
pub struct Draft(PathBuf, Handle);

impl Draft {
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let folder = std::mem::take(&mut self.0);
        if folder.exists() {
            self.1.spawn(async move {
                if let Err(error) = remove_tree(&folder).await {
                    tracing::warn!("{error:#}");
                }
            });
        }
    }
}

impl Shelf {
    pub fn open(folder: PathBuf) -> Result<Self> {
        let shelf = Self { folder, entries: Mutex::default(), runtime: Handle::current() };
        let list = |name| {
            let folder = shelf.folder.join(name);
            let listed = fs::create_dir_all(&folder).and_then(|()| folder.read_dir());
            listed.with_context(|| format!("cannot list {}", folder.display()))
        };
        for leftover in list(SCRATCH)? {
            drop(Draft(leftover?.path(), shelf.runtime.clone()));
        }
        for entry in list(ENTRIES)? {
            shelf.index(entry?.path());
        }
        Ok(shelf)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Pins the entry, and counts that as a use.
    pub fn get(&self, name: &str) -> Option<Pin> {
        let pin = self.entries.lock().get(name)?.clone();
        // Only the order of eviction rests on the time.
        let touched =
            File::open(pin.path()).and_then(|entry| entry.set_modified(SystemTime::now()));
        // In local mode the user may have cleared the folder.
        if touched.is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            self.entries.lock().remove(name);
            return None;
        }
        Some(pin)
    }

    /// Pins every entry, in the order of their names.
    pub fn all(&self) -> Vec<Pin> {
        self.entries.lock().values().cloned().collect()
    }

    /// Every entry's name, in order.
    pub fn names(&self) -> Vec<String> {
        self.entries.lock().keys().cloned().collect()
    }

    /// Every entry's name, the latest used first.
    pub fn names_by_use(&self) -> Vec<String> {
        let mut pins = self.all();
        pins.sort_by_cached_key(|pin| std::cmp::Reverse(pin.last_used()));
        pins.iter().map(Pin::name).collect()
    }

    /// The path and the last use of each entry that nothing pins.
    pub fn idle(&self) -> Vec<(PathBuf, SystemTime)> {
        let entries = self.entries.lock();
        let idle = entries.values().filter(|pin| pin.is_idle());
        idle.map(|pin| (pin.path().to_owned(), pin.last_used())).collect()
    }

    pub fn draft(&self) -> Result<Draft> {
        let draft = tempfile::tempdir_in(self.folder.join(SCRATCH))?;
        Ok(Draft(draft.keep(), self.runtime.clone()))
    }

    pub fn commit(&self, draft: Draft, name: &str) -> Result<Pin> {
        let path = self.folder.join(ENTRIES).join(name);
        crate::crash::point("layers.commit");
        fs::rename(draft.path(), &path)
            .with_context(|| format!("cannot make {}", path.display()))?;
        Ok(self.index(path))
    }

    /// Takes all of `names` off the shelf, or none if one is pinned or gone. Their files go when the
    /// drafts are dropped.
    pub fn remove(&self, names: &[String]) -> Result<Option<Vec<Draft>>> {
        let mut entries = self.entries.lock();
        let idle = |name| entries.get(name).is_some_and(Pin::is_idle);
        if !names.iter().all(idle) {
            return Ok(None);
        }
        let mut drafts = Vec::new();
        for name in names {
            drafts.push(self.take_out(entries[name].path())?);
            entries.remove(name);
        }
        Ok(Some(drafts))
    }

    /// As [`Self::remove`], and blocks until the space is free.
    pub fn evict(&self, names: &[String]) -> Result<bool> {
        let Some(drafts) = self.remove(names)? else {
            return Ok(false);
        };
        for draft in drafts {
            self.runtime.block_on(remove_tree(draft.path()))?;
        }
        Ok(true)
    }

    /// Makes nothing new, because the disk may have no room or no inode left.
    fn take_out(&self, entry: &Path) -> Result<Draft> {
        let aside = self.folder.join(SCRATCH).join(format!("{:x}", fastrand::u128(..)));
        if entry.try_exists()? {
            fs::rename(entry, &aside)
                .with_context(|| format!("cannot remove {}", entry.display()))?;
        }
        Ok(Draft(aside, self.runtime.clone()))
    }

    fn index(&self, path: PathBuf) -> Pin {
        let pin = Pin(Arc::new(path));
        self.entries.lock().insert(pin.name(), pin.clone());
        pin
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn put(shelf: &Shelf, name: &str) -> Pin {
        let draft = shelf.draft().unwrap();
        fs::write(draft.path().join("file"), name).unwrap();
        shelf.commit(draft, name).unwrap()
    }

    #[tokio::test]
    async fn a_pinned_entry_stays_and_holds_back_its_group() {
        let folder = tempfile::tempdir().unwrap();
        let shelf = Shelf::open(folder.path().into()).unwrap();
        let pin = put(&shelf, "a");
        let idle = put(&shelf, "b").path().to_owned();
        assert_eq!(shelf.idle().len(), 1);
        assert_eq!(shelf.idle()[0].0, idle);
        assert!(shelf.remove(&shelf.names()).unwrap().is_none());
        assert!(idle.exists());

        drop(pin);
        assert!(shelf.remove(&shelf.names()).unwrap().is_some());
        assert!(!idle.exists() && shelf.get("a").is_none());
    }

    #[tokio::test]
    async fn an_entry_that_could_not_be_removed_stays_on_the_shelf() {
        let folder = tempfile::tempdir().unwrap();
        let shelf = Shelf::open(folder.path().into()).unwrap();
        let entry = put(&shelf, "a").path().to_owned();
        fs::remove_dir(folder.path().join(SCRATCH)).unwrap();
        assert!(shelf.remove(&shelf.names()).is_err());
        assert_eq!(shelf.names(), ["a"]);

        fs::create_dir(folder.path().join(SCRATCH)).unwrap();
        assert!(shelf.remove(&shelf.names()).unwrap().is_some());
        assert!(!entry.exists());
    }

    #[tokio::test]
    async fn a_restart_keeps_entries_but_no_drafts() {
        let folder = tempfile::tempdir().unwrap();
        put(&Shelf::open(folder.path().into()).unwrap(), "whole");
        let draft = folder.path().join(SCRATCH).join("half");
        fs::create_dir_all(draft.join("node_modules")).unwrap();

        let shelf = Shelf::open(folder.path().into()).unwrap();
        assert_eq!(shelf.names(), ["whole"]);
        let gone = async {
            while draft.exists() {
                tokio::time::sleep(std::time::Duration::from_millis(5)).await;
            }
        };
        let patience = std::time::Duration::from_secs(120);
        tokio::time::timeout(patience, gone).await.unwrap();
    }

    #[tokio::test]
    async fn an_entry_that_the_user_deleted_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let shelf = Shelf::open(folder.path().into()).unwrap();
        fs::rename(put(&shelf, "a").path(), folder.path().join("trash")).unwrap();
        assert!(shelf.get("a").is_none());
        put(&shelf, "a");
        assert!(shelf.get("a").is_some());
    }
}
