//! The files that set-up sees, and which part of the tree decided that.
//!
//! Every look at the tree goes through a [`Reader`], which notes it in a [`Watch`]. So whatever was
//! worked out from one tree holds for any other with the same [`Watch::digest`].

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use testbed_protocol::Problem;
use testbed_protocol::limits::{LOCKFILE_BYTES, MIB};
use testbed_snapshot::{Entry, Mode, Tree};

use crate::sandbox::give;

/// How many symbolic links may lie between a name and its file.
const LINK_DEPTH: usize = 8;

/// The files of a set-up's workspace.
#[derive(Debug, Default)]
pub struct Inputs(BTreeMap<PathBuf, Input>);

#[derive(Debug)]
pub struct Input {
    pub mode: Mode,
    pub hash: [u8; 32],
    /// What stands in for the tree's file: only the part of it that set-up needs.
    stand_in: Option<Vec<u8>>,
}

impl Inputs {
    /// Adds the tree's files as they are, in place of any stand-in.
    pub fn copy(&mut self, entries: Vec<&Entry>) {
        for entry in entries.into_iter().filter(|it| it.mode != Mode::Folder) {
            let input = Input { mode: entry.mode, hash: *entry.hash.as_bytes(), stand_in: None };
            self.0.insert(entry.path.as_path().to_owned(), input);
        }
    }

    /// As [`Self::copy`], but a manifest stays without its scripts.
    pub fn copy_beside(&mut self, mut entries: Vec<&Entry>) {
        let stays = |path: &Path| path.ends_with("package.json") && self.0.contains_key(path);
        entries.retain(|entry| !stays(entry.path.as_path()));
        self.copy(entries);
    }

    /// Adds a file that holds `bytes`, unless it is there already. No folder above it may be a link in the tree.
    pub fn stand_in(&mut self, path: PathBuf, bytes: Vec<u8>) {
        self.0.entry(path).or_insert_with(|| Input {
            mode: Mode::File,
            hash: blake3::hash(&bytes).into(),
            stand_in: Some(bytes),
        });
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Path, &Input)> {
        self.0.iter().map(|(path, input)| (path.as_path(), input))
    }

    pub fn digest(&self) -> blake3::Hash {
        digest((self.iter()).map(|(path, input)| (path, input.mode, &input.hash)))
    }

    /// Writes the files into the empty `folder`.
    pub fn write(&self, tree: &Tree, folder: &Path, owner: Option<(u32, u32)>) -> Result<()> {
        let is_copied = |input: &Input| input.stand_in.is_none();
        tree.copy_only(folder, |entry| self.0.get(entry.path.as_path()).is_some_and(is_copied))?;
        for (path, input) in self.iter() {
            if let Some(bytes) = &input.stand_in {
                let target = folder.join(path);
                make_parents(folder, path, owner)
                    .and_then(|()| File::create_new(&target)?.write_all(bytes))
                    .and_then(|()| give(&target, owner))
                    .with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
        Ok(())
    }
}

/// A part of a tree.
#[derive(Debug, Default)]
pub struct Watch {
    files: BTreeSet<PathBuf>,
    folders: BTreeSet<PathBuf>,
    names: Vec<&'static str>,
    globs: Vec<GlobSet>,
}

impl Watch {
    pub fn digest(&self, tree: &Tree) -> blake3::Hash {
        let files = self.files.iter().filter_map(|path| tree.get(path));
        let folders = self.folders.iter().flat_map(|path| tree.under(path));
        let names = named(tree, &self.names);
        let globs = self.globs.iter().flat_map(|globs| matching(tree, globs));
        let entries = files.chain(folders).chain(names).chain(globs);
        digest(entries.map(|entry| (entry.path.as_path(), entry.mode, entry.hash.as_bytes())))
    }
}

pub struct Reader<'a> {
    tree: &'a Tree,
    pub watch: Watch,
}

impl<'a> Reader<'a> {
    pub fn new(tree: &'a Tree) -> Self {
        let watch = Watch::default();
        Self { tree, watch }
    }

    pub fn get(&mut self, path: &Path) -> Option<&'a Entry> {
        if !has_name(path.as_os_str().as_bytes(), &self.watch.names) {
            self.watch.files.insert(path.to_owned());
        }
        self.tree.get(path)
    }

