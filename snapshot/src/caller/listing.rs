//! Asks git which files make up a worktree: the tracked, and the untracked that are not ignored.
//!
//! Only names come from git. What it believes about their contents decides nothing.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bytes::Bytes;
use testbed_protocol::Problem;

use super::worktree::Worktree;
use crate::git::{Git, Oid, Running, fields};
use crate::path::{RelPath, as_path, join, printable};

pub struct Listed {
    pub path: RelPath,
    pub origin: Origin,
}

pub enum Origin {
    /// With the blob that the index names, which may not be what is on disk.
    Tracked(Oid),
    Submodule,
    /// Tracked by a submodule or another repository inside the worktree.
    Nested,
    Untracked,
}

/// The searches for untracked files. They are the slow part, so they run while the rest goes on.
pub struct Listing<'a> {
    worktree: &'a Worktree,
    /// Of the worktree, or of a repository inside it.
    root: PathBuf,
    searches: Vec<Running>,
}

impl<'a> Listing<'a> {
    pub fn start(worktree: &'a Worktree, root: &Path, include: &[String]) -> Result<Self> {
        let others = || Git::at(root).args(["ls-files", "-z", "--others"]);
        let mut searches = vec![others().args(["--exclude-standard"]).spawn()?];
        if !include.is_empty() {
            searches.push(others().args(["--"]).args(pathspecs(include)).spawn()?);
        }
        Ok(Self { worktree, root: root.to_owned(), searches })
    }

    /// In the order of a tree, which is not quite git's.
    pub fn tracked(&self) -> Result<Vec<Listed>> {
        let index = Git::at(&self.root).args(["ls-files", "-z", "--stage"]).output()?;
        let mut listed = Vec::new();
        // A line is: mode, space, object id, space, stage, tab, path.
        for line in fields(&index, 0) {
            let tab =
                line.iter().position(|&byte| byte == b'\t').context("git gave a bad listing")?;
            let path = checked(line.slice(tab + 1..))?;
            let origin = if line.starts_with(b"160000") {
                listed.extend(self.nested(path.as_bytes())?);
                Origin::Submodule
            } else {
                Origin::Tracked(line.slice(7..tab - 2).try_into()?)
            };
            listed.push(Listed { path, origin });
        }
        listed.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(listed)
    }

    pub fn untracked(mut self) -> Result<Vec<Listed>> {
        let mut listed = Vec::new();
        for search in std::mem::take(&mut self.searches) {
            for path in fields(&search.output()?, 0) {
                match path.strip_suffix(b"/") {
                    Some(repository) => listed.extend(self.nested(repository)?),
                    None => listed.push(Listed { path: checked(path)?, origin: Origin::Untracked }),
                }
            }
        }
        Ok(listed)
    }

    pub fn all(worktree: &'a Worktree, root: &Path) -> Result<Vec<Listed>> {
        let listing = Self::start(worktree, root, &[])?;
        let mut listed = listing.tracked()?;
        listed.extend(listing.untracked()?);
        Ok(listed)
    }

    /// The files of the repository at `folder`, if there is one, as its own git chooses them.
    fn nested(&self, folder: &[u8]) -> Result<Vec<Listed>> {
        let inner = self.root.join(as_path(folder));
        if inner.is_symlink()
            || !inner.join(".git").exists()
            || self.worktree.has_sibling_at(&inner)
        {
            return Ok(Vec::new());
        }
        let listed = Self::all(self.worktree, &inner)
            .with_context(|| format!("listing {}", printable(folder)))?;
        let adopt = |Listed { path, origin }| {
            let origin = if let Origin::Tracked(_) = origin { Origin::Nested } else { origin };
            Ok(Listed { path: checked(join(folder, path.as_bytes()))?, origin })
        };
        listed.into_iter().map(adopt).collect()
    }
}

/// The `include` globs, as git takes them.
pub fn pathspecs(include: &[String]) -> Vec<String> {
    let globs = include.iter().map(|glob| Path::new(glob.trim_start_matches('/')));
    // Git lets only a glob without wildcards stand for all that is in a folder.
    let globs = globs.flat_map(|glob| [glob.to_owned(), glob.join("**")]);
    globs.map(|glob| format!(":(glob){}", glob.display())).collect()
}

fn checked(path: Bytes) -> Result<RelPath, Problem> {
    RelPath::try_from(path.clone()).map_err(|why| {
        Problem::new(
            format!("cannot send {}: {why}", printable(&path)),
            "rename it, or add it to .gitignore",
        )
    })
}
