//! Brings a job's results into the caller's worktree.
//!
//! Nothing is written outside it, through a link, into a `.git` or over `testbed.toml`, and no link is
//! made. Work of the user's is never overwritten: the job's version is then put beside it.

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use blake3::Hash;
use testbed_protocol::limits::{KIB, PATH_BYTES};

use super::home::{Draft, Home, Present};
use super::{Globs, Purpose, Record, count};
use crate::caller::{Listing, Origin, Stamp};
use crate::node::{Mode, Tally};
use crate::path::{RelPath, join, may_name, names, printable};
use crate::wire::{Wire, pump};
use crate::{FORMAT, Worktree, record};

const RECORD_BYTES: u64 = 64 * KIB;
const _: () = assert!(RECORD_BYTES > PATH_BYTES as u64 + KIB);
/// Names tried for the job's version of a file.
const COPIES: u32 = 100;

#[derive(Clone, Debug)]
pub struct ApplyOptions {
    /// The globs that the job was run with. No other artifact is taken.
    pub artifacts: Vec<String>,
    pub pull: bool,
    /// A folder of the worktree for the artifacts to go under, to keep shards apart.
    pub into: Option<String>,
    /// The job's version of `a` is kept as `a.testbed-LABEL`.
    pub label: String,
    /// When the job was started. An ignored file that changed after that is the user's work.
    pub since: SystemTime,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Applied {
    /// The artifacts that are now in their places.
    pub artifacts: Vec<RelPath>,
    /// Source files written, and deleted.
    pub changed: Vec<RelPath>,
    pub deleted: Vec<RelPath>,
    pub conflicts: Vec<Conflict>,
    pub refused: Vec<Refused>,
}

/// A file that was left as the user has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conflict {
    pub path: RelPath,
    /// Where the job's version is. `None` if the job deleted the file.
    pub copy: Option<RelPath>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refused {
    /// Safe to print.
    pub path: String,
    pub reason: String,
}

/// What to do with a file that came home.
#[derive(PartialEq)]
enum Verdict {
    AlreadyThere,
    Create,
    /// If it is still as it was when this was decided.
    Replace(Stamp),
    KeepBoth,
}

struct Applier<'a> {
    worktree: &'a Worktree,
    options: &'a ApplyOptions,
    globs: Globs,
    home: Home,
    /// The artifacts of earlier jobs, which may be replaced even where git does not ignore them.
    delivered: HashMap<RelPath, Hash>,
    /// Whether each source file is tracked, by inode: a file system may know one file by many spellings.
    sources: Option<HashMap<u64, bool>>,
    /// The inodes at the paths where the job left a file. None is deleted: after a rename from `A` to
    /// `a`, a file system that folds case knows one file by both names.
    standing: HashSet<u64>,
    applied: Applied,
}

impl Worktree {
    /// Applies what `Tree::pack_results` wrote. After an error, what came before it stays applied.
    pub fn apply_results(
        &self,
        state_dir: &Path,
        archive: impl Read,
        options: &ApplyOptions,
    ) -> Result<Applied> {
        let state = self.state_in(state_dir);
        std::fs::create_dir_all(&state)?;
        let ledger = state.join("delivered");
        // Shards apply their results at the same time.
        let turn = std::fs::File::create(state.join("delivering"))?;
        turn.lock()?;
        let mut applier = Applier {
            worktree: self,
            options,
            globs: Globs::new(&options.artifacts)?,
            home: Home::open(self.root())?,
            delivered: record::load(&ledger).unwrap_or_default(),
            sources: None,
            standing: HashSet::new(),
            applied: Applied::default(),
        };
        let result = applier.apply(&mut Wire::new(archive));
        applier.delivered.retain(|path, _| self.root().join(path).exists());
        record::store(&ledger, &applier.delivered)?;
        result.context("applying the job's results").map(|()| applier.applied)
    }
}