    /// The bytes of the file at `path`, or of the file in the tree that a link there leads to.
    pub fn read(&mut self, path: impl AsRef<Path>) -> Result<Option<Vec<u8>>> {
        let mut path = path.as_ref().to_owned();
        for _ in 0..LINK_DEPTH {
            let Some(entry) = self.get(&path).filter(|entry| entry.mode != Mode::Folder) else {
                break;
            };
            ensure!(
                entry.size <= LOCKFILE_BYTES,
                Problem::new(
                    format!(
                        "{} passes the limit of {} MiB for a file that set-up is detected from",
                        path.display(),
                        LOCKFILE_BYTES / MIB
                    ),
                    "name the command in `[setup] run`",
                )
            );
            let bytes = self.tree.read(&path)?;
            if entry.mode != Mode::Symlink {
                return Ok(bytes);
            }
            let target = bytes.unwrap_or_default();
            path.pop();
            match join(&path, OsStr::from_bytes(&target)) {
                Some(next) => path = next,
                None => break,
            }
        }
        Ok(None)
    }

    /// The file at `path`, or all in the folder there.
    pub fn at(&mut self, path: &Path) -> Vec<&'a Entry> {
        self.watch.folders.insert(path.to_owned());
        let file = self.get(path);
        file.into_iter().chain(self.tree.under(path)).collect()
    }

    /// Every file with one of `names`. One pass over the tree then watches them all, which is cheaper than a
    /// lookup for each name in each of hundreds of packages.
    pub fn named(&mut self, names: &[&'static str]) -> Vec<&'a Entry> {
        self.watch.names.extend(names);
        named(self.tree, names).collect()
    }

    /// The files that `patterns` match, and all in the folders that they match.
    pub fn select(&mut self, patterns: &[impl AsRef<str>]) -> Result<Vec<&'a Entry>> {
        let mut found = Vec::new();
        let mut globs = Vec::new();
        for pattern in patterns.iter().map(AsRef::as_ref) {
            let path = join(Path::new(""), pattern).ok_or_else(|| {
                let message = format!("the set-up input `{pattern}` lies outside the repository");
                Problem::new(message, "give `[setup] inputs` relative to its root")
            })?;
            if pattern.contains(['*', '?', '[', '{', '\\']) {
                globs.extend([path.display().to_string(), format!("{}/**", path.display())]);
            } else {
                // A plain path is looked up, where a glob must try every file on every run.
                found.extend(self.at(&path));
            }
        }
        if !globs.is_empty() {
            let globs = glob_set(&globs).map_err(|error| {
                Problem::new(error.to_string(), "mend `[setup] inputs` in testbed.toml")
            })?;
            found.extend(matching(self.tree, &globs));
            self.watch.globs.push(globs);
        }
        Ok(found)
    }
}

/// Makes the folders between `root` and the `path` below it.
pub fn make_parents(root: &Path, path: &Path, owner: Option<(u32, u32)>) -> std::io::Result<()> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(root.join(parent))?;
    (parent.ancestors()).try_for_each(|made| give(&root.join(made), owner))
}

/// Globs in which only `**` crosses folders.
pub fn glob_set(patterns: &[String]) -> Result<GlobSet, globset::Error> {
    let mut set = GlobSetBuilder::new();
    for pattern in patterns {
        set.add(GlobBuilder::new(pattern).literal_separator(true).build()?);
    }
    set.build()
}

/// `relative` seen from `folder`, with no `.` or `..`. `None` if that leaves the tree.
pub fn join(folder: &Path, relative: impl AsRef<Path>) -> Option<PathBuf> {
    let mut path = folder.to_owned();
    for component in relative.as_ref().components() {
        match component {
            Component::Normal(name) => path.push(name),
            Component::CurDir => {}
            Component::ParentDir if path.pop() => {}
            _ => return None,
        }
    }
    Some(path)
}

fn named<'a>(tree: &'a Tree, names: &[&str]) -> impl Iterator<Item = &'a Entry> {
    let entries = (!names.is_empty()).then(|| tree.entries()).into_iter().flatten();
    entries.filter(move |entry| has_name(entry.path.as_bytes(), names))
}

fn has_name(path: &[u8], names: &[&str]) -> bool {
    let name = path.rsplit(|byte| *byte == b'/').next();
    names.iter().any(|wanted| Some(wanted.as_bytes()) == name)
}

fn matching<'a>(tree: &'a Tree, globs: &GlobSet) -> impl Iterator<Item = &'a Entry> {
    (tree.entries()).filter(move |entry| globs.is_match(entry.path.as_path()))
}

fn digest<'a>(files: impl Iterator<Item = (&'a Path, Mode, &'a [u8; 32])>) -> blake3::Hash {
    let mut listing = Vec::new();
    for (path, mode, hash) in files {
        listing.extend(path.as_os_str().as_bytes());
        listing.extend([0, mode as u8]);
        listing.extend(hash);
    }
    blake3::hash(&listing)
}
