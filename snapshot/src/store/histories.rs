//! The histories that callers sent. Each is a folder with its refs, its index and the `.git`s made of it.
//!
//! HEAD's files are taken out of the pack and stored as a tree like any other. A worktree that is
//! close to its commit then has almost nothing more to send, whichever machine it is on.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use blake3::Hash;
use testbed_protocol::limits::MIB;

use super::index::Index;
use super::repository::{Packs, Repository, check_refs};
use super::shelf::Shelf;
use super::{Scratch, lock};
use crate::folders::children;
use crate::git::{Blobs, ObjectFormat, Oid};
use crate::message::{Commits, Depth, History};
use crate::node::{Entry, Mode, Node, Tally};
use crate::path::RelPath;
use crate::record;
use crate::wire::Wire;

/// Enough for every worktree of a team to keep its own.
const KEPT: usize = 64;
const OVER_SEEDS: &str = "over";

pub struct Stored {
    pub key: Hash,
    folder: PathBuf,
    pub history: History,
    /// The files of HEAD.
    pub tree: Arc<Node>,
}

impl Stored {
    fn index(&self) -> Result<Index> {
        Index::read(&self.folder.join("index"), self.history.format)
    }

    /// Where its `.git` for the workspaces over one seed is kept.
    pub fn dot_git_for(&self, seed: &str) -> PathBuf {
        self.folder.join(OVER_SEEDS).join(seed)
    }

    /// Removes the `.git`s that were made for seeds which are gone.
    pub fn tidy(&self, shelf: &Shelf) -> Result<()> {
        for folder in children(&self.folder.join(OVER_SEEDS))? {
            let seed = folder.file_name().unwrap_or_default().to_string_lossy();
            if shelf.seeds.named(&seed).is_none() {
                // Another job's tidying may have been quicker.
                _ = shelf.scratch.take(&folder);
            }
        }
        Ok(())
    }

    /// Writes a `.git` into `root`, for a workspace in which the files of `base` have `mtime`.
    pub fn write_dot_git(
        &self,
        shelf: &Shelf,
        root: &Path,
        base: &Node,
        mtime: u64,
        packs: Packs,
    ) -> Result<()> {
        let clean =
            |path: &[u8]| self.tree.get(path).filter(|&entry| base.get(path) == Some(entry));
        let index = self.index()?.stamped(mtime, |path| Some(clean(path)?.size))?;
        let _steady = lock(&shelf.histories.packs);
        let repository = Repository::of(&shelf.folder, self.history.format);
        repository.write_dot_git(&shelf.checkout(root), &self.history, &index, packs)
    }
}

pub struct Histories {
    project: PathBuf,
    /// The last used first.
    stored: Mutex<Vec<Arc<Stored>>>,
    /// Held while packs are merged, or handed to a job.
    packs: Mutex<()>,
}

impl Histories {
    pub fn open(
        project: &Path,
        scratch: &Scratch,
        find: impl Fn(Hash) -> Option<Arc<Node>>,
    ) -> Result<Self> {
        let all = project.join("histories");
        fs::create_dir_all(&all)?;
        let mut folders = children(&all)?;
        folders.sort_by_cached_key(|folder| std::cmp::Reverse(Shelf::last_used(folder)));
        let mut stored = Vec::new();
        for folder in folders {
            let load = || {
                let (key, history, tree) = record::load(&folder.join("record"))?;
                Some(Arc::new(Stored { key, folder: folder.clone(), history, tree: find(tree)? }))
            };
            match load() {
                Some(history) => stored.push(history),
                None => drop(scratch.take(&folder)?),
            }
        }
        Ok(Self {
            project: project.to_owned(),
            stored: Mutex::new(stored),
            packs: Mutex::default(),
        })
    }

    pub fn get(&self, key: &Hash) -> Option<Arc<Stored>> {
        let mut stored = lock(&self.stored);
        let found = stored.iter().position(|history| history.key == *key)?;
        stored[..=found].rotate_right(1);
        Some(stored[0].clone())
    }

    /// Commits that the box holds. Shallow histories would cut a full one short, so the two
    /// kinds are not mixed.
    pub fn held(&self, depth: Depth) -> Commits {
        let (mut tips, mut shallow) = (BTreeSet::new(), BTreeSet::new());
        for stored in lock(&self.stored).iter().filter(|stored| stored.history.depth == depth) {
            tips.extend(stored.history.commits.tips.iter().cloned());
            shallow.extend(stored.history.commits.shallow.iter().cloned());
        }
        Commits { tips: tips.into_iter().collect(), shallow: shallow.into_iter().collect() }
    }

