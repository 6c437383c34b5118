//! Finds out what is on disk at the listed paths, and freezes what git could not give back.

use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use rayon::prelude::*;
use tempfile::NamedTempFile;
use testbed_protocol::Problem;

use super::cache::{Scanned, Stamp};
use super::listing::{Listed, Origin};
use super::state::State;
use crate::cursor::{Cursor, mode_of};
use crate::git::{ObjectFormat, Oid};
use crate::node::{Entry, Mode, Tally};
use crate::path::RelPath;
use crate::wire::pump;

const FILES_PER_TASK: usize = 256;
/// How often a file that keeps changing is read, and the pause in between.
const READS: u32 = 6;
const PAUSE: Duration = Duration::from_millis(20);

pub struct Examiner<'a> {
    pub root: &'a Path,
    pub format: ObjectFormat,
    pub state: &'a State,
    pub started: SystemTime,
}

enum Reading {
    Steady(Scanned),
    Changed,
}

impl Examiner<'_> {
    /// Paths with nothing to send are left out: deleted, hidden by a sparse checkout, or behind a link.
    pub fn examine(&self, listed: &[Listed]) -> Result<Vec<Scanned>> {
        Tally::default().add(Tally { files: listed.len() as u64, bytes: 0 })?;
        let tasks = listed.par_chunks(FILES_PER_TASK).map(|listed| {
            let mut cursor = Cursor::new(self.root)?;
            let (mut next, mut scanned) = (0, Vec::with_capacity(listed.len()));
            for listed in listed {
                let cached = self.state.cache.find(&listed.path, &mut next);
                let found = self.examine_one(&mut cursor, listed, cached);
                scanned.extend(found.with_context(|| format!("reading {}", listed.path))?);
            }
            Ok(scanned)
        });
        let mut scanned = Vec::with_capacity(listed.len());
        scanned.extend(tasks.collect::<Result<Vec<_>>>()?.into_iter().flatten());
        Ok(scanned)
    }

    fn examine_one(
        &self,
        cursor: &mut Cursor,
        listed: &Listed,
        cached: Option<&Scanned>,
    ) -> Result<Option<Scanned>> {
        let needs_freezing =
            |blob: &Oid| !matches!(&listed.origin, Origin::Tracked(id) if id == blob);
        let mut freeze = !matches!(listed.origin, Origin::Tracked(_));
        for attempt in 0..READS {
            std::thread::sleep(PAUSE * attempt.saturating_sub(1));
            let Some(stat) = cursor.stat(&listed.path)? else {
                return Ok(None);
            };
            let stamp = Stamp::of(&stat);
            let mode = match (mode_of(&stat), &listed.origin) {
                (Some(Mode::Folder), Origin::Submodule) => {
                    return Ok(Some(self.folder(&listed.path)));
                }
                (Some(Mode::Folder) | None, _) => return Ok(None),
                (Some(mode), _) => mode,
            };
            if let Some(cached) =
                cached.filter(|cached| cached.stamp == Some(stamp) && cached.entry.mode == mode)
            {
                freeze = needs_freezing(&cached.blob);
                if !freeze || self.state.held.contains(&cached.entry.hash) {
                    return Ok(Some(Scanned { frozen: freeze, ..cached.clone() }));
                }
            }
            Tally::default().add(Tally::file(stamp.size))?;
            if let Reading::Steady(scanned) = self.read(cursor, &listed.path, freeze)? {
                let frozen = needs_freezing(&scanned.blob);
                if freeze || !frozen || self.state.held.contains(&scanned.entry.hash) {
                    return Ok(Some(Scanned { frozen, ..scanned }));
                }
                freeze = true;
            }
        }
        let hint = "stop what writes to it, or add it to .gitignore";
        Err(Problem::new(format!("it changed each of the {READS} times that it was read"), hint)
            .into())
    }

    fn read(&self, cursor: &mut Cursor, path: &RelPath, freeze: bool) -> Result<Reading> {
        let Some((before, opened)) = cursor.open(path)? else {
            return Ok(Reading::Changed);
        };
        let stamp = Stamp::of(&before);
        let mut copy = freeze.then(|| NamedTempFile::new_in(&self.state.frozen.0)).transpose()?;
        let mut blob = self.format.hasher();
        blob.update(format!("blob {}\0", stamp.size).as_bytes());
        let hash = pump(opened.reader(), stamp.size, |piece| -> io::Result<()> {
            blob.update(piece);
            copy.as_mut().map_or(Ok(()), |copy| copy.write_all(piece))
        });
        let hash = match hash {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(Reading::Changed),
            hash => hash?,
        };
        let steady = cursor.stat(path)?.is_some_and(|after| Stamp::of(&after) == stamp);
        let Some(mode) = mode_of(&before).filter(|_| steady) else {
            return Ok(Reading::Changed);
        };
        if let Some(copy) = copy.filter(|_| !self.state.held.contains(&hash)) {
            copy.persist(self.state.frozen.path(&hash))?;
        }
        Ok(Reading::Steady(Scanned {
            entry: Entry { path: path.clone(), mode, size: stamp.size, hash },
            stamp: stamp.is_settled(self.started).then_some(stamp),
            blob: Oid::from_raw(&blob.finish()),
            frozen: freeze,
        }))
    }

    fn folder(&self, path: &RelPath) -> Scanned {
        Scanned {
            entry: Entry::folder(path.clone()),
            stamp: None,
            blob: Oid::from_raw(&self.format.hasher().finish()),
            frozen: false,
        }
    }
}
