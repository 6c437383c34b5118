//! All that the store holds of one project. Projects share nothing.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard};
use std::time::SystemTime;

use anyhow::Result;

use super::checkout::Checkout;
use super::content::Content;
use super::forest::Forest;
use super::histories::Histories;
use super::seeds::Seeds;
use super::{Owner, Scratch, lock};
use crate::node::Node;

/// The last trees received keep their content, since the next ones will be much like them.
const RECENT_TREES: usize = 64;
/// Every sync with news adds a segment. Dead ones are swept after so many more.
const SEGMENTS_PER_SWEEP: u64 = 256;

pub struct Shelf {
    pub folder: PathBuf,
    pub scratch: Scratch,
    pub owner: Owner,
    pub content: Content,
    pub forest: Forest,
    pub histories: Histories,
    pub seeds: Seeds,
    recent: Mutex<Vec<Arc<Node>>>,
    /// Shared by those who rely on content that no node refers to yet. A sweep needs it alone.
    gathering: RwLock<()>,
    /// Held while tidying. It holds the count of segments at the last sweep.
    swept_at: Mutex<u64>,
}

impl Shelf {
    pub fn open(folder: &Path, scratch: Scratch, owner: Owner) -> Result<Self> {
        let content = Content::open(folder.join("content"), scratch.clone())?;
        let forest = Forest::default();
        let find = |root| forest.complete(&content, root);
        Ok(Self {
            histories: Histories::open(folder, &scratch, find)?,
            seeds: Seeds::open(folder, &scratch, find)?,
            folder: folder.to_owned(),
            swept_at: Mutex::new(content.segments_made()),
            recent: Mutex::default(),
            gathering: RwLock::default(),
            scratch,
            owner,
            content,
            forest,
        })
    }

    pub fn last_used(folder: &Path) -> SystemTime {
        fs::metadata(folder).and_then(|folder| folder.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
    }

    pub fn gather(&self) -> RwLockReadGuard<'_, ()> {
        self.gathering.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn remember(&self, root: &Arc<Node>) -> Result<()> {
        let mut recent = lock(&self.recent);
        recent.retain(|other| other.id != root.id);
        recent.insert(0, root.clone());
        recent.truncate(RECENT_TREES);
        Ok(File::open(&self.folder)?.set_modified(SystemTime::now())?)
    }

    pub fn checkout<'a>(&'a self, root: &'a Path) -> Checkout<'a> {
        Checkout { root, content: &self.content, owner: self.owner }
    }

    /// Keeps the counts of histories, packs and segments in bounds.
    pub fn tidy(&self) -> Result<()> {
        let Ok(swept_at) = self.swept_at.try_lock() else {
            return Ok(());
        };
        self.histories.tidy(&self.scratch)?;
        if self.content.segments_made() >= *swept_at + SEGMENTS_PER_SWEEP {
            self.sweep(swept_at)?;
        }
        Ok(())
    }

    /// Removes the content that no job and no seed uses, and says whether there was any.
    pub fn shrink(&self) -> Result<bool> {
        lock(&self.recent).clear();
        self.histories.forget_idle(1, &self.scratch)?;
        self.sweep(lock(&self.swept_at))
    }

    fn sweep(&self, mut swept_at: MutexGuard<u64>) -> Result<bool> {
        let Ok(_alone) = self.gathering.try_write() else {
            return Ok(false);
        };
        *swept_at = self.content.segments_made();
        let nodes = self.forest.living();
        let contents = nodes.iter().flat_map(|node| node.own_entries()).map(|entry| entry.hash);
        self.content.retain(contents.chain(nodes.iter().map(|node| node.id)))
    }
}
