//! The pnpm store that a box's jobs share.
//!
//! The store is a stack of immutable generations, each holding what one fetch added. Everyone sees
//! it through an overlay of their own, so any version of pnpm may write to it, and nobody reads an
//! index while it changes. Only a fetch's writes are kept; all others go with their sandbox.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use tokio::sync::{Mutex, MutexGuard};
use walkdir::WalkDir;

use super::Request;
use super::inputs::make_parents;
use super::recipe::name_for;
use super::shelf::{Draft, Pin, Shelf};
use crate::sandbox::give;

/// The store's name in a sandbox, and its folder in a generation.
pub const MOUNT: &str = "pnpm-store";
/// The scope of jobs on the box's own image whose set-up has no variables.
const COMMON: &str = "common";
/// Ends the name of a generation that needs none below it.
const WHOLE: &str = "-whole";
/// Each lower slows an overlay's lookups, so a stack this deep is folded into one generation.
const DEEPEST: usize = 12;

pub struct Store {
    shelf: Shelf,
    writer: Mutex<()>,
    owner: Option<(u32, u32)>,
}

/// The right to add the next generation.
pub struct Writer<'a> {
    store: &'a Store,
    scope: &'a str,
    _turn: MutexGuard<'a, ()>,
}

impl Store {
    pub fn open(folder: PathBuf, owner: Option<(u32, u32)>) -> Result<Self> {
        let warm = folder.join("warm");
        let shelf = Shelf::open(folder)?;
        // The host's image may bring a first generation.
        if warm.is_dir() && shelf.names().is_empty() {
            let draft = shelf.draft()?;
            fs::rename(&warm, draft.path().join(MOUNT))?;
            shelf.commit(draft, &name(COMMON, 0, true))?;
        }
        Ok(Self { shelf, writer: Mutex::default(), owner })
    }

    pub fn shelf(&self) -> &Shelf {
        &self.shelf
    }

    /// The generations that make up the store now, the newest first.
    pub fn current(&self, scope: &str) -> Vec<Pin> {
        let mut stack = self.shelf.all();
        stack.retain(|pin| pin.name().starts_with(scope));
        let whole = stack.iter().rposition(|pin| pin.name().ends_with(WHOLE));
        stack.drain(..whole.unwrap_or(0));
        stack.reverse();
        // One that the user has deleted would fail every mount.
        stack.retain(|pin| self.shelf.get(&pin.name()).is_some());
        stack
    }

    pub fn is_busy(&self) -> bool {
        self.writer.try_lock().is_err()
    }

    pub async fn writer<'a>(&'a self, scope: &'a str) -> Writer<'a> {
        let _turn = self.writer.lock().await;
        Writer { store: self, scope, _turn }
    }

    /// When the store was last used, if nothing uses it now.
    pub fn idle_since(&self) -> Option<SystemTime> {
        let idle = self.shelf.idle();
        let last_used = idle.iter().map(|(_, last_used)| *last_used).max();
        last_used.filter(|_| idle.len() == self.shelf.names().len())
    }

    /// Empties the store. It goes whole, since its index names files in every generation.
    pub fn evict(&self) -> Result<bool> {
        self.shelf.evict(&self.shelf.names())
    }
}

impl Writer<'_> {
    /// Puts what a fetch wrote over `below` on top of the store. `whole` says that the draft
    /// holds a copy of `below` too.
    pub async fn commit(self, draft: Draft, below: Vec<Pin>, whole: bool) -> Result<()> {
        let Store { shelf, owner, .. } = self.store;
        let fold = !whole && below.len() >= DEEPEST;
        if fold {
            let (lowers, top, owner) = (lowers(&below), draft.path().join(MOUNT), *owner);
            let link = move || (lowers.iter()).try_for_each(|lower| link_under(lower, &top, owner));
            let folded = tokio::task::spawn_blocking(link).await?;
            folded.context("cannot fold the pnpm store")?;
        }
        let mut earlier = shelf.names();
        earlier.retain(|name| name.starts_with(self.scope));
        let number = |name: &String| name.split('-').nth(1)?.parse::<u64>().ok();
        let next = earlier.last().and_then(number).map_or(0, |last| last + 1);
        shelf.commit(draft, &name(self.scope, next, whole || fold || below.is_empty()))?;

        drop(below);
        let _current = self.store.current(self.scope);
        for name in earlier {
            shelf.remove(&[name])?;
        }
        Ok(())
    }
}

