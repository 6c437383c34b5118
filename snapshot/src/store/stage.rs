//! Lays a tree out as a workspace: as a difference over a seed, or as a plain copy.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;

use super::checkout::{now, past_second};
use super::lock;
use super::repository::Packs;
use super::seeds::Seed;
use super::tree::Tree;
use crate::diff::Diff;
use crate::folders::any_has;
use crate::node::{Entry, Mode, Node};
use crate::path::RelPath;

/// A difference that costs more than so many small files, or than a hundredth of the tree, is worth
/// a new seed.
const LARGE_DIFFERENCE: u64 = 200;

#[derive(Clone, Debug)]
pub struct Staged {
    /// The overlay's lower folders, topmost first.
    pub lowers: Vec<PathBuf>,
}

impl Tree {
    /// Fills `upper`, so that an overlay of it shows this tree and its `.git` over `layers`.
    pub fn stage(&self, upper: &Path, layers: &[PathBuf]) -> Result<Staged> {
        let shelf = &self.shelf;
        let mut seed = match shelf.seeds.nearest(&self.root) {
            Some(seed) => seed,
            None => self.new_seed()?,
        };
        let old = seed.tree.clone();
        let mut diff = Diff::between(&old, &self.root);
        let mut hidden = Hidden::by(&diff, &old, &self.root);
        if hidden.whiteouts.iter().chain(&hidden.reshaped).any(|path| any_has(layers, path)) {
            // What hides part of this seed would hide part of the layer too.
            seed = shelf.seeds.of(shelf, &self.root)?;
            (diff, hidden) = Default::default();
        }

        let checkout = shelf.checkout(upper);
        checkout.hand_over()?;
        checkout.white_out(&hidden.whiteouts)?;
        checkout.write(&diff.written, self.mark_changes())?;
        let mut lowers = vec![self.dot_git_over(&seed)?, seed.folder.clone()];
        lowers.extend_from_slice(layers);
        *lock(&self.seed) = Some(seed);
        Ok(Staged { lowers })
    }

    /// Writes this tree and its `.git` into `folder`, over what is there.
    pub fn copy_to(&self, folder: &Path) -> Result<()> {
        let checkout = self.shelf.checkout(folder);
        let committed =
            |entry: &&Entry| self.history.tree.get(entry.path.as_bytes()) == Some(entry);
        let (unchanged, changed): (Vec<_>, Vec<_>) = self.entries().partition(committed);
        let mtime = past_second();
        checkout.hand_over()?;
        checkout.write(&unchanged, Duration::from_secs(mtime))?;
        checkout.write(&changed, self.mark_changes())?;
        checkout.clear(b".git")?;
        self.history.write_dot_git(&self.shelf, folder, &self.root, mtime, Packs::Copied)
    }

    /// Writes the chosen files into `folder`, and no `.git`.
    pub fn copy_only(&self, folder: &Path, mut chosen: impl FnMut(&Entry) -> bool) -> Result<()> {
        let checkout = self.shelf.checkout(folder);
        checkout.hand_over()?;
        let entries: Vec<_> = self.entries().filter(|entry| chosen(entry)).collect();
        checkout.write(&entries, now())
    }

    /// The mtime for the files that differ from the seed or the commit.
    fn mark_changes(&self) -> Duration {
        let now = now();
        *lock(&self.changed_at) = now;
        now
    }

    /// Whether a file of the workspace has an mtime that it was laid out with.
    pub(crate) fn is_own_mtime(&self, mtime: SystemTime) -> bool {
        let mtime = mtime.duration_since(UNIX_EPOCH).unwrap_or_default();
        mtime.subsec_nanos() == 0 || mtime == *lock(&self.changed_at)
    }

    /// Work that makes later jobs quick and keeps the store in bounds, for when no caller waits.
    pub fn maintain(&self) -> Result<()> {
        let shelf = &self.shelf;
        if shelf.seeds.nearest(&self.root).is_some_and(|seed| is_far(&seed.tree, &self.root)) {
            self.dot_git_over(&*self.new_seed()?)?;
        }
        shelf.seeds.trim(&shelf.scratch)?;
        self.history.tidy(shelf)?;
        shelf.tidy()
    }

    /// A seed of HEAD where that is near, since other worktrees will be near it too.
    fn new_seed(&self) -> Result<Arc<Seed>> {
        let head = &self.history.tree;
        self.shelf.seeds.of(&self.shelf, if is_far(head, &self.root) { &self.root } else { head })
    }

    /// A lower folder that holds only `.git`, made once for a history and a seed.
    fn dot_git_over(&self, seed: &Seed) -> Result<PathBuf> {
        let folder = self.history.dot_git_for(&seed.name());
        if !folder.exists() {
            self.shelf.scratch.build(&folder, |root| {
                self.history.write_dot_git(&self.shelf, root, &seed.tree, seed.mtime, Packs::Linked)
            })?;
        }
        Ok(folder)
    }
}

fn is_far(base: &Node, tree: &Node) -> bool {
    Diff::between(base, tree).cost() > LARGE_DIFFERENCE.max(tree.tally.files / 100)
}

/// The paths at which a seed must not show through.
#[derive(Default)]
struct Hidden {
    /// Files and whole folders that are gone.
    whiteouts: Vec<RelPath>,
    /// Files that became folders. The folder on top hides them by itself.
    reshaped: Vec<RelPath>,
}

impl Hidden {
    fn by(diff: &Diff, old: &Node, new: &Node) -> Self {
        let mut hidden = Self::default();
        for entry in &diff.removed {
            match entry.path.lineage().find(|path| !new.has_folder(path.as_bytes())) {
                None => hidden.reshaped.push(entry.path.clone()),
                // A file on top hides the folder that it replaces.
                Some(path) if new.get(path.as_bytes()).is_some() => {}
                Some(path) => hidden.whiteouts.push(path),
            }
        }
        hidden.whiteouts.dedup();
        let emptied = diff.written.iter().filter(|entry| entry.mode == Mode::Folder);
        hidden
            .reshaped
            .extend(emptied.filter_map(|entry| Some(old.get(entry.path.as_bytes())?.path.clone())));
        hidden
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(path: &str) -> Entry {
        Entry { mode: Mode::File, ..Entry::folder(RelPath::new(path).unwrap()) }
    }

    #[test]
    fn a_large_tree_is_far_from_a_seed_past_a_hundredth_of_its_files() {
        let files: Vec<_> = (0..20_100).map(|n| file(&format!("{n:05}"))).collect();
        let without = |count: usize| Node::build(files[count..].to_vec()).unwrap();
        let tree = without(0);
        assert_eq!([201, 202].map(|count| is_far(&without(count), &tree)), [false, true]);
    }

    #[test]
    fn only_what_nothing_covers_is_whited_out() {
        let old = [
            "a/gone",
            "a/kept",
            "b/c/gone",
            "b/gone",
            "edited",
            "emptied",
            "to-file/x",
            "to-folder",
        ];
        let old = Node::build(old.map(file)).unwrap();
        let edited = Entry { size: 1, ..file("edited") };
        let emptied = Entry { mode: Mode::Folder, ..file("emptied") };
        let new =
            Node::build([file("a/kept"), edited, emptied, file("to-file"), file("to-folder/x")])
                .unwrap();
        let Hidden { whiteouts, reshaped } = Hidden::by(&Diff::between(&old, &new), &old, &new);
        assert_eq!(
            format!("{whiteouts:?} {reshaped:?}"),
            r#"["a/gone", "b"] ["to-folder", "emptied"]"#
        );
    }
}
