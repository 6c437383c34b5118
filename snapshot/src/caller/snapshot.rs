//! A worktree at one moment. Its contents are in git's object store or in frozen copies.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use blake3::Hash;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::cache::Scanned;
use super::history::Refs;
use super::state::Frozen;
use crate::git::{Git, fields};
use crate::node::{Entry, Mode, Node};
use crate::record;

pub struct Snapshot {
    pub(super) root: Arc<Node>,
    pub(super) contents: Contents,
    pub(super) frozen: Frozen,
    /// Keeps other scans from removing the frozen copies. A loaded snapshot has its own.
    pub(super) _lock: Option<File>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Contents {
    pub worktree: PathBuf,
    pub files: Vec<Scanned>,
    pub refs: Refs,
    pub gifts: Vec<Bytes>,
}

impl Snapshot {
    /// Depends on the files' paths, modes and bytes, and on nothing else.
    pub fn id(&self) -> Hash {
        self.root.id
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.root.entries()
    }

    pub fn files(&self) -> u64 {
        self.root.tally.files
    }

    pub fn bytes(&self) -> u64 {
        self.root.tally.bytes
    }

    /// The commit that was checked out, if there was one.
    pub fn head(&self) -> Option<&str> {
        self.contents.refs.commit.as_ref().map(|commit| commit.as_str())
    }

    /// The files whose bytes are not HEAD's: what a box that has the history may still lack.
    pub fn uncommitted(&self) -> Result<Vec<&Entry>> {
        let git = Git::at(&self.contents.worktree).args(["ls-tree", "-r", "-z"]);
        let listing =
            self.head().map(|head| git.args([head]).output()).transpose()?.unwrap_or_default();
        // A line is a mode and " blob ", then the id, a tab and the path.
        let committed: HashSet<_> = fields(&listing, 0).map(|line| line.slice(12..)).collect();
        let differs = |file: &&Scanned| {
            let line = [file.blob.as_str().as_bytes(), file.entry.path.as_bytes()].join(&b'\t');
            file.entry.mode != Mode::Folder && !committed.contains(&line[..])
        };
        Ok(self.contents.files.iter().filter(differs).map(|file| &file.entry).collect())
    }

    /// Writes into `folder` all that another process needs to [`load`](Self::load) this snapshot.
    pub fn save(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        let own = Frozen(folder.to_owned());
        let frozen = self.contents.files.iter().filter(|file| file.frozen);
        for hash in frozen.map(|file| &file.entry.hash).collect::<HashSet<_>>() {
            let (from, to) = (self.frozen.path(hash), own.path(hash));
            fs::hard_link(&from, &to)
                .or_else(|_| reflink_copy::reflink_or_copy(&from, &to).map(drop))?;
        }
        record::store(&folder.join("snapshot"), &self.contents)
    }

    pub fn load(folder: &Path) -> Result<Self> {
        let contents: Contents = record::load(&folder.join("snapshot"))
            .with_context(|| format!("{} holds no snapshot that can be read", folder.display()))?;
        let root = Node::build(contents.files.iter().map(|file| file.entry.clone()))?;
        Ok(Self { root, contents, frozen: Frozen(folder.to_owned()), _lock: None })
    }
}