/// Which stack a job shares. Its image and set-up's variables decide what program the fetch really is, so a
/// job that chooses either shares only with those that chose the same.
pub fn scope(Request { spec, env, sandbox, .. }: &Request) -> String {
    if spec.image.is_none() && env.setup.is_empty() {
        return COMMON.to_owned();
    }
    name_for(&serde_json::json!([sandbox.image_digest(), env.setup]))
}

pub fn lowers(generations: &[Pin]) -> Vec<PathBuf> {
    let folder = |generation: &Pin| generation.path().join(MOUNT);
    generations.iter().map(folder).collect()
}

/// Moves pnpm's global virtual store from one view of the store to another. `node_modules` links
/// into it, so it belongs to a layer, and must not go when the shared store is evicted.
pub fn move_links(from: &Path, to: &Path, owner: Option<(u32, u32)>) -> Result<()> {
    fs::create_dir(to)?;
    // `store/VERSION/links`
    for entry in WalkDir::new(from).min_depth(3).max_depth(3) {
        let entry = entry?;
        if entry.file_name() == "links" && entry.file_type().is_dir() {
            let links = entry.path().strip_prefix(from)?;
            make_parents(to, links, owner)?;
            fs::rename(entry.path(), to.join(links))?;
        }
    }
    Ok(())
}

fn name(scope: &str, number: u64, whole: bool) -> String {
    format!("{scope}-{number:012}{}", if whole { WHOLE } else { "" })
}

/// Hard-links into `upper` what it lacks of `lower`. A whiteout is linked like any file, and so goes
/// on hiding what lies further down.
fn link_under(lower: &Path, upper: &Path, owner: Option<(u32, u32)>) -> Result<()> {
    let mut entries = WalkDir::new(lower).min_depth(1).into_iter();
    while let Some(entry) = entries.next().transpose()? {
        let target = upper.join(entry.path().strip_prefix(lower)?);
        match (target.symlink_metadata(), entry.file_type().is_dir()) {
            (Ok(above), true) if !above.is_dir() => entries.skip_current_dir(),
            (Ok(_), _) => {}
            (Err(_), true) => fs::create_dir(&target).and_then(|()| give(&target, owner))?,
            (Err(_), false) => fs::hard_link(entry.path(), &target)?,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn fetch(store: &Store, package: usize) {
        let writer = store.writer(COMMON).await;
        let draft = store.shelf.draft().unwrap();
        let top = draft.path().join(MOUNT);
        fs::create_dir_all(top.join("files")).unwrap();
        fs::write(top.join(format!("files/{package}")), "").unwrap();
        fs::write(top.join("index.db"), package.to_string()).unwrap();
        writer.commit(draft, store.current(COMMON), false).await.unwrap();
    }

    #[tokio::test]
    async fn a_deep_stack_is_folded_and_what_a_job_still_uses_stays() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path().into(), None).unwrap();
        fetch(&store, 0).await;
        let job = store.current(COMMON);
        for package in 1..DEEPEST {
            fetch(&store, package).await;
        }
        assert_eq!(store.current(COMMON).len(), DEEPEST);

        fetch(&store, DEEPEST).await;
        let [whole] = &lowers(&store.current(COMMON))[..] else {
            panic!("not folded");
        };
        let index = fs::read_to_string(whole.join("index.db")).unwrap();
        assert_eq!(index, DEEPEST.to_string());
        let packages = fs::read_dir(whole.join("files")).unwrap().count();
        assert_eq!(packages, DEEPEST + 1);
        assert_eq!(store.shelf.names().len(), 2);
        assert!(lowers(&job)[0].join("files/0").exists());
        assert_eq!(store.idle_since(), None);

        drop(job);
        assert!(store.idle_since().is_some());
    }

    #[tokio::test]
    async fn a_warm_store_from_the_image_is_the_first_generation() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir_all(folder.path().join("warm/store/v11")).unwrap();
        let store = Store::open(folder.path().into(), None).unwrap();
        fetch(&store, 1).await;
        let lowers = lowers(&store.current(COMMON));
        assert!(lowers[0].join("files/1").exists());
        assert!(lowers[1].join("store/v11").is_dir());
        assert!(store.current("another").is_empty());
    }
}
