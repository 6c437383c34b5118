//! What a worktree's scans keep between them, in a private folder outside the worktree.
//!
//! Any number of scans share it. A frozen file stays for as long as a snapshot may need it: each holds
//! a shared lock, and files are removed only under the exclusive one.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use blake3::Hash;

use super::cache::Cache;
use crate::folders::children;
use crate::record::{load, store};

/// A worktree's state is dropped when no scan has changed it for this long.
const ABANDONED: Duration = Duration::from_hours(7 * 24);

/// Copies of the contents that git could not give back, each named by its hash.
pub struct Frozen(pub PathBuf);

impl Frozen {
    pub fn path(&self, hash: &Hash) -> PathBuf {
        self.0.join(hash.to_string())
    }
}

pub struct State {
    folder: PathBuf,
    pub frozen: Frozen,
    /// What `frozen` held at the start.
    pub held: HashSet<Hash>,
    pub cache: Cache,
    pub lock: File,
}

impl State {
    pub fn open(folder: PathBuf) -> Result<Self> {
        let frozen = Frozen(folder.join("frozen"));
        let first = !frozen.0.exists();
        DirBuilder::new().recursive(true).mode(0o700).create(&frozen.0)?;
        let lock = File::open(&folder)?;
        let cache: Cache = load(&folder.join("cache")).unwrap_or_default();
        if lock.try_lock().is_ok() {
            let files = cache.files.iter().filter(|file| file.frozen);
            let wanted: HashSet<_> = files.map(|file| frozen.path(&file.entry.hash)).collect();
            for path in children(&frozen.0)?.into_iter().filter(|path| !wanted.contains(path)) {
                fs::remove_file(path)?;
            }
        }
        lock.lock_shared()?;
        if first && let Some(all) = folder.parent() {
            for other in children(all)?.iter().filter(|other| is_abandoned(other)) {
                _ = fs::remove_dir_all(other);
            }
        }
        let named = |path: PathBuf| Hash::from_hex(path.file_name()?.as_encoded_bytes()).ok();
        let held = children(&frozen.0)?.into_iter().filter_map(named).collect();
        Ok(Self { folder, frozen, held, cache, lock })
    }

    pub fn save(&self, cache: &Cache) -> Result<()> {
        store(&self.folder.join("cache"), cache)
    }
}

fn is_abandoned(folder: &Path) -> bool {
    let age = fs::metadata(folder).ok().and_then(|folder| folder.modified().ok()?.elapsed().ok());
    age.is_some_and(|age| age > ABANDONED)
        && File::open(folder).is_ok_and(|lock| lock.try_lock().is_ok())
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn a_worktrees_first_scan_drops_the_state_that_nobody_has_used_for_a_week() {
        let all = tempfile::tempdir().unwrap();
        let open = |name| State::open(all.path().join(name)).unwrap();
        let _in_use = open("in use");
        for (name, days) in [("in use", 8), ("old", 8), ("young", 6)] {
            let folder = all.path().join(name);
            fs::create_dir_all(&folder).unwrap();
            let then = SystemTime::now() - Duration::from_hours(24 * days);
            File::open(folder).unwrap().set_modified(then).unwrap();
        }
        let left = || ["in use", "old", "young"].map(|name| all.path().join(name).exists());
        open("in use");
        assert_eq!(left(), [true; 3]);
        open("new");
        assert_eq!(left(), [true, false, true]);
    }
}
