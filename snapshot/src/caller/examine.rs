//! Finds out what is on disk at the listed paths, and freezes what git could not give back.

use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use rayon::prelude::*;
use rustix::fs::Stat;
use tempfile::NamedTempFile;
use testbed_protocol::Problem;

use super::cache::{Scanned, Stamp};
use super::listing::{Listed, Origin};
use super::state::State;
use crate::cursor::{Cursor, Opened, mode_of};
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
        // Most tracked files are as git has them, so one is copied only once it has proved otherwise.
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
            if let Some(opened) = cursor.open(&listed.path)?
                && let Some(scanned) = self.read(cursor, &listed.path, opened, freeze)?
            {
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

    /// `None` if the file has changed since it was opened.
    fn read(
        &self,
        cursor: &mut Cursor,
        path: &RelPath,
        (before, opened): (Stat, Opened),
        freeze: bool,
    ) -> Result<Option<Scanned>> {
        let stamp = Stamp::of(&before);
        let mut copy = freeze.then(|| NamedTempFile::new_in(&self.state.frozen.0)).transpose()?;
        let mut blob = self.format.hasher();
        blob.update(format!("blob {}\0", stamp.size).as_bytes());
        let hash = pump(opened.reader(), stamp.size, |piece| -> io::Result<()> {
            blob.update(piece);
            copy.as_mut().map_or(Ok(()), |copy| copy.write_all(piece))
        });
        let hash = match hash {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(None),
            hash => hash?,
        };
        let steady = cursor.stat(path)?.is_some_and(|after| Stamp::of(&after) == stamp);
        let Some(mode) = mode_of(&before).filter(|_| steady) else {
            return Ok(None);
        };
        if let Some(copy) = copy.filter(|_| !self.state.held.contains(&hash)) {
            copy.persist(self.state.frozen.path(&hash))?;
        }
        Ok(Some(Scanned {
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

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::MetadataExt;

    use tempfile::TempDir;

    use super::*;
    use crate::caller::cache::Cache;

    /// What git calls "x\n", and another file.
    const SAME: &str = "587be6b4c3f93f93c489c0111bba5596147a26cb";
    const OTHER: &str = "0000000000000000000000000000000000000001";

    /// A worktree with the one file `a`.
    struct Fixture {
        root: TempDir,
        state: State,
    }

    impl Fixture {
        fn new() -> Self {
            let root = TempDir::new().unwrap();
            fs::write(root.path().join("a"), "x\n").unwrap();
            Self { state: State::open(root.path().join("scans/one")).unwrap(), root }
        }

        /// Long after the file was written.
        fn examiner(&self) -> Examiner<'_> {
            let started = SystemTime::now() + Duration::from_secs(60);
            Examiner {
                root: self.root.path(),
                format: ObjectFormat::Sha1,
                state: &self.state,
                started,
            }
        }

        /// Examines `a` where the index names `blob`, and remembers it as a scan would.
        fn scan(&mut self, blob: Option<&'static str>) -> Scanned {
            let tracked = |blob| Origin::Tracked(bytes::Bytes::from(blob).try_into().unwrap());
            let listed = Listed {
                path: RelPath::new("a").unwrap(),
                origin: blob.map_or(Origin::Untracked, tracked),
            };
            let files = self.examiner().examine(&[listed]).unwrap();
            let [scanned] = files.clone().try_into().ok().unwrap();
            if self.state.frozen.path(&scanned.entry.hash).exists() {
                self.state.held.insert(scanned.entry.hash);
            }
            self.state.cache = Cache { files, nodes: Vec::new() };
            scanned
        }
    }

    #[test]
    fn a_file_is_copied_only_if_git_cannot_give_it_back_and_only_once() {
        let indexes = [Some(SAME), Some(OTHER), None];
        for (before, after) in indexes.into_iter().flat_map(|a| indexes.map(|b| (a, b))) {
            for trusted in [true, false] {
                let mut fixture = Fixture::new();
                let copy = fixture.state.frozen.path(&blake3::hash(b"x\n"));
                let inode = || copy.metadata().ok().map(|copy| copy.ino());
                assert_eq!(fixture.scan(before).frozen, before != Some(SAME));
                let first = inode();
                assert_eq!(first.is_some(), before != Some(SAME));

                fixture.state.cache.files[0].stamp.take_if(|_| !trusted);
                assert_eq!(fixture.scan(after).frozen, after != Some(SAME));
                assert_eq!(inode().is_some(), first.is_some() || after != Some(SAME));
                assert_eq!(inode(), first.or(inode()));
            }
        }
    }

    #[test]
    fn a_file_is_read_again_only_if_its_stamp_changed() {
        for blob in [Some(SAME), None] {
            let mut fixture = Fixture::new();
            fixture.scan(blob);
            // A reading would put this right.
            fixture.state.cache.files[0].entry.size = 99;
            assert_eq!(fixture.scan(blob).entry.size, 99);
            fs::write(fixture.root.path().join("a"), "new").unwrap();
            assert_eq!(fixture.scan(blob).entry.size, 3);
        }
    }

    #[test]
    fn a_reading_does_not_count_if_the_file_shrank_or_grew_meanwhile() {
        for meanwhile in ["", "longer"] {
            let (fixture, path) = (Fixture::new(), RelPath::new("a").unwrap());
            let mut cursor = Cursor::new(fixture.root.path()).unwrap();
            let opened = cursor.open(&path).unwrap().unwrap();
            fs::write(fixture.root.path().join("a"), meanwhile).unwrap();
            assert!(fixture.examiner().read(&mut cursor, &path, opened, true).unwrap().is_none());
            assert_eq!(fs::read_dir(&fixture.state.frozen.0).unwrap().count(), 0);
        }
    }

    #[test]
    fn a_failed_read_is_not_taken_for_a_change() {
        let (fixture, path) = (Fixture::new(), RelPath::new("a").unwrap());
        let mut cursor = Cursor::new(fixture.root.path()).unwrap();
        let unreadable =
            fs::File::options().append(true).open(fixture.root.path().join("a")).unwrap();
        let opened = (cursor.stat(&path).unwrap().unwrap(), Opened::File(unreadable));
        assert!(fixture.examiner().read(&mut cursor, &path, opened, false).is_err());
    }
}
