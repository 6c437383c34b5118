//! Writes files into a folder, over whatever is there and never through a link.
//!
//! The folder may hold a copy of a layer, which a set-up made, and the agent is root.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use rayon::prelude::*;
use rustix::fs::{self, AtFlags, Gid, RawMode, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use super::Owner;
use super::content::{Content, Reader};
use crate::cursor::{Cursor, create_file, open_folder};
use crate::node::{Entry, Mode};
use crate::path::{RelPath, as_path};

/// A small edit is one task, which runs on the calling thread and waits for no other's work.
const FILES_PER_TASK: usize = 256;

pub struct Checkout<'a> {
    pub root: &'a Path,
    pub content: &'a Content,
    pub owner: Owner,
}

impl Checkout<'_> {
    /// Writes `entries`, all with `mtime`, which counts from the epoch.
    pub fn write(&self, entries: &[&Entry], mtime: Duration) -> Result<()> {
        let time = Timespec::try_from(mtime)?;
        let times = Timestamps { last_access: time, last_modification: time };
        entries.par_chunks(FILES_PER_TASK).try_for_each(|entries| {
            let (mut cursor, mut reader) = (Cursor::new(self.root)?, self.content.reader());
            entries.iter().try_for_each(|entry| {
                let written = self.write_entry(&mut cursor, &mut reader, entry, &times);
                written.with_context(|| format!("writing {}", entry.path))
            })
        })
    }

    fn write_entry(
        &self,
        cursor: &mut Cursor,
        reader: &mut Reader,
        entry: &Entry,
        times: &Timestamps,
    ) -> Result<()> {
        let (folder, name) = entry.path.split();
        let folder = self.enter(cursor, folder)?;
        let path = entry.path.as_bytes();
        match entry.mode {
            Mode::Folder => drop(self.ensure_folder(folder, name)?),
            Mode::Symlink => {
                let target = reader.read(&entry.hash)?;
                self.replacing(path, || fs::symlinkat(&target[..], folder, name))?;
                if let Some((user, group)) = self.ids() {
                    fs::chownat(folder, name, user, group, AtFlags::SYMLINK_NOFOLLOW)?;
                }
                fs::utimensat(folder, name, times, AtFlags::SYMLINK_NOFOLLOW)?;
            }
            Mode::File | Mode::Executable => {
                let permissions = if entry.mode == Mode::File { 0o644 } else { 0o755 };
                let mut file = self.create(folder, path, name, permissions)?;
                reader.copy(&entry.hash, entry.size, &mut file)?;
                fs::futimens(&file, times)?;
            }
        }
        Ok(())
    }

    /// Hides each of `paths` in the lower folders of an overlay.
    #[cfg(target_os = "linux")]
    pub fn white_out(&self, paths: &[RelPath]) -> Result<()> {
        let mut cursor = Cursor::new(self.root)?;
        for path in paths {
            let (folder, name) = path.split();
            let folder = self.enter(&mut cursor, folder)?;
            let device =
                || fs::mknodat(folder, name, fs::FileType::CharacterDevice, fs::Mode::empty(), 0);
            self.replacing(path.as_bytes(), device).with_context(|| format!("hiding {path}"))?;
        }
        Ok(())
    }

    #[cfg(not(target_os = "linux"))]
    pub fn white_out(&self, _: &[RelPath]) -> Result<()> {
        anyhow::bail!("overlays need Linux")
    }

    pub fn make_folder(&self, path: &[u8]) -> Result<()> {
        self.enter(&mut Cursor::new(self.root)?, path).map(drop)
    }

    pub fn write_bytes(&self, path: &[u8], bytes: &[u8]) -> Result<()> {
        let mut cursor = Cursor::new(self.root)?;
        let (folder, name) = crate::path::split(path);
        let folder = self.enter(&mut cursor, folder)?;
        Ok(self.create(folder, path, name, 0o644)?.write_all(bytes)?)
    }

    /// Gives the root itself to the job.
    pub fn hand_over(&self) -> Result<()> {
        Ok(self.grant(File::open(self.root)?.as_fd(), 0o755)?)
    }

    /// Removes what is at `path`, whose folders must be real ones.
    pub fn clear(&self, path: &[u8]) -> Result<()> {
        let path = self.root.join(as_path(path));
        match path.symlink_metadata() {
            Ok(found) if found.is_dir() => Ok(std::fs::remove_dir_all(path)?),
            Ok(_) => Ok(std::fs::remove_file(path)?),
            Err(_) => Ok(()),
        }
    }

    fn create(
        &self,
        folder: BorrowedFd,
        path: &[u8],
        name: &[u8],
        permissions: RawMode,
    ) -> Result<File> {
        let file = self.replacing(path, || create_file(folder, name, permissions))?;
        self.grant(file.as_fd(), permissions)?;
        Ok(file)
    }

    fn replacing<T>(&self, path: &[u8], create: impl Fn() -> Result<T, Errno>) -> Result<T> {
        match create() {
            Err(Errno::EXIST) => self.clear(path).and_then(|()| Ok(create()?)),
            created => Ok(created?),
        }
    }

    fn enter<'c>(&self, cursor: &'c mut Cursor, folder: &[u8]) -> Result<BorrowedFd<'c>> {
        Ok(cursor.descend(folder, |parent, name| self.ensure_folder(parent, name))?)
    }

    /// Another task may be making the same folder, so only the last opening is judged.
    fn ensure_folder(&self, parent: BorrowedFd, name: &[u8]) -> Result<OwnedFd, Errno> {
        let make = || fs::mkdirat(parent, name, fs::Mode::from_raw_mode(0o755));
        match make() {
            Ok(()) => {}
            Err(Errno::EXIST) => match open_folder(parent, name) {
                Ok(folder) => return Ok(folder),
                Err(_) => {
                    _ = fs::unlinkat(parent, name, AtFlags::empty());
                    _ = make();
                }
            },
            Err(error) => return Err(error),
        }
        let folder = open_folder(parent, name)?;
        self.grant(folder.as_fd(), 0o755)?;
        Ok(folder)
    }

    fn ids(&self) -> Option<(Option<Uid>, Option<Gid>)> {
        self.owner.map(|(user, group)| (Some(Uid::from_raw(user)), Some(Gid::from_raw(group))))
    }

    /// Sets the owner, and the permissions whatever the agent's umask is.
    fn grant(&self, file: BorrowedFd, permissions: RawMode) -> Result<(), Errno> {
        self.ids().map_or(Ok(()), |(user, group)| fs::fchown(file, user, group))?;
        // A look costs less than a change, which the file system journals.
        if fs::fstat(file)?.st_mode & 0o7777 != permissions {
            fs::fchmod(file, fs::Mode::from_raw_mode(permissions))?;
        }
        Ok(())
    }
}

/// An mtime for files that git may take as unchanged: in a second that is over, so that whatever a
/// job writes has another. The kernel stamps files by a clock that lags by up to a tick.
pub fn past_second() -> u64 {
    now().saturating_sub(Duration::from_millis(1050)).as_secs()
}

pub fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}