impl Applier<'_> {
    fn apply(&mut self, wire: &mut Wire<impl Read>) -> Result<()> {
        let format: u32 = wire.receive_within(RECORD_BYTES)?;
        ensure!(format == FORMAT, "they are in format {format}, which this testbed cannot read");
        let mut tally = Tally::default();
        while let Some(record) = wire.receive_within::<Option<Record>>(RECORD_BYTES)? {
            count(&mut tally, record.left.map_or(0, |(_, size)| size))?;
            self.apply_one(wire, &record).with_context(|| printable(&record.path))?;
        }
        Ok(())
    }

    fn apply_one(&mut self, wire: &mut Wire<impl Read>, record: &Record) -> Result<()> {
        let reason = match (self.admit(record), record.left) {
            (Err(reason), _) => reason,
            (Ok(path), None) => return self.delete(path, record),
            (Ok(path), Some((mode, size))) => match self.home.draft(&path, mode)? {
                None => "a link or a file stands where its folder would be".to_owned(),
                Some(mut draft) => {
                    let hash = draft.fill(&mut *wire, size)?;
                    ensure!(
                        hash == wire.receive_within::<Hash>(RECORD_BYTES)?,
                        "it was damaged on the way"
                    );
                    return self.write(path, record, draft, (mode, hash));
                }
            },
        };
        if let Some((_, size)) = record.left {
            pump(&mut *wire, size, |_| Ok(()))?;
            wire.receive_within::<Hash>(RECORD_BYTES)?;
        }
        self.applied.refused.push(Refused { path: printable(&record.path), reason });
        Ok(())
    }

    /// Where the record's file goes, or why it may not come home.
    fn admit(&self, record: &Record) -> Result<RelPath, String> {
        let checked = |path: bytes::Bytes| RelPath::try_from(path).map_err(|why| why.to_string());
        let mut path = checked(record.path.clone())?;
        let asked_for = match record.purpose {
            Purpose::Source => self.options.pull,
            Purpose::Artifact => record.left.is_some() && self.globs.set.is_match(&path),
        };
        if let (Purpose::Artifact, Some(folder)) = (record.purpose, &self.options.into) {
            path = checked(join(folder.as_bytes(), path.as_bytes()))?;
        }
        let is_config = names(path.as_bytes()).take(1).any(|name| may_name(name, "testbed.toml"));
        match record.left {
            _ if !asked_for => Err("it was not asked for".into()),
            _ if is_config => Err("a job may not change testbed.toml".into()),
            Some((Mode::Symlink | Mode::Folder, _)) => Err("only regular files come home".into()),
            _ => Ok(path),
        }
    }

    fn delete(&mut self, path: RelPath, record: &Record) -> Result<()> {
        let deleted = match self.home.look(&path)? {
            Present::Nothing => return Ok(()),
            Present::File { mode, hash, stamp } => {
                record.sent == Some((mode, hash))
                    && !self.standing.contains(&stamp.inode)
                    && self.home.remove(&path, stamp)?
            }
            Present::Other => false,
        };
        if deleted {
            self.applied.deleted.push(path);
        } else {
            self.applied.conflicts.push(Conflict { path, copy: None });
        }
        Ok(())
    }

    fn judge(&mut self, path: &RelPath, record: &Record, new: (Mode, Hash)) -> Result<Verdict> {
        let moved = record.purpose == Purpose::Artifact && self.options.into.is_some();
        let sent = record.sent.filter(|_| !moved);
        let (mode, hash, stamp) = match self.home.look(path)? {
            Present::File { mode, hash, .. } if (mode, hash) == new => {
                return Ok(Verdict::AlreadyThere);
            }
            Present::File { mode, hash, stamp } => (mode, hash, stamp),
            // The user deleted it meanwhile.
            Present::Nothing if record.purpose == Purpose::Source && sent.is_some() => {
                return Ok(Verdict::KeepBoth);
            }
            Present::Nothing => return Ok(Verdict::Create),
            Present::Other => return Ok(Verdict::KeepBoth),
        };
        let replaceable = match record.purpose {
            Purpose::Source => sent == Some((mode, hash)),
            Purpose::Artifact => {
                let ours = self.delivered.get(path) == Some(&hash);
                match self.is_tracked(stamp.inode)? {
                    Some(tracked) => !tracked && ours,
                    None => {
                        ours || (sent.is_none()
                            && mode != Mode::Symlink
                            && stamp.changed() < self.options.since)
                    }
                }
            }
        };
        Ok(if replaceable { Verdict::Replace(stamp) } else { Verdict::KeepBoth })
    }

    /// `None` for a file that git ignores.
    fn is_tracked(&mut self, inode: u64) -> Result<Option<bool>> {
        if self.sources.is_none() {
            let mut sources = HashMap::new();
            for listed in Listing::all(self.worktree, self.worktree.root())? {
                if let Some(stamp) = self.home.stamp(&listed.path)? {
                    *sources.entry(stamp.inode).or_default() |=
                        !matches!(listed.origin, Origin::Untracked);
                }
            }
            self.sources = Some(sources);
        }
        Ok(self.sources.as_ref().and_then(|sources| sources.get(&inode).copied()))
    }

    fn write(
        &mut self,
        path: RelPath,
        record: &Record,
        draft: Draft,
        new: (Mode, Hash),
    ) -> Result<()> {
        let name = path.split().1;
        let verdict = self.judge(&path, record, new)?;
        let in_place = match verdict {
            Verdict::AlreadyThere => true,
            Verdict::Create => draft.place(name)?,
            Verdict::Replace(stamp) => draft.replace(name, stamp)?,
            Verdict::KeepBoth => false,
        };
        self.standing.extend(self.home.stamp(&path)?.map(|stamp| stamp.inode));
        if !in_place {
            let copy = Some(self.place_beside(&path, &draft, new.1)?);
            self.applied.conflicts.push(Conflict { path, copy });
        } else if record.purpose == Purpose::Artifact {
            self.delivered.insert(path.clone(), new.1);
            self.applied.artifacts.push(path);
        } else if verdict != Verdict::AlreadyThere {
            self.applied.changed.push(path);
        }
        Ok(())
    }

    fn place_beside(&mut self, path: &RelPath, draft: &Draft, new: Hash) -> Result<RelPath> {
        const NAME_BYTES: usize = 255;
        let (folder, name) = path.split();
        for attempt in 1..=COPIES {
            let again = if attempt == 1 { String::new() } else { format!("-{attempt}") };
            let ending = format!(".testbed-{}{again}", self.options.label.replace('/', "-"));
            let name = [
                &name[..name.len().min(NAME_BYTES.saturating_sub(ending.len()))],
                ending.as_bytes(),
            ]
            .concat();
            let copy = RelPath::try_from(join(folder, &name))?;
            // A second `wait` finds the copy that the first made.
            if draft.place(&name)?
                || matches!(self.home.look(&copy)?, Present::File { hash, .. } if hash == new)
            {
                return Ok(copy);
            }
        }
        anyhow::bail!("no name is free for the job's version")
    }
}
