//! Collects the results from the workspace of a job whose processes have all ended.
//!
//! The job made that tree, so no link in it is followed, and its `.git` is neither read nor run in.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
use rayon::prelude::*;
use walkdir::WalkDir;

use super::{Globs, Purpose, Record, count};
use crate::caller::Stamp;
use crate::cursor::{Cursor, mode_of};
use crate::folders::any_has;
use crate::git::fields;
use crate::node::{Entry, Mode, Tally};
use crate::path::{RelPath, as_path, join};
use crate::wire::{Wire, pump};
use crate::{FORMAT, Tree};

/// A FIFO named `.gitignore` would make git wait for ever.
const LISTING_TIME: Duration = Duration::from_secs(120);

impl Tree {
    /// Writes to `out` the job's files that match `artifacts`, and with `pull` the changes to this tree's
    /// files and the new files that are not ignored. What `layers` put there stays on the box.
    pub fn pack_results(
        &self,
        workspace: &Path,
        layers: &[PathBuf],
        artifacts: &[String],
        pull: bool,
        out: impl Write,
    ) -> Result<()> {
        let mut cursor = Cursor::new(workspace)?;
        let mut chosen = BTreeMap::new();
        for path in matches(workspace, &Globs::new(artifacts)?)? {
            if self.is_jobs_work(&mut cursor, layers, &path)? {
                chosen.insert(path, Purpose::Artifact);
            }
        }
        if pull {
            for path in self.new_files(workspace, layers)? {
                chosen.entry(path).or_insert(Purpose::Source);
            }
            chosen.extend(
                self.changed_files(workspace)?.into_iter().map(|path| (path, Purpose::Source)),
            );
        }

        let (mut records, mut tally) = (Vec::new(), Tally::default());
        for (path, purpose) in chosen {
            let sent = self.get(&path).map(|entry| (entry.mode, entry.hash));
            let left =
                cursor.stat(&path)?.and_then(|stat| Some((mode_of(&stat)?, stat.st_size as u64)));
            let left = left.filter(|&(mode, _)| mode != Mode::Folder);
            count(&mut tally, left.map_or(0, |(_, size)| size))?;
            let record = Record { path: path.as_bytes().to_vec().into(), purpose, sent, left };
            records.push((path, record));
        }
        order(&mut records);

        let mut wire = Wire::new(out);
        wire.send(&FORMAT)?;
        for (path, record) in records {
            wire.send(&Some(&record))?;
            if let Some((_, size)) = record.left {
                let (_, opened) =
                    cursor.open(&path)?.with_context(|| format!("{path} has vanished"))?;
                let hash = pump(opened.reader(), size, |piece| wire.write_all(piece))?;
                wire.send(&hash)?;
            }
        }
        wire.send(&None::<Record>)?;
        Ok(wire.flush()?)
    }

    /// Whether the job wrote the file at `path`, if only with the bytes that were sent.
    fn is_jobs_work(
        &self,
        cursor: &mut Cursor,
        layers: &[PathBuf],
        path: &RelPath,
    ) -> Result<bool> {
        let Some((stat, opened)) = cursor.open(path)? else {
            return Ok(false);
        };
        if let Some(entry) = self.get(path) {
            return Ok(
                !self.is_own_mtime(Stamp::of(&stat).modified()) || !is_intact(cursor, entry)?
            );
        }
        for layer in layers {
            if let Some((made, by_setup)) = Cursor::new(layer)?.open(path)? {
                return Ok(made.st_size != stat.st_size || by_setup.hash()? != opened.hash()?);
            }
        }
        Ok(true)
    }

    /// By content: a job can give a file any mtime.
    fn changed_files(&self, workspace: &Path) -> Result<Vec<RelPath>> {
        let entries: Vec<_> = self.entries().filter(|entry| entry.mode != Mode::Folder).collect();
        let tasks = entries.par_chunks(256).map(|entries| {
            let (mut cursor, mut changed) = (Cursor::new(workspace)?, Vec::new());
            for entry in entries {
                if !is_intact(&mut cursor, entry)? {
                    changed.push(entry.path.clone());
                }
            }
            Ok(changed)
        });
        Ok(tasks.collect::<Result<Vec<_>>>()?.concat())
    }

    /// By the workspace's own `.gitignore` files, since tools put one in each cache that they make.
    fn new_files(&self, workspace: &Path, layers: &[PathBuf]) -> Result<Vec<RelPath>> {
        let deadline = Instant::now() + LISTING_TIME;
        let (mut new, mut roots) = (Vec::new(), vec![Bytes::new()]);
        while let Some(root) = roots.pop() {
            let git = self.trusted_git().args([Path::new("-C"), &workspace.join(as_path(&root))]);
            let git =
                git.args(["--work-tree=.", "ls-files", "-z", "--others", "--exclude-standard"]);
            let listing = git.spawn()?.output_by(deadline);
            for path in fields(&listing.context("looking for new files")?, 0) {
                // Git names a repository that the job made, and does not look inside.
                match path.strip_suffix(b"/") {
                    Some(repository) => roots.push(join(&root, repository)),
                    None => new.extend(RelPath::try_from(join(&root, &path)).ok()),
                }
            }
        }
        new.retain(|path| self.get(path).is_none() && !any_has(layers, path));
        Ok(new)
    }
}

/// Deletions go last, so that a moved file is never under neither name if applying fails half way.
/// Only those go first that make room, where a file became a folder or a folder a file.
fn order(records: &mut [(RelPath, Record)]) {
    let written = records.iter().filter(|(_, record)| record.left.is_some());
    let files: HashSet<_> = written.map(|(path, _)| path.clone()).collect();
    let folders: HashSet<_> = files.iter().flat_map(RelPath::lineage).collect();
    records.sort_by_cached_key(|(path, record)| match record.left {
        None if folders.contains(path) || path.lineage().any(|above| files.contains(&above)) => 0,
        Some(_) => 1,
        None => 2,
    });
}

fn is_intact(cursor: &mut Cursor, entry: &Entry) -> Result<bool> {
    let opened = cursor.open(&entry.path).with_context(|| format!("reading {}", entry.path))?;
    let Some((stat, opened)) = opened else {
        return Ok(false);
    };
    Ok(mode_of(&stat) == Some(entry.mode)
        && stat.st_size as u64 == entry.size
        && opened.hash()? == entry.hash)
}

/// The regular files that `globs` match.
fn matches(workspace: &Path, globs: &Globs) -> Result<Vec<RelPath>> {
    let inside = |found: &walkdir::DirEntry| {
        RelPath::new(found.path().strip_prefix(workspace).ok()?.as_os_str().as_bytes()).ok()
    };
    let worth_a_look = |found: &walkdir::DirEntry| {
        inside(found).is_some_and(|path| globs.may_match_in(path.as_path()))
    };
    let (mut paths, mut tally) = (Vec::new(), Tally::default());
    for found in WalkDir::new(workspace).min_depth(1).into_iter().filter_entry(worth_a_look) {
        let found = found.context("looking for artifacts")?;
        if let Some(path) =
            inside(&found).filter(|path| found.file_type().is_file() && globs.set.is_match(path))
        {
            count(&mut tally, 0)?;
            paths.push(path);
        }
    }
    Ok(paths)
}
