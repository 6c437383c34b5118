//! Seeds: whole trees on disk that never change, to lie under many workspaces.
//!
//! A seed's folder is named by its tree and by the one mtime that all its files have.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use blake3::Hash;

use super::checkout::past_second;
use super::shelf::Shelf;
use super::{Scratch, lock};
use crate::diff::unshared_leaves;
use crate::folders::children;
use crate::node::Node;

/// Enough for a few branches that are far apart.
const KEPT: usize = 6;

pub struct Seed {
    pub folder: PathBuf,
    pub tree: Arc<Node>,
    pub mtime: u64,
    last_used: Mutex<SystemTime>,
}

impl Seed {
    pub fn name(&self) -> String {
        name(&self.tree, self.mtime)
    }
}

fn name(tree: &Node, mtime: u64) -> String {
    format!("{}-{mtime}", tree.id)
}

/// A seed is in use for as long as anything but this list holds it.
pub struct Seeds {
    all: Mutex<Vec<Arc<Seed>>>,
    /// Held while one is built, so that two jobs do not build the same.
    building: Mutex<()>,
}

pub fn on_disk(project: &Path) -> Vec<PathBuf> {
    children(&project.join("seeds")).unwrap_or_default()
}

impl Seeds {
    pub fn open(
        project: &Path,
        scratch: &Scratch,
        find: impl Fn(Hash) -> Option<Arc<Node>>,
    ) -> Result<Self> {
        let last_used = Shelf::last_used(project);
        fs::create_dir_all(project.join("seeds"))?;
        let mut all = Vec::new();
        for folder in on_disk(project) {
            let load = || {
                let (tree, mtime) = folder.file_name()?.to_str()?.split_once('-')?;
                let (tree, mtime) = (find(tree.parse().ok()?)?, mtime.parse().ok()?);
                Some(Arc::new(Seed {
                    folder: folder.clone(),
                    tree,
                    mtime,
                    last_used: last_used.into(),
                }))
            };
            match load() {
                Some(seed) => all.push(seed),
                None => drop(scratch.take(&folder)?),
            }
        }
        Ok(Self { all: Mutex::new(all), building: Mutex::default() })
    }

    pub fn named(&self, name: &str) -> Option<Arc<Seed>> {
        lock(&self.all).iter().find(|seed| seed.name() == name).cloned()
    }

    pub fn nearest(&self, tree: &Node) -> Option<Arc<Seed>> {
        let distance = |seed: &Arc<Seed>| {
            unshared_leaves(&seed.tree, tree).iter().map(Vec::len).sum::<usize>()
        };
        let all = lock(&self.all).clone();
        let seed = all.into_iter().min_by_key(distance)?;
        *lock(&seed.last_used) = SystemTime::now();
        Some(seed)
    }

    /// The seed of exactly `tree`, built if there is none.
    pub fn of(&self, shelf: &Shelf, tree: &Arc<Node>) -> Result<Arc<Seed>> {
        let _alone = lock(&self.building);
        if let Some(seed) = self.nearest(tree).filter(|seed| seed.tree.id == tree.id) {
            return Ok(seed);
        }
        let mtime = past_second();
        let folder = shelf.folder.join("seeds").join(name(tree, mtime));
        let entries: Vec<_> = tree.entries().collect();
        shelf.scratch.build(&folder, |root| {
            shelf.checkout(root).write(&entries, Duration::from_secs(mtime))
        })?;
        let last_used = SystemTime::now().into();
        let seed = Arc::new(Seed { folder, tree: tree.clone(), mtime, last_used });
        lock(&self.all).push(seed.clone());
        Ok(seed)
    }

    /// Those that no job uses, the last used first.
    pub fn idle(&self) -> Vec<(PathBuf, SystemTime)> {
        let all = lock(&self.all);
        let idle = all.iter().filter(|seed| Arc::strong_count(seed) == 1);
        let mut idle: Vec<_> =
            idle.map(|seed| (seed.folder.clone(), *lock(&seed.last_used))).collect();
        idle.sort_by_key(|&(_, last_used)| std::cmp::Reverse(last_used));
        idle
    }

    pub fn evict(&self, folder: &Path, scratch: &Scratch) -> Result<bool> {
        let mut all = lock(&self.all);
        let idle = |seed: &Arc<Seed>| seed.folder == folder && Arc::strong_count(seed) == 1;
        let Some(found) = all.iter().position(idle) else {
            return Ok(false);
        };
        let doomed = scratch.take(folder)?;
        all.remove(found);
        drop(all);
        doomed.close()?;
        Ok(true)
    }

    pub fn trim(&self, scratch: &Scratch) -> Result<()> {
        self.idle()
            .iter()
            .skip(KEPT)
            .try_for_each(|(folder, _)| self.evict(folder, scratch).map(drop))
    }
}
