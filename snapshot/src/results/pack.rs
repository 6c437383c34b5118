//! Collects the results from the workspace of a job whose processes have all ended.
//!
//! The job made that tree, so no link in it is followed, and its `.git` is neither read nor run in.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use rayon::prelude::*;
use walkdir::WalkDir;

use super::{Globs, Purpose, Record, count};
use crate::cursor::{Cursor, mode_of};
use crate::git::fields;
use crate::node::{Entry, Mode, Tally};
use crate::path::RelPath;
use crate::wire::{Wire, pump};
use crate::{FORMAT, Tree};

/// A FIFO named `.gitignore` would make git wait for ever.
const LISTING_TIME: Duration = Duration::from_secs(120);

impl Tree {
    /// Writes to `out` the files that match `artifacts`, and with `pull` the changes to this tree's files
    /// and the new files that are neither ignored nor part of `layers`.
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
            if !self
                .get(&path)
                .map_or(Ok(false), |entry| is_intact(&mut cursor, entry))?
            {
                chosen.insert(path, Purpose::Artifact);
            }
        }
        if pull {
            for path in self.new_files(workspace, layers)? {
                chosen.entry(path).or_insert(Purpose::Source);
            }
            chosen.extend(
                self.changed_files(workspace)?
                    .into_iter()
                    .map(|path| (path, Purpose::Source)),
            );
        }

        let (mut records, mut tally) = (Vec::new(), Tally::default());
        for (path, purpose) in chosen {
            let sent = self.get(&path).map(|entry| (entry.mode, entry.hash));
            let left = cursor
                .stat(&path)?
                .and_then(|stat| Some((mode_of(&stat)?, stat.st_size as u64)));
            let left = left.filter(|&(mode, _)| mode != Mode::Folder);
            count(&mut tally, left.map_or(0, |(_, size)| size))?;
            if left.is_some() || purpose == Purpose::Source && sent.is_some() {
                let record = Record {
                    path: path.as_bytes().to_vec().into(),
                    purpose,
                    sent,
                    left,
                };
                records.push((path, record));
            }
        }
        // Deletions go first, to make room where a file became a folder or a folder a file.
        records.sort_by_key(|(_, record)| record.left.is_some());

        let mut wire = Wire::new(out);
        wire.send(&FORMAT)?;
        for (path, record) in records {
            wire.send(&Some(&record))?;
            if let Some((_, size)) = record.left {
                let (_, opened) = cursor
                    .open(&path)?
                    .with_context(|| format!("{path} has vanished"))?;
                let hash = pump(opened.reader(), size, |piece| wire.write_all(piece))?;
                wire.send(&hash)?;
            }
        }
        wire.send(&None::<Record>)?;
        Ok(wire.flush()?)
    }

    /// By content: a job can give a file any mtime.
    fn changed_files(&self, workspace: &Path) -> Result<Vec<RelPath>> {
        let entries: Vec<_> = self
            .entries()
            .filter(|entry| entry.mode != Mode::Folder)
            .collect();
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
        let git = self.trusted_git().args([Path::new("-C"), workspace]);
        let git = git.args([
            "--work-tree=.",
            "ls-files",
            "-z",
            "--others",
            "--exclude-standard",
        ]);
        let listing = git
            .spawn()?
            .output_within(LISTING_TIME)
            .context("looking for new files")?;
        let in_a_layer = |path: &RelPath| {
            layers
                .iter()
                .any(|layer| layer.join(path).symlink_metadata().is_ok())
        };
        let paths = fields(&listing, 0).filter_map(|path| RelPath::try_from(path).ok());
        Ok(paths
            .filter(|path| self.get(path).is_none() && !in_a_layer(path))
            .collect())
    }
}

fn is_intact(cursor: &mut Cursor, entry: &Entry) -> Result<bool> {
    let opened = cursor
        .open(&entry.path)
        .with_context(|| format!("reading {}", entry.path))?;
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
        RelPath::new(
            found
                .path()
                .strip_prefix(workspace)
                .ok()?
                .as_os_str()
                .as_bytes(),
        )
        .ok()
    };
    let worth_a_look = |found: &walkdir::DirEntry| {
        inside(found).is_some_and(|path| globs.may_match_in(path.as_path()))
    };
    let (mut paths, mut tally) = (Vec::new(), Tally::default());
    for found in WalkDir::new(workspace)
        .min_depth(1)
        .into_iter()
        .filter_entry(worth_a_look)
    {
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
