//! Changes files in the caller's worktree: each in one step, and never through a link.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::Result;
use blake3::Hash;
use rustix::fs::{self, AtFlags};
use rustix::io::Errno;

use crate::caller::Stamp;
use crate::cursor::{Cursor, create_file, mode_of, open_folder};
use crate::node::Mode;
use crate::path::RelPath;
use crate::wire::pump;

/// What is at a path now.
pub enum Present {
    Nothing,
    /// A file or a link.
    File {
        mode: Mode,
        hash: Hash,
        stamp: Stamp,
    },
    /// A folder or a special file.
    Other,
}

pub struct Home(Cursor);

impl Home {
    pub fn open(root: &Path) -> Result<Self> {
        Ok(Self(Cursor::new(root)?))
    }

    pub fn stamp(&mut self, path: &RelPath) -> Result<Option<Stamp>> {
        Ok(self.0.stat(path)?.as_ref().map(Stamp::of))
    }

    pub fn look(&mut self, path: &RelPath) -> Result<Present> {
        Ok(match self.0.open(path)? {
            Some((stat, opened)) => Present::File {
                mode: mode_of(&stat).unwrap_or(Mode::File),
                hash: opened.hash()?,
                stamp: Stamp::of(&stat),
            },
            None if self.0.stat(path)?.is_some() => Present::Other,
            None => Present::Nothing,
        })
    }

    /// Removes a file, and the folders that this leaves empty.
    pub fn remove(&mut self, path: &RelPath) -> Result<()> {
        for (height, path) in path.lineage().rev().enumerate() {
            let (folder, name) = path.split();
            let Some(folder) = self.0.folder(folder)? else {
                break;
            };
            if height == 0 {
                fs::unlinkat(folder, name, AtFlags::empty())?;
            } else if fs::unlinkat(folder, name, AtFlags::REMOVEDIR).is_err() {
                break;
            }
        }
        Ok(())
    }

    /// Starts a file in the folder of `path`. `None` if a link or a file stands where a folder must be.
    pub fn draft(&mut self, path: &RelPath, mode: Mode) -> Result<Option<Draft>> {
        let make = |parent: BorrowedFd, name: &[u8]| match fs::mkdirat(
            parent,
            name,
            fs::Mode::from_raw_mode(0o777),
        ) {
            Ok(()) | Err(Errno::EXIST) => open_folder(parent, name),
            Err(error) => Err(error),
        };
        let folder = match self.0.descend(path.split().0, make) {
            Err(Errno::NOTDIR | Errno::LOOP) => return Ok(None),
            folder => folder?.try_clone_to_owned()?,
        };
        let name = format!(".testbed-{:016x}", fastrand::u64(..));
        let permissions = if mode == Mode::Executable { 0o777 } else { 0o666 };
        let file = create_file(folder.as_fd(), name.as_bytes(), permissions)?;
        Ok(Some(Draft { folder, name, file }))
    }
}

/// A file under a passing name. It is removed unless it is placed.
pub struct Draft {
    folder: OwnedFd,
    name: String,
    file: std::fs::File,
}

impl Draft {
    pub fn fill(&mut self, from: impl Read, size: u64) -> io::Result<Hash> {
        pump(from, size, |piece| self.file.write_all(piece))
    }

    /// Takes the place of what is called `name`. A private file stays private.
    pub fn replace(self, name: &[u8]) -> Result<()> {
        let old = fs::statat(&self.folder, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode;
        let allowed = old & 0o666 | (old & 0o444) >> 2;
        let new = fs::fstat(&self.file)?.st_mode;
        fs::fchmod(&self.file, fs::Mode::from_raw_mode(new & allowed))?;
        Ok(fs::renameat(&self.folder, &self.name, &self.folder, name)?)
    }

    /// Takes `name` if it is free.
    pub fn place(&self, name: &[u8]) -> Result<bool> {
        let (folder, draft) = (&self.folder, &self.name);
        let placed =
            match fs::renameat_with(folder, draft, folder, name, fs::RenameFlags::NOREPLACE) {
                // Network file systems lack that kind of rename.
                Err(Errno::INVAL | Errno::NOTSUP) => {
                    fs::linkat(folder, draft, folder, name, AtFlags::empty())
                }
                renamed => renamed,
            };
        match placed {
            Err(Errno::EXIST) => Ok(false),
            placed => Ok(placed.map(|()| true)?),
        }
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        _ = fs::unlinkat(&self.folder, &self.name, AtFlags::empty());
    }
}