    pub fn tidy(&self, scratch: &Scratch) -> Result<()> {
        self.forget_idle(KEPT, scratch)?;
        let _alone = lock(&self.packs);
        [ObjectFormat::Sha1, ObjectFormat::Sha256]
            .into_iter()
            .try_for_each(|format| Repository::of(&self.project, format).repack())
    }

    /// Removes all but the `keep` last used and those that a job has.
    pub fn forget_idle(&self, keep: usize, scratch: &Scratch) -> Result<()> {
        let mut stored = lock(&self.stored);
        let from = keep.min(stored.len());
        let idle = stored.extract_if(from.., |history| Arc::strong_count(history) == 1);
        let doomed: Result<Vec<_>> = idle.map(|history| scratch.take(&history.folder)).collect();
        drop(stored);
        doomed.map(drop)
    }
}

/// Takes the answer to `Need::History`.
pub fn receive(shelf: &Shelf, key: Hash, wire: &mut Wire<impl Read>) -> Result<Arc<Stored>> {
    let history: History = wire.receive_within(MIB)?;
    check_refs(&history)?;
    let repository = Repository::of(&shelf.folder, history.format);
    repository.create(history.format, &shelf.scratch)?;
    repository.receive(wire)?;

    let draft = shelf.scratch.folder()?;
    fs::create_dir(draft.path().join(OVER_SEEDS))?;
    let index = draft.path().join("index");
    let commit = history.commit.as_ref().map_or("--empty", Oid::as_str);
    repository.git().env("GIT_INDEX_FILE", &index).args(["read-tree", commit]).output()?;
    let tree = import(shelf, &repository, &Index::read(&index, history.format)?, &history)?;
    record::store(&draft.path().join("record"), &(key, &history, tree.id))?;

    let mut stored = lock(&shelf.histories.stored);
    if let Some(twin) = stored.iter().find(|other| other.key == key) {
        return Ok(twin.clone());
    }
    let folder = shelf.folder.join("histories").join(key.to_string());
    fs::rename(draft.path(), &folder)?;
    stored.insert(0, Arc::new(Stored { key, folder, history, tree }));
    Ok(stored[0].clone())
}

/// Stores the files that `index` lists, and returns their tree.
fn import(
    shelf: &Shelf,
    repository: &Repository,
    index: &Index,
    history: &History,
) -> Result<Arc<Node>> {
    let last_used = {
        let stored = lock(&shelf.histories.stored);
        if let Some(same) = stored.iter().find(|other| other.history.commit == history.commit) {
            return Ok(same.tree.clone());
        }
        stored.first().cloned()
    };
    // Most blobs are also in the last commit, and need not be read again.
    let mut blobs = HashMap::new();
    if let Some(last) = &last_used {
        for listed in last.index()?.entries()? {
            if let Some(entry) = last.tree.get(listed.path) {
                blobs.insert(listed.oid(), Some((entry.hash, entry.size)));
            }
        }
    }

    let listed = index.entries()?;
    let mut tally = Tally::default();
    let mut unknown = Vec::new();
    for oid in listed.iter().filter(|listed| listed.mode != Mode::Folder).map(|listed| listed.oid())
    {
        blobs.entry(oid.clone()).or_insert_with(|| {
            unknown.push(oid);
            None
        });
    }
    let mut contents = Blobs::open(repository.git(), &unknown)?;
    shelf.content.add(|segment| {
        for oid in unknown {
            let stored = contents.next(|blob, size| {
                tally.add(Tally::file(size))?;
                Ok((segment.add(blob, size)?, size))
            })?;
            blobs.insert(oid, stored);
        }
        Ok(())
    })?;

    // A partial clone lacks some blobs. Whatever is left out here, the caller sends if it is on disk.
    let entry = |listed: &super::index::IndexEntry| {
        let path = RelPath::new(listed.path).ok()?;
        if listed.mode == Mode::Folder {
            return Some(Entry::folder(path));
        }
        let (hash, size) = blobs[&listed.oid()]?;
        Some(Entry { path, mode: listed.mode, size, hash })
    };
    let mut entries: Vec<_> = listed.iter().filter_map(entry).collect();
    entries.sort_by(|a, b| a.path.cmp(&b.path));
    let tree = Node::build(entries)?;
    let nodes = tree.nodes().into_iter().filter(|node| shelf.content.size(&node.id).is_none());
    shelf.content.add_small(nodes.map(|node| node.body.encode()).chain([Vec::new()]))?;
    shelf.forest.resolve(&shelf.content, tree.id)?.ok().context("HEAD's files were not all stored")
}
